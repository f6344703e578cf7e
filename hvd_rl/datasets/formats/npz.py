"""Arrays in NumPy's zip archive."""

import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.npy import NpyStream
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.formats.arrays import open_arrays
from hvd_rl.datasets.guards import NotNumbers, Unreadable, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.specs.episodes import EpisodeBlock

_IN_MEMORY_BYTES = 128 << 20


def open_npz(source: Source, settings: ReadingSettings) -> Log:
    file, archive = source.place, zipfile.ZipFile(source.place)
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    for member in members.values():
        # Nothing else protects the directory, where a changed name would hide `timeouts`.
        archive.open(member).close()
    if len(members) != _stated_members(file, len(members)):
        raise Unreadable("is damaged: its directory lacks some of its arrays.")
    streams: list[NpyStream] = []

    def keys(prefix: str) -> list[str]:
        return list(
            dict.fromkeys(
                name.removeprefix(prefix).split("/")[0] for name in members if name.startswith(prefix)
            )
        )

    def load(key: str) -> Any:
        """Names such as `observations/camera` form a dict, as in HDF5."""
        if key not in members:
            return {name: load(f"{key}/{name}") for name in keys(f"{key}/") if name}
        try:
            array = _array(file, archive, members[key], key)
        except NotNumbers:
            if "/" in key:
                return None
            raise
        streams.extend([array] * isinstance(array, NpyStream))
        return array

    log = open_arrays(file, keys(""), load, settings)
    if not streams:
        archive.close()
        return log
    lock = Lock()

    def read(notes: Notes) -> Iterator[EpisodeBlock]:
        """Deflate cannot seek, so the file is one part."""
        for part in log.parts:
            with lock, reading(part.place):
                (block,) = map(EpisodeBlock.of, part.read(notes))
            yield replace(block, groups=np.zeros_like(block.groups))
        with lock:
            for stream in streams:
                stream.finish()

    return replace(log, parts=[LogPart(str(file), read)])


def _stated_members(file: Path, default: int) -> int:
    with file.open("rb") as stream:
        stream.seek(-22, 2)
        end = stream.read()
    count = int.from_bytes(end[10:12], "little")
    return count if end.startswith(b"PK\x05\x06") and count != 0xFFFF else default


def _array(file: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> Any:
    stream = NpyStream(archive.open(member), f"`{key}`", min(member.compress_size, file.stat().st_size))
    if stream.nbytes <= _IN_MEMORY_BYTES or stream.fortran:
        return stream.whole()
    if member.compress_type != zipfile.ZIP_STORED:
        return stream
    stream.finish()
    with file.open("rb") as raw:
        raw.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
    return np.asarray(np.memmap(file, stream.dtype, "r", start + stream.offset, stream.shape))
