"""Opens HDF5 files, and their members only where these are plain data inside the file."""

import math
from pathlib import Path
from typing import Any

import h5py

from hvd_rl.datasets.guards import Unreadable, require_memory

_CHUNK_CACHE_BYTES = 32 << 20  # short episodes share compressed chunks
_MOST_INFLATION = 10_000
_SMALL_BYTES = 16 << 20
_DEEPEST = 16


def open_hdf5(file: Path) -> h5py.File:
    """It stays open for as long as one of its members is in use."""
    return h5py.File(file, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)


def child(group: h5py.Group, key: str) -> Any:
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
    return node


def member(group: h5py.Group, key: str) -> Any:
    """An unread array, or for a group a dict of its members."""
    node = child(group, key)
    if not isinstance(node, h5py.Group):
        return node
    if node.name.count("/") > _DEEPEST:
        raise Unreadable(f"`{key}` is a group that contains itself.")
    return {name: member(node, name) for name in node}


def values(group: h5py.Group, key: str) -> Any:
    node = child(group, key)
    if not isinstance(node, h5py.Dataset):
        raise Unreadable(f"`{node.name.lstrip('/')}` is a group, not an array.")
    require_memory(key, node.shape, node.dtype.itemsize)
    return node[()]
