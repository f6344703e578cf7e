"""Collects a shard's columns in memory, and moves them to a cache on disk when they pass a budget.

A cache is a folder with one file of raw values for each column, and a `cache.json` that is written last.
Only its owner can read it, since the dataset may be private.
"""

import contextlib
import json
import mmap
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from hvd_rl.atomic import drafted, remove_abandoned_drafts, write_json
from hvd_rl.errors import InputError
from hvd_rl.specs.rows import Column, Rows, row_bytes

FORMAT_VERSION = 3
_DISK_RESERVE_BYTES = 64 << 20
_BLOCK_BYTES = 16 << 20

ReportProgress = Callable[[float], None]  # is told the share that is done, and may raise to end the reading


class DamagedCacheError(Exception):
    """A cache was once whole, and is no longer what was written."""


class Cache(NamedTuple):
    arrays: Rows  # memory-mapped
    summary: dict[str, Any]  # as it was given to `ColumnSink.finish`


def open_cache(folder: Path, columns: dict[str, Column], report: ReportProgress) -> Cache | None:
    """Returns the cache in the folder, or None if there is none. Reads all of it, to compare its checksum."""
    if not (folder / "cache.json").exists():
        return None
    try:
        return _read_cache(folder, columns, report)
    except InterruptedError:  # an OSError, by which `report` ends the reading
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedCacheError from None


def _read_cache(folder: Path, columns: dict[str, Column], report: ReportProgress) -> Cache:
    stored = json.loads((folder / "cache.json").read_bytes())
    total_bytes = max(1, stored["rows"]) * row_bytes(columns)
    read_bytes = 0
    arrays = {}
    digests = []
    for index, (name, column) in enumerate(columns.items()):
        digest = xxhash.xxh3_128()
        with (folder / f"{index}.bin").open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                read_bytes += len(block)
                report(min(1, read_bytes / total_bytes))
            arrays[name] = _memory_mapped(file, stored["rows"], column)
        digests.append(digest)
    if stored["checksum"] != _checksum(digests, stored["facts"]):
        raise DamagedCacheError
    return Cache(arrays, stored["facts"])


def _memory_mapped(file: IO[bytes], rows: int, column: Column) -> np.ndarray:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # or each sample would read megabytes around it
    return np.frombuffer(mapped, column.dtype).reshape(rows, *column.shape)


def _checksum(digests: list[xxhash.xxh3_128], summary: dict[str, Any]) -> str:
    column_digests = [digest.hexdigest() for digest in digests]
    return xxhash.xxh3_128_hexdigest(json.dumps([column_digests, summary]).encode())


class ColumnSink(contextlib.ExitStack):
    """Takes a shard's rows, after one blank row, and keeps them in memory or in a new cache.

    It writes drafts, so that jobs which decode the same data at once do not disturb each other.
    """

    def __init__(
        self, columns: dict[str, Column], budget_bytes: int, folder: Path, ranks_on_host: int
    ) -> None:
        super().__init__()
        self._columns = columns
        self._budget_bytes = budget_bytes
        self._folder = folder
        self._ranks_on_host = ranks_on_host  # all of them write to this disk
        self._digests = {name: xxhash.xxh3_128() for name in columns}
        self._buffers = {name: bytearray() for name in columns}
        self._files: dict[str, IO[bytes]] = {}
        self._row_bytes = row_bytes(columns)
        self._rows = 0
        blank_row = {name: np.zeros((1, *column.shape), column.dtype) for name, column in columns.items()}
        self.append(blank_row, progress=1)

    @property
    def on_disk(self) -> bool:
        return bool(self._files)

    def append(self, rows: Rows, progress: float) -> None:
        """Adds rows. `progress` is the share of the shard that has been read with them, at most."""
        self._rows += len(rows["kind"])
        size = self._rows * self._row_bytes
        try:
            if not self.on_disk and size > self._budget_bytes:
                self._move_to_disk(expected_bytes=size / progress)
            for name, column in self._columns.items():
                data = np.ascontiguousarray(rows[name], column.dtype).reshape(-1).view(np.uint8).data
                if self.on_disk:
                    self._write(name, data)
                else:
                    self._buffers[name].extend(data)
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None

    def finish(self, summary: dict[str, Any]) -> Rows:
        """Returns the columns. If they are on disk, completes the cache and stores `summary` in it."""
        if not self.on_disk:
            return {
                name: np.frombuffer(self._buffers[name], column.dtype).reshape(self._rows, *column.shape)
                for name, column in self._columns.items()
            }
        try:
            arrays = {}
            for name, file in self._files.items():
                file.flush()
                arrays[name] = _memory_mapped(file, self._rows, self._columns[name])
            self.close()  # gives the drafts their final names
            stored = {
                "format_version": FORMAT_VERSION,
                "rows": self._rows,
                "facts": summary,
                "checksum": _checksum(list(self._digests.values()), summary),
            }
            write_json(self._folder / "cache.json", stored)
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None
        return arrays

    def _write(self, name: str, data: memoryview | bytearray) -> None:
        self._files[name].write(data)
        self._digests[name].update(data)

    def _move_to_disk(self, expected_bytes: float) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for cache in self._folder.parent.glob("*-of-*"):
            remove_abandoned_drafts(cache)
        needed = expected_bytes * self._ranks_on_host
        free = shutil.disk_usage(self._folder).free
        if needed + _DISK_RESERVE_BYTES > free:
            raise self._refusal(f"needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
        for index, name in enumerate(self._columns):
            draft = self.enter_context(drafted(self._folder / f"{index}.bin"))
            draft.touch(mode=0o600)
            self._files[name] = draft.open("w+b")
            self.callback(_close_quietly, self._files[name])
            self._write(name, self._buffers.pop(name))

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"dataset.cache_folder: the data passes dataset.memory_budget_gb, and its cache in "
            f"{self._folder.parent} {cause}.\nChoose another folder, or use less with dataset.fraction."
        )


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # the disk is full, which has been reported
        file.close()
