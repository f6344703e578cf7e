"""Lets one process run any number of jobs, in turn or on several threads."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator

from hvd_rl.console import Console
from hvd_rl.errors import InputError

# Memory can be freed only while no job runs. When so many have overlapped, the next waits for that.
_MAX_OVERLAPPING_JOBS = 12

_changes = threading.Condition()  # guards the two below
_threads_in_jobs: list[threading.Thread] = []
_jobs_since_freeing = 0
# Setting up changes what all threads share: the imports, the search path, standard error and TensorFlow's devices.
_setting_up = threading.RLock()


@contextlib.contextmanager
def one_more_job(*, has_peers: bool) -> Iterator[Callable[[], None]]:
    """Frees what earlier jobs have left, and waits until no other is setting itself up.

    It yields a function to call when this job is set up. A job that `has_peers`, other ranks, has to be the only one.
    """
    _admit(has_peers)
    try:
        with contextlib.ExitStack() as set_up:
            set_up.enter_context(_setting_up)
            yield set_up.close
    finally:
        with _changes:
            _threads_in_jobs.remove(threading.current_thread())
            _changes.notify_all()


def _admit(has_peers: bool) -> None:
    global _jobs_since_freeing
    thread = threading.current_thread()

    def has_room() -> bool:
        is_in_a_callback = thread in _threads_in_jobs
        return not _threads_in_jobs or is_in_a_callback or _jobs_since_freeing < _MAX_OVERLAPPING_JOBS

    with _changes:
        if has_peers and _threads_in_jobs:
            raise InputError(
                "train: this rank is already training, and two jobs would mix up their gradients. Under a launcher, "
                "call train for one run after another."
            )
        if not has_room():
            Console().say("waiting for this process's other jobs to end, so that their memory can be freed")
        _changes.wait_for(has_room)
        if _jobs_since_freeing and not _threads_in_jobs:
            _free_memory()
            _jobs_since_freeing = 0
        _jobs_since_freeing += 1
        _threads_in_jobs.append(thread)


def _free_memory() -> None:
    gc.collect()  # a job's parts refer to each other
    if "tensorflow" in sys.modules:
        from hvd_rl.networks.xla_cache import free_compiled_programs

        free_compiled_programs()
    ctypes.CDLL(None).malloc_trim(0)  # the next job's threads would take new memory beside what is free
