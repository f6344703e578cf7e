"""Collects a shard's columns in memory, and moves them to a cache on disk when they pass a budget."""

import contextlib
import json
import mmap
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from hvd_rl.atomic import drafted, remove_abandoned_drafts, write_json
from hvd_rl.errors import InputError
from hvd_rl.specs.rows import Column, Rows, row_bytes

FORMAT_VERSION = 3
_DISK_RESERVE_BYTES = 64 << 20
_BLOCK_BYTES = 16 << 20


class DamagedCacheError(Exception):
    """A cache was once whole, and is no longer what was written."""


def open_cache(
    folder: Path, columns: dict[str, Column], report: Callable[[float], None]
) -> tuple[Rows, dict[str, Any]] | None:
    """Memory-mapped columns and the facts stored with them, after reading all to check them. None if absent."""
    if not (folder / "cache.json").exists():
        return None
    try:
        stored = json.loads((folder / "cache.json").read_bytes())
        arrays, digests, done = {}, [], 0
        for index, (name, column) in enumerate(columns.items()):
            digests.append(xxhash.xxh3_128())
            with (folder / f"{index}.bin").open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digests[-1].update(block)
                    done += len(block)
                    report(min(1, done / (max(1, stored["rows"]) * row_bytes(columns))))
                arrays[name] = _mapped(file, stored["rows"], column)
        if stored["checksum"] == _checksum(digests, stored["facts"]):
            return arrays, stored["facts"]
    except InterruptedError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise DamagedCacheError


def _mapped(file: IO[bytes], rows: int, column: Column) -> np.ndarray:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # or each sample would read megabytes around it
    return np.frombuffer(mapped, column.dtype).reshape(rows, *column.shape)


def _checksum(digests: list[xxhash.xxh3_128], facts: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([[digest.hexdigest() for digest in digests], facts]).encode())


class ColumnSink(contextlib.ExitStack):
    """A cache counts once it has its `cache.json`. Jobs that decode the same data at once each have a draft."""

    def __init__(self, columns: dict[str, Column], budget_bytes: int, folder: Path, neighbours: int) -> None:
        """`neighbours`: how many ranks write to this disk."""
        super().__init__()
        self._columns, self._budget = columns, budget_bytes
        self._folder, self._neighbours = folder, neighbours
        self._digests = {name: xxhash.xxh3_128() for name in columns}
        self._buffers = {name: bytearray() for name in columns}
        self._files: dict[str, IO[bytes]] = {}
        self._row_bytes = row_bytes(columns)
        self.rows = 0
        self.append({name: np.zeros((1, *column.shape), column.dtype) for name, column in columns.items()}, 1)

    def append(self, rows: Rows, done: float) -> None:
        """`done` is the share of the whole that has been read at most, with these rows."""
        self.rows += len(rows["kind"])
        try:
            if not self._files and self.rows * self._row_bytes > self._budget:
                self._move_to_disk(self.rows * self._row_bytes / done)
            for name, column in self._columns.items():
                data = np.ascontiguousarray(rows[name], column.dtype).reshape(-1).view(np.uint8).data
                self._write(name, data) if self._files else self._buffers[name].extend(data)
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None

    def _write(self, name: str, data: memoryview | bytearray) -> None:
        self._files[name].write(data)
        self._digests[name].update(data)

    def _move_to_disk(self, expected_bytes: float) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for cache in self._folder.parent.glob("*-of-*"):
            remove_abandoned_drafts(cache)
        needed, free = expected_bytes * self._neighbours, shutil.disk_usage(self._folder).free
        if needed + _DISK_RESERVE_BYTES > free:
            raise self._refusal(f"needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
        for index, name in enumerate(self._columns):
            draft = self.enter_context(drafted(self._folder / f"{index}.bin"))
            self._files[name] = draft.open("w+b")
            self.callback(_close_quietly, self._files[name])
            self._write(name, self._buffers.pop(name))

    def finish(self, facts: dict[str, Any]) -> tuple[Rows, bool]:
        """The columns, and whether they are on disk."""
        if not self._files:
            return {
                name: np.frombuffer(self._buffers[name], column.dtype).reshape(self.rows, *column.shape)
                for name, column in self._columns.items()
            }, False
        try:
            for file in self._files.values():
                file.flush()
            arrays = {
                name: _mapped(file, self.rows, self._columns[name]) for name, file in self._files.items()
            }
            self.close()
            checksum = _checksum(list(self._digests.values()), facts)
            stored = {
                "format_version": FORMAT_VERSION,
                "rows": self.rows,
                "facts": facts,
                "checksum": checksum,
            }
            write_json(self._folder / "cache.json", stored)
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None
        return arrays, True

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"dataset.cache_folder: the data passes dataset.memory_budget_gb, and its cache in "
            f"{self._folder.parent} {cause}.\nChoose another folder, or use less with dataset.fraction."
        )


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # the disk is full, which has been reported
        file.close()
