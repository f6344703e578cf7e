"""Linux's batch policy for the threads and actors of a rank that learns on the CPU.

They wake each other all the time. Under the usual policy, each wake-up interrupts whichever thread is
computing; under this one it waits its turn. Their share of the CPU stays the same.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator

import psutil


@contextlib.contextmanager
def batch_scheduling(actors: Iterable[int]) -> Iterator[None]:
    """Later threads and processes inherit it. A policy that the user has chosen stays."""
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    for process in (os.getpid(), *actors):
        _change(process, os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        _change(os.getpid(), os.SCHED_BATCH, os.SCHED_OTHER)


def _change(process: int, old: int, new: int) -> None:
    with contextlib.suppress(psutil.Error):
        for thread in psutil.Process(process).threads():
            with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
                if os.sched_getscheduler(thread.id) == old:
                    os.sched_setscheduler(thread.id, new, os.sched_param(0))
