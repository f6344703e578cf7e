"""Files that are written whole or not at all, and arrays as bytes that cannot run code."""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Any, TypedDict

import numpy as np


class FileEntry(TypedDict):
    """How a manifest names a file."""

    file: str  # relative to the checkpoints folder
    sha256: str


def write_whole(file: Path, data: bytes) -> None:
    """Readers see the old file or the new one, even after a power cut."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(file)) from None


def write_json(file: Path, data: Any) -> None:
    write_whole(file, json.dumps(data, indent=2).encode() + b"\n")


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
