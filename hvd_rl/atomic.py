"""Writes output that appears whole or not at all, even after a power cut.

Output is first written as a hidden draft beside its target, and then renamed. The writer holds a lock on a second
hidden file beside the draft. That file's name proves that the draft is ours, and the system frees the lock when the
writer dies, so a later writer can safely remove what a killed one has left.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hvd_rl.errors import InputError
from hvd_rl.urls import require_local_output

_LOCK_NAME = re.compile(r"\..*\.[0-9a-f]{8}\.hvd_rl-lock", re.DOTALL)


def require_new(*outputs: Path) -> None:
    """Raises InputError if any of the outputs exists already, or is a URL."""
    for output in outputs:
        require_local_output(output)
        if os.path.lexists(output):
            raise InputError(f"{output}: already exists. Remove it, or choose another name.")


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yields a hidden path at which to write a file or folder. It becomes `target` if the block succeeds."""
    draft = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    lock = draft.with_suffix(".hvd_rl-lock")
    try:
        with lock.open("x") as lock_file:
            with suppress(OSError):  # where there are no locks, no draft can be taken for abandoned either
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _flush_to_disk(path)
            draft.replace(target)
            _flush_to_disk(target.parent)
    finally:
        _remove_draft(lock)


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes the drafts, files or folders, whose writers were killed. All else in `folder` stays."""
    for lock in folder.glob(".*.hvd_rl-lock"):
        if _LOCK_NAME.fullmatch(lock.name):
            with suppress(OSError), lock.open("r+") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_draft(lock)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Works like `drafted`, for an output that the user has named. It raises InputError if that cannot be written.

    Missing folders are created. SIGTERM leaves no draft behind, and one that SIGKILL left is removed by the next call.
    """
    require_local_output(out)
    target = Path(os.path.realpath(out))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_drafts(target.parent)
        with _unwinding_on_sigterm(), drafted(target) as draft:
            yield draft
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}.") from None


def write_whole(file: Path, data: bytes, *, private: bool = False) -> None:
    """Replaces the file in one step. Only its owner can read a `private` one.

    An OSError names `file`, and not its draft.
    """
    try:
        with drafted(file) as draft:
            if private:
                draft.touch(0o600)
            draft.write_bytes(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None


def write_json(file: Path, data: Any) -> None:
    write_whole(file, json.dumps(data, indent=2).encode() + b"\n")


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_draft(lock: Path) -> None:
    draft = lock.with_suffix(".partial")
    with suppress(OSError):  # the lock then stays, for another try
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)
        lock.unlink()


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Delays the end of the process by SIGTERM until the block has cleaned up, unless SIGTERM is handled already."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None):
        yield
        return

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the clean-up short
        raise SystemExit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        last_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        was_signalled = last_handler is not unwind
        if was_signalled:
            signal.raise_signal(signal.SIGTERM)
