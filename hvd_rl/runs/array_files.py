"""Files that a manifest names by their digests, and arrays as bytes that cannot run code."""

import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from hvd_rl.atomic import write_whole


class FileEntry(TypedDict):
    """How a manifest names a file."""

    file: str  # relative to the checkpoints folder
    sha256: str


def write_entry(root: Path, name: str, data: bytes) -> FileEntry:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    write_whole(root / name, data)
    return {"file": name, "sha256": hashlib.sha256(data).hexdigest()}


def read_entry(root: Path, entry: FileEntry) -> bytes | None:
    """None if the file is missing, or is not what was written."""
    try:
        data = (root / entry["file"]).read_bytes()
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == entry["sha256"] else None


def pack(arrays: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, allow_pickle=False, **arrays)
    return stream.getvalue()


def unpack(data: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)
