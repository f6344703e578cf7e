"""The version of a run folder's format, which its config, summary, policies and checkpoints each carry."""

from hvd_rl.errors import InputError

FORMAT_VERSION = 2


def require_readable(file: object, version: int) -> None:
    """Raises InputError for a file of a later release. `migrations.py` opens those of earlier ones."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file}: has format version {version}, and this hvd_rl reads up to {FORMAT_VERSION}. Upgrade hvd_rl."
        )
