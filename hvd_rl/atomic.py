"""Output that appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvd_rl.errors import InputError


def require_new(*outs: Path) -> None:
    for out in outs:
        if os.path.lexists(out):
            raise InputError(f"{out}: already exists. Remove it, or choose another name.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden name beside `out` for a new file or folder, which becomes `out` if the block succeeds."""
    target = Path(os.path.realpath(out))
    draft = target.parent / f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for path in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}.") from None
    finally:
        if os.path.lexists(draft):
            shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink()
