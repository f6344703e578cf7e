"""Joint decisions. Whatever could make one rank leave the common sequence of collectives passes here."""

import concurrent.futures
import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import psutil

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.stopping import StopRequests
from hvd_rl.errors import InputError, JobError, ReportedError, out_of_memory

_POLL_SECONDS = 0.2
T = TypeVar("T")


class StoppedError(Exception):
    """Raised on all ranks at once, when they have agreed to stop."""


class Coordinator:
    def __init__(self, ranks: Ranks, requests: StopRequests | None = None) -> None:
        self.ranks, self.requests = ranks, requests or StopRequests(Path(), None)
        self.heartbeat: Callable[[], None] = lambda: None
        self.cancel = threading.Event()  # tells background work that nobody waits for it any more
        self.worker: threading.Thread | None = None  # of the latest background work
        self.clock = time.monotonic()  # rank 0's, at the latest exchange
        self.failure: ReportedError | None = None  # the error that all ranks have raised

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` in the background. It must not use a collective."""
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
        """Until every rank's work is done, or any rank's has failed, or a stop is asked for.

        `supervised` work counts as advancing while it computes or uses the disk. Work that runs the user's code
        could do that for ever, so it is not, and has to call `beat`.
        """
        activity = None
        while True:
            done = bool(concurrent.futures.wait([future], _POLL_SECONDS).done)
            error = future.exception() if done else None
            own = [done, error and self._describe(error), self.requests.reason(), time.monotonic()]
            dones, errors, reasons, clocks = zip(*self.ranks.gather(own), strict=True)
            self.clock = clocks[0]
            earlier, activity = activity, _activity(self.worker) if supervised and not done else None
            if done or activity != earlier:
                self.heartbeat()
            for is_input, text in filter(None, errors):
                self.fail((InputError if is_input else JobError)(text))
            if stoppable and any(reasons):
                self.cancel.set()
                raise StoppedError(next(filter(None, reasons)))
            if all(dones):
                return future.result()

    def together(self, work: Callable[[], T], *, stoppable: bool = True, supervised: bool = True) -> T:
        return self.wait(self.start(work), stoppable=stoppable, supervised=supervised)

    def each(self, work: Callable[[], T], *, stoppable: bool = False) -> T:
        """Runs short work in this thread, and raises any rank's error on all."""
        future: Future[T] = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return self.wait(future, stoppable=stoppable)

    def fail(self, error: ReportedError) -> None:
        """For an error that every rank raises at this point."""
        self.cancel.set()
        self.failure, error.shown_elsewhere = error, self.ranks.rank != 0
        raise error

    def _describe(self, error: BaseException) -> list[Any]:
        if isinstance(error, InputError):
            return [True, str(error)]
        if isinstance(error, MemoryError):
            return [True, out_of_memory(error)]
        return [False, describe_failure(error, self.ranks)]


def _activity(thread: threading.Thread | None) -> tuple[Any, ...]:
    """Changes as long as the thread runs at all, or the process reads or writes a disk."""
    process = psutil.Process()
    with contextlib.suppress(
        OSError, AttributeError, psutil.Error
    ):  # it has just ended, or this is a sandbox
        disk = process.io_counters()
        return (
            Path(f"/proc/self/task/{thread and thread.native_id}/schedstat").read_text(),
            disk.read_bytes,
            disk.write_bytes,
        )
    return (time.monotonic(),)


def describe_failure(error: BaseException, ranks: Ranks) -> str:
    where = f"rank {ranks.rank}: " if ranks.size > 1 else ""
    if isinstance(error, ReportedError):
        return f"{where}{error}"
    if isinstance(error, MemoryError):
        return where + out_of_memory(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{where}{error.filename or 'a file'}: {error.strerror}."
    return where + "".join(traceback.format_exception(error)).rstrip()
