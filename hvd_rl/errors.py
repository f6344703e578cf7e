"""Errors that reach the user as one message, without a traceback of ours."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

STOPPED_STATUS = 75  # EX_TEMPFAIL: run it again


class ReportedError(Exception):
    """An error whose text says where, what, and what to do."""

    exit_status = 1
    # Set when another rank shows this error, so that the user reads it once.
    shown_elsewhere = False
    # Set when the other ranks do not know of it, so this rank has to show it and leave at once.
    alone = False


class InputError(ReportedError):
    """The user's config, arguments or files are wrong."""

    exit_status = 2


class JobError(ReportedError):
    """The job cannot go on: an env, a rank or a disk failed, or a value is not finite."""


class PeerLostError(JobError):
    """A collective failed because another rank has died or has stopped answering."""


class StoppedByCtrlC(KeyboardInterrupt):
    """Raised once the job has its checkpoint, so that a loop over runs ends too."""

    summary: dict


def out_of_memory(error: MemoryError) -> str:
    return f"This needs more memory than the process may take. Use less, or raise the limit. {error}".rstrip()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, with a leading space; empty if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(missing_extra(error.name or module, extra, purpose)) from None


def missing_extra(module: str, extra: str, purpose: str) -> str:
    return f"{purpose} needs {module}. Install it from the hvd_rl checkout: pip install '.[{extra}]'"
