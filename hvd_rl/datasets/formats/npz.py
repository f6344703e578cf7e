"""Opens the arrays in NumPy's zip archive, without loading the large ones."""

import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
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
from hvd_rl.datasets.schema.arrays import ArrayFile
from hvd_rl.specs.episodes import EpisodeBlock

_IN_MEMORY_BYTES = 128 << 20

# The places in a zip file that `zipfile` does not expose.
_END_RECORD_BYTES = 22
_END_RECORD_SIGNATURE = b"PK\x05\x06"
_COUNT_IS_IN_ZIP64_RECORD = 0xFFFF
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the extra field.


def open_npz(source: Source, settings: ReadingSettings) -> list[Log]:
    npz = _Npz(source.place)
    logs = open_arrays(ArrayFile(npz.file, npz.keys_under(""), npz.load, npz.shape), settings)
    if not npz.streams:
        npz.archive.close()
        return logs
    (log,) = logs  # as a stream cannot be split by env
    lock = Lock()

    def read(notes: Notes) -> Iterator[EpisodeBlock]:
        """Yields all episodes as one part and one group, because a compressed array cannot seek."""
        for part in log.parts:
            with lock, reading(part.place):
                (block,) = map(EpisodeBlock.of, part.read(notes))
            yield replace(block, groups=np.zeros_like(block.groups))
        with lock:
            for stream in npz.streams:
                stream.finish()

    return [replace(log, parts=[LogPart(str(npz.file), read)])]


class _Npz:
    """An open npz file. Names such as `observations/camera` form a dict, as in HDF5."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.archive = zipfile.ZipFile(file)
        self.streams: list[NpyStream] = []  # the loaded arrays that are still to be read from the archive
        self._members = {member.filename.removesuffix(".npy"): member for member in self.archive.infolist()}
        # No checksum covers the directory, where a changed name would hide `timeouts`. Opening a member
        # compares its entry with its own header.
        for member in self._members.values():
            self.archive.open(member).close()
        if _stated_member_count(file) not in (None, len(self._members)):
            raise Unreadable("is damaged: its directory lacks some of its arrays.")

    def keys_under(self, prefix: str) -> list[str]:
        names = (name.removeprefix(prefix) for name in self._members if name.startswith(prefix))
        return list(dict.fromkeys(name.split("/")[0] for name in names))

    def shape(self, key: str) -> tuple[int, ...] | None:
        if key not in self._members:
            return None
        member = self._members[key]
        with self.archive.open(member) as stream, suppress(NotNumbers):
            return NpyStream(stream, f"`{key}`", member.compress_size).shape
        return None

    def load(self, key: str) -> Any:
        """Returns an array or a dict of them. In a dict, None stands for an array that holds no numbers."""
        if key not in self._members:
            return {name: self.load(f"{key}/{name}") for name in self.keys_under(f"{key}/") if name}
        try:
            array = self._array(key)
        except NotNumbers:
            if "/" in key:
                return None
            raise
        if isinstance(array, NpyStream):
            self.streams.append(array)
        return array

    def _array(self, key: str) -> np.ndarray | NpyStream:
        """Returns a small array in memory, a large compressed one as a stream, and any other memory-mapped."""
        member = self._members[key]
        stored_bytes = min(member.compress_size, self.file.stat().st_size)
        stream = NpyStream(self.archive.open(member), f"`{key}`", stored_bytes)
        if stream.nbytes <= _IN_MEMORY_BYTES or stream.fortran:
            return stream.whole()
        if member.compress_type != zipfile.ZIP_STORED:
            return stream
        stream.finish()  # which verifies the checksum
        with self.file.open("rb") as raw:
            raw.seek(member.header_offset)
            name_bytes, extra_bytes = _LOCAL_HEADER.unpack(raw.read(_LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        return np.asarray(np.memmap(self.file, stream.dtype, "r", start + stream.offset, stream.shape))


def _stated_member_count(file: Path) -> int | None:
    """Returns how many members the archive's end record claims, or None if it does not say."""
    with file.open("rb") as stream:
        stream.seek(-_END_RECORD_BYTES, os.SEEK_END)
        record = stream.read()
    count = int.from_bytes(record[10:12], "little")
    return count if record.startswith(_END_RECORD_SIGNATURE) and count != _COUNT_IS_IN_ZIP64_RECORD else None
