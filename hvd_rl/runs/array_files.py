"""Files that a manifest names by their digests, and arrays as bytes that cannot run code."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypedDict

from hvd_rl.atomic import write_whole
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.specs.rows import Rows


class FileEntry(TypedDict):
    """How a manifest names a file."""

    file: str  # relative to the checkpoints folder
    sha256: str


def sha256_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write_entry(root: Path, name: str, data: bytes) -> FileEntry:
    """Writes a file, which appears whole or not at all, and returns its entry for a manifest."""
    file = root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, data)
    return {"file": name, "sha256": sha256_of(data)}


def read_entry(root: Path, entry: FileEntry) -> bytes | None:
    """Returns the file's contents, or None if it is missing or is not what was written."""
    try:
        data = (root / entry["file"]).read_bytes()
    except OSError:
        return None
    return data if sha256_of(data) == entry["sha256"] else None


def pack(arrays: Mapping[str, ArrayLike]) -> bytes:
    """Returns the arrays as the bytes of an `.npz` file. Nothing is pickled."""
    stream = io.BytesIO()
    np.savez(stream, allow_pickle=False, **arrays)
    return stream.getvalue()


def unpack(data: bytes) -> dict[str, np.ndarray]:
    """Returns the arrays of an `.npz` file. It refuses pickles, which could run code."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)


def gathered_rows(ranks: Ranks, rows: Rows) -> Rows:
    """Returns the rows of all ranks on every rank. One that has none may give no columns."""
    packed = pack(rows)
    shards = [shard for rank in range(ranks.size) if (shard := unpack(ranks.broadcast(packed, rank)))]
    if not shards:
        return {}
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
