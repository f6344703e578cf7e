"""Errors that reach the user as one message, without a traceback of ours."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

from hvd_rl.masking import scrubbed

STOPPED_STATUS = 75  # EX_TEMPFAIL: run it again


class ReportedError(Exception):
    """An error whose text says where, what, and what to do."""

    exit_status = 1
    # Set when another rank shows this error, so that the user reads it once.
    shown_elsewhere = False
    # Set when the other ranks do not know of it, so this rank has to show it and leave at once.
    only_on_this_rank = False
    # This rank's number in the job, once that is known. With acting ranks it need not be the launcher's.
    rank: int | None = None

    def __str__(self) -> str:
        """An env's or a client's own error may quote a secret that it was given."""
        return scrubbed(super().__str__())


class InputError(ReportedError):
    """The user's config, arguments or files are wrong."""

    exit_status = 2


class JobError(ReportedError):
    """The job cannot go on: an env, a rank or a disk failed, or a value is not finite."""


class PeerLostError(JobError):
    """A collective failed because another rank has died or has stopped answering."""


class NotMirroredError(JobError):
    """The job has ended, and its mirror lacks the result. The same command sends it."""

    exit_status = STOPPED_STATUS


class StoppedByCtrlC(KeyboardInterrupt):
    """Ctrl-C has stopped the job. It is raised once the job has its checkpoint, so that a loop over runs ends too."""


def out_of_memory(error: MemoryError) -> str:
    """Returns the message that the user gets for a MemoryError."""
    return f"This needs more memory than the process may take. Use less, or raise the limit. {error}".rstrip()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the choice that is closest to `word`, or "" if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency. Raises InputError, which says how to install it, if it is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(missing_extra(error.name or module, extra, purpose)) from None


def missing_extra(module: str, extra: str, purpose: str) -> str:
    """Returns the message that `purpose` needs `module`, which the package's `extra` installs."""
    return f"{purpose} needs {module}. Install it from the hvd_rl checkout: pip install '.[{extra}]'"
