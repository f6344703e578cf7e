"""Opens HDF5 files, and their members only where these are plain data inside the file."""

import io
import itertools
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from hvd_rl.datasets.guards import Unreadable, require_memory

_CHUNK_CACHE_BYTES = 32 << 20  # short episodes share compressed chunks
_MOST_INFLATION = 10_000
_SMALL_BYTES = 16 << 20
_DEEPEST = 16
_HEAP_SIGNATURE = b"GCOL\x01"
_HEAP_ENTRY = struct.Struct("<H6xQ")  # an index and a size; the heap's own header has its size there too


def open_root(file: Path) -> h5py.File:
    """Returns the file's root group. The file stays open for as long as one of its members is in use."""
    return h5py.File(file, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)


def child(group: h5py.Group, key: str) -> h5py.Group | h5py.Dataset:
    """Returns a member of the group, unread. Refuses one that leads to another file or claims too much."""
    link = group.get(key, getlink=True)
    name = f"{group.name}/{key}".lstrip("/")
    if link is None:
        raise Unreadable(f"has no `{name}`.")
    if isinstance(link, h5py.ExternalLink):
        raise Unreadable(f"`{name}` is a link to another file, which is not followed.")
    node = group[key]
    if isinstance(node, h5py.Dataset):
        if node.is_virtual or node.external:
            raise Unreadable(f"`{name}` keeps its data in another file, which is not followed.")
        # Chunks that were never written read as zeros, so a few bytes can claim any size.
        size = math.prod(node.shape) * node.dtype.itemsize
        if size > _SMALL_BYTES and size > _MOST_INFLATION * node.id.get_storage_size():
            raise Unreadable(f"`{name}` claims the shape {list(node.shape)}, more than the file holds.")
        if node.compression and not _has_every_chunk(node):
            raise Unreadable(f"`{name}` has rows that were never written, or is damaged.")
    return node


def _has_every_chunk(array: h5py.Dataset) -> bool:
    """Returns whether the array's index leads to all its chunks. HDF5 would fill in zeros for the others."""
    grid = [range(0, size, chunk) for size, chunk in zip(array.shape, array.chunks, strict=True)]
    chunks: list[h5py.h5d.StoreInfo] = []
    array.id.chunk_iter(chunks.append)
    written = [chunk.chunk_offset for chunk in chunks if chunk.size and chunk.byte_offset]
    return len(written) == math.prod(map(len, grid)) and set(written) == set(itertools.product(*grid))


def member(group: h5py.Group, key: str) -> Any:
    """Returns an unread array of numbers, or for a group a dict of its members.

    In such a dict, None stands for an array that holds no numbers.
    """
    tree = _tree(group, key)
    if tree is None:
        raise Unreadable(f"`{key}` holds text or rows of varying length, not an array of numbers.")
    return tree


def _tree(group: h5py.Group, key: str) -> Any:
    node = child(group, key)
    if isinstance(node, h5py.Group):
        if node.name.count("/") > _DEEPEST:
            raise Unreadable(f"`{key}` is a group that contains itself.")
        return {name: _tree(node, name) for name in node}
    return node if node.dtype.kind in "biuf" else None


def values(group: h5py.Group, key: str) -> Any:
    """Reads a whole array of the group, or a scalar."""
    node = child(group, key)
    if not isinstance(node, h5py.Dataset):
        raise Unreadable(f"`{node.name.lstrip('/')}` is a group, not an array.")
    require_memory(key, node.shape, node.dtype.itemsize)
    if not node.dtype.hasobject:
        return node[()]
    with _with_checked_heaps(node.file.filename) as root:
        return root[node.name][()]


def attributes(file: Path, keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns those of these attributes that the file's root has."""
    with _with_checked_heaps(file) as root:
        return {key: root.attrs[key] for key in keys if key in root.attrs}


@contextmanager
def _with_checked_heaps(file: Path | str) -> Iterator[h5py.File]:
    with _HeapChecker(file) as stream, h5py.File(stream, "r") as root:
        yield root


class _HeapChecker(io.FileIO):
    """A file that checks each of its heaps before HDF5 gets to read it.

    Text and arrays of varying length lie in heaps, and HDF5 walks a heap with an entry of size 0 for ever.
    """

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        if os.pread(self.fileno(), len(_HEAP_SIGNATURE), start) == _HEAP_SIGNATURE:
            self._check_heap(start)
        return super().readinto(buffer) or 0

    def _check_heap(self, start: int) -> None:
        _, heap_size = self._entry(start)
        end = start + heap_size
        position = start + _HEAP_ENTRY.size
        while position + _HEAP_ENTRY.size <= end:
            index, size = self._entry(position)
            padded_size = (size + 7) // 8 * 8
            # Entry 0 is the free space, whose size includes its header.
            step = _HEAP_ENTRY.size + padded_size if index else size
            if not 0 < step <= end - position:
                raise Unreadable(f"is damaged near byte {position:,}.")
            position += step

    def _entry(self, position: int) -> tuple[int, ...]:
        return _HEAP_ENTRY.unpack(os.pread(self.fileno(), _HEAP_ENTRY.size, position))
