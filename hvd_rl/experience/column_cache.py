"""Collects a shard's columns in memory, and moves them to a cache on disk when they pass a budget."""

import contextlib
import json
import mmap
import os
import shutil
import uuid
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout

from hvd_rl.errors import InputError
from hvd_rl.specs.rows import Column, Rows, row_bytes

FORMAT_VERSION = 1
_DISK_RESERVE_BYTES = 64 << 20


def open_cache(folder: Path, columns: dict[str, Column]) -> tuple[Rows, dict[str, Any]] | None:
    """Memory-mapped columns and the facts stored with them; None unless the cache is whole."""
    try:
        stored = json.loads((folder / "cache.json").read_bytes())
        arrays = {}
        for index, (name, column) in enumerate(columns.items()):
            with (folder / f"{index}.bin").open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.madvise(mmap.MADV_RANDOM)  # or each sample would read megabytes around it
            arrays[name] = np.frombuffer(mapped, column.dtype).reshape(stored["rows"], *column.shape)
        return arrays, stored["facts"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


class ColumnSink(contextlib.ExitStack):
    """`folder` appears only when it is whole. Jobs that decode the same data at once each have a draft."""

    def __init__(self, columns: dict[str, Column], budget_bytes: int, folder: Path, neighbours: int) -> None:
        """`neighbours`: how many ranks write to this disk."""
        super().__init__()
        self._columns, self._budget, self._folder, self._neighbours = (
            columns,
            budget_bytes,
            folder,
            neighbours,
        )
        self._draft = folder.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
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
                self._files[name].write(data) if self._files else self._buffers[name].extend(data)
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None

    def _move_to_disk(self, expected_bytes: float) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder.parent / "drafts.lock"):
            _remove_abandoned_drafts(self._folder.parent)
            self._draft.mkdir()
            self.callback(shutil.rmtree, self._draft, ignore_errors=True)
            self.enter_context(FileLock(self._draft / "lock", thread_local=False))
        needed, free = expected_bytes * self._neighbours, shutil.disk_usage(self._draft).free
        if needed + _DISK_RESERVE_BYTES > free:
            raise self._refusal(f"needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
        for index, name in enumerate(self._columns):
            self._files[name] = file = (self._draft / f"{index}.bin").open("wb")
            self.callback(_close_quietly, file)
            file.write(self._buffers.pop(name))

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
                os.fsync(file.fileno())
            stored = {"format_version": FORMAT_VERSION, "rows": self.rows, "facts": facts}
            (self._draft / "cache.json").write_text(json.dumps(stored))
            with FileLock(self._folder.parent / "drafts.lock"):
                if not open_cache(self._folder, self._columns):
                    shutil.rmtree(self._folder, ignore_errors=True)
                    self._draft.rename(self._folder)
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from None
        opened = open_cache(self._folder, self._columns)
        assert opened is not None
        return opened[0], True

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"dataset.cache_folder: the data passes dataset.memory_budget_gb, and its cache in "
            f"{self._folder.parent} {cause}.\nChoose another folder, or use less with dataset.fraction."
        )


def _remove_abandoned_drafts(root: Path) -> None:
    """Those of jobs that were killed."""
    for draft in root.glob("*.partial"):
        with contextlib.suppress(Timeout, OSError), FileLock(draft / "lock", timeout=0):
            shutil.rmtree(draft)


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # the disk is full, which has been reported
        file.close()
