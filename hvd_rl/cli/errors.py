"""How an error reaches the user: as one message for the whole job, and an exit status."""

import contextlib
import os
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import NoReturn

from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.console import escaped
from hvd_rl.errors import STOPPED_STATUS, InputError, ReportedError, StoppedByCtrlC, out_of_memory
from hvd_rl.urls import redacted

# How long a rank other than 0 holds an error back. Rank 0 usually has the same one, and when it exits
# the launcher ends the others, so the user reads it once.
_HOLD_SECONDS = 10


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends a script on InputError or JobError as `hvd-rl` would: with one message, and the same status."""
    try:
        yield
    except StoppedByCtrlC:
        sys.exit(STOPPED_STATUS)
    except MemoryError as error:
        _print_error(out_of_memory(error))
        sys.exit(InputError.exit_status)
    except ReportedError as error:
        _report_and_exit(error)


def _report_and_exit(error: ReportedError) -> NoReturn:
    launcher = detect_launcher()
    is_other_rank = launcher is not None and (launcher.rank if error.rank is None else error.rank) != 0
    must_be_shown_here = error.only_on_this_rank and not error.shown_elsewhere
    if is_other_rank and not must_be_shown_here:
        time.sleep(_HOLD_SECONDS)
    if not error.shown_elsewhere:
        _print_error(redacted(str(error)))  # a mistyped argument is quoted, and may be a URL with a password
    if error.only_on_this_rank:
        sys.stdout.flush()
        os._exit(error.exit_status)  # Horovod's shutdown would wait for the ranks that are lost
    sys.exit(error.exit_status)


def _print_error(text: str) -> None:
    label = "error: "
    aligned = textwrap.indent(escaped(text), " " * len(label)).lstrip()
    print(label + aligned, file=sys.stderr, flush=True)
