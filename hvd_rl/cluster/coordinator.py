"""Lets the ranks decide together whether to go on, to stop or to fail.

All ranks must run the same collectives in the same order, or the job hangs. So whatever could make one rank leave that
sequence, such as an error or a request to stop, is first told to all of them here.
"""

import concurrent.futures
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.stopping import StopRequests
from hvd_rl.errors import InputError, JobError, ReportedError, out_of_memory

_POLL_SECONDS = 0.2
T = TypeVar("T")


class StoppedError(Exception):
    """Raised on all ranks at once, when they have agreed to stop."""


class _RankStatus(NamedTuple):
    """What a rank tells the others while they wait for a piece of work."""

    done: bool
    error: str | None
    is_input_error: bool
    stop_reason: str | None
    clock: float


class Coordinator:
    """Runs a piece of work on every rank, so that all of them return, stop or raise the same error together."""

    def __init__(self, ranks: Ranks, requests: StopRequests | None = None) -> None:
        self.ranks = ranks
        self.requests = requests or StopRequests(Path(), None)
        self.heartbeat: Callable[[], None] = lambda: None  # tells the watchdog that this rank advances
        self.cancel = threading.Event()  # tells background work that nobody waits for it any more
        self.worker: threading.Thread | None = None  # the thread of the latest background work
        self.clock = time.monotonic()  # rank 0's time at the latest exchange
        self.failure: ReportedError | None = None  # the error that all ranks have raised

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Starts `work` on a thread of its own, to be passed to `wait`. The work must not use a collective."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self.worker = threading.Thread(target=run, daemon=True)
        self.worker.start()
        return future

    def wait(self, future: Future[T], *, stoppable: bool = True, supervised: bool = True) -> T:
        """Waits until every rank's work is done, and returns this rank's result.

        If any rank's work fails, all raise its error. If the work is `stoppable` and any rank is asked to stop, all
        raise StoppedError.

        `supervised` work counts as advancing while it computes or uses the disk. Work that runs the user's code could
        do that for ever, so it is not supervised, and has to call `heartbeat` itself.
        """
        last_activity = None
        while True:
            if not future.done():
                concurrent.futures.wait([future], _POLL_SECONDS)
            done = future.done()
            statuses = self._exchange_status(done, error=future.exception() if done else None)
            self.clock = statuses[0].clock

            activity = _activity(self.worker) if supervised and not done else None
            if done or activity != last_activity:
                self.heartbeat()
            last_activity = activity

            for status in statuses:
                if status.error is not None:
                    self.fail(InputError(status.error) if status.is_input_error else JobError(status.error))
            for status in statuses:
                if stoppable and status.stop_reason:
                    self.cancel.set()
                    raise StoppedError(status.stop_reason)
            if all(status.done for status in statuses):
                return future.result()

    def run_in_background(
        self, work: Callable[[], T], *, stoppable: bool = True, supervised: bool = True
    ) -> T:
        """Runs long work in the background, and waits for all ranks as `wait` does."""
        return self.wait(self.start(work), stoppable=stoppable, supervised=supervised)

    def run_here(self, work: Callable[[], T], *, stoppable: bool = False) -> T:
        """Runs short work on the calling thread, and waits for all ranks as `wait` does."""
        future: Future[T] = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return self.wait(future, stoppable=stoppable)

    def follow(self, *, stoppable: bool = False) -> None:
        """Waits as `wait` does, on a rank that has no part in the work."""
        self.run_here(lambda: None, stoppable=stoppable)

    def share_signal(self) -> None:
        """Makes a signal to one rank count for all, so that none goes on to a further job alone."""
        signals = self.ranks.gather(self.requests.signal)
        self.requests.signal = next(filter(None, signals), self.requests.signal)

    def fail(self, error: ReportedError) -> None:
        """Raises an error that every rank raises at this point. Only rank 0 will show it."""
        self.cancel.set()
        self.failure = error
        error.shown_elsewhere = self.ranks.rank != 0
        raise error

    def _exchange_status(self, done: bool, error: BaseException | None) -> list[_RankStatus]:
        """Tells the other ranks how this one stands, and returns the status of every rank."""
        if error is None:
            message = None
        elif isinstance(error, InputError):
            message = str(error)
        elif isinstance(error, MemoryError):
            message = out_of_memory(error)
        else:
            message = describe_failure(error, self.ranks)
        is_input_error = isinstance(error, (InputError, MemoryError))
        status = _RankStatus(done, message, is_input_error, self.requests.reason(), time.monotonic())
        return [_RankStatus._make(fields) for fields in self.ranks.gather(status)]


def _activity(thread: threading.Thread | None) -> object:
    """Returns a value that keeps changing as long as the thread runs at all, or the process uses a disk."""
    if thread is None:
        return time.monotonic()
    try:
        disk = psutil.Process().io_counters()
        scheduling = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text()
    except (OSError, AttributeError, psutil.Error):  # the thread has just ended, or a sandbox hides these
        return time.monotonic()
    return scheduling, disk.read_bytes, disk.write_bytes


def describe_failure(error: BaseException, ranks: Ranks) -> str:
    """Returns the message for an error on this rank. Only an unforeseen error comes with its traceback."""
    where = f"rank {ranks.rank}: " if ranks.size > 1 else ""
    if isinstance(error, ReportedError):
        return f"{where}{error}"
    if isinstance(error, MemoryError):
        return where + out_of_memory(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{where}{error.filename or 'a file'}: {error.strerror}."
    return where + "".join(traceback.format_exception(error)).rstrip()
