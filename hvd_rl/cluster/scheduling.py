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
    """Puts this process and the actors with these pids under the batch policy, unless the user has chosen a policy.

    Threads and processes that start within the block inherit it.
    """
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    for pid in (os.getpid(), *actors):
        _change_policy(pid, os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        _change_policy(os.getpid(), os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(pid: int, old: int, new: int) -> None:
    """Moves those threads of a process that are under the `old` policy to the `new` one."""
    with contextlib.suppress(psutil.Error):
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
                if os.sched_getscheduler(thread.id) == old:
                    os.sched_setscheduler(thread.id, new, os.sched_param(0))
