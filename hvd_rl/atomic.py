"""Output that appears whole or not at all, even after a power cut."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvd_rl.errors import InputError


def require_new(*outs: Path) -> None:
    for out in outs:
        if os.path.lexists(out):
            raise InputError(f"{out}: already exists. Remove it, or choose another name.")


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """A hidden name beside `target` for a new file or folder, which becomes `target` if the block succeeds."""
    draft = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        draft.replace(target)
        _sync(target.parent)
    finally:
        _remove(draft)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """`drafted`, for an output that the user named."""
    target = Path(os.path.realpath(out))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with drafted(target) as draft:
            yield draft
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}.") from None


def write_whole(file: Path, data: bytes) -> None:
    try:
        with drafted(file) as draft:
            draft.write_bytes(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None


def write_json(file: Path, data: Any) -> None:
    write_whole(file, json.dumps(data, indent=2).encode() + b"\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(draft: Path) -> None:
    if os.path.lexists(draft):
        shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink()
