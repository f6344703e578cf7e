"""Ends a rank that is alive but stuck, because it would hold the whole job and its allocation."""

import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from hvd_rl.cluster.coordinator import Coordinator

_TICK_SECONDS = 0.5
_BUSY_TICKS = 3  # after so many without a heartbeat, the watchdog looks for a killed rank
_FRAMES_SHOWN = 6
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A rank that waits in a collective is probably not the one at fault, so it lets the others speak first.
_WAITING_GRACE = 1.5


class Watchdog:
    """A thread that ends the process when `limit` seconds pass without a heartbeat, and says where it was stuck."""

    def __init__(
        self,
        coordinator: Coordinator,
        limit: float,
        pulse: Callable[[], None],
        killed_rank: Callable[[], str | None],
        fail: Callable[[str], None],
    ) -> None:
        """Starts to watch the calling thread.

        `pulse` is called as long as this process runs at all, and `fail` with the cause of the job's end.

        A rank that is busy, as with compiling, would hear of a killed peer only after the launcher's few seconds
        of grace. So the watchdog asks for a `killed_rank` in its place.
        """
        self.coordinator = coordinator
        # Set on a rank that only acts. It may wait any time for the learners, whose own watchdogs watch them.
        self.may_idle = False
        self._limit = limit
        self._pulse = pulse
        self._killed_rank = killed_rank
        self._fail = fail
        self._watched_thread = threading.current_thread()
        self._closed = threading.Event()
        # Ticks are counted and not timed, so that a job that was suspended as a whole does not count as stalled.
        self._ticks_since_heartbeat = 0
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def heartbeat(self) -> None:
        """Notes that the rank has made progress."""
        self._ticks_since_heartbeat = 0

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        loaded_modules = 0
        while not self._closed.wait(_TICK_SECONDS):
            self._pulse()
            if len(sys.modules) > loaded_modules:  # loading libraries is progress, however slow the disk is
                loaded_modules = len(sys.modules)
                self.heartbeat()
            self._ticks_since_heartbeat += 1
            if self._ticks_since_heartbeat >= _BUSY_TICKS:
                self._report_killed_rank()
            if self._is_stalled():
                self._end_process()

    def _report_killed_rank(self) -> None:
        if cause := self._killed_rank():
            self._fail(cause)

    def _is_stalled(self) -> bool:
        worker = self.coordinator.worker
        if self.may_idle and self.coordinator.ranks.may_wait and not (worker and worker.is_alive()):
            self.heartbeat()
        allowed_seconds = self._limit
        if self.coordinator.ranks.may_wait:
            allowed_seconds = self._limit * _WAITING_GRACE + 1
        return self._ticks_since_heartbeat * _TICK_SECONDS > allowed_seconds

    def _end_process(self) -> None:
        threads = [self._watched_thread]
        worker = self.coordinator.worker
        if worker and worker.is_alive():
            threads.append(worker)
        stacks = "\n".join(_format_stack(thread) for thread in threads)
        self._fail(
            f"Rank {self.coordinator.ranks.rank} made no progress within cluster.stall_seconds, which is "
            f"{self._limit:g}. It was at:\n{stacks}"
        )
        time.sleep(0.1)
        os._exit(1)  # its threads cannot be joined; its actors die with it


def _format_stack(thread: threading.Thread) -> str:
    """Returns a thread's last frames in our code and the user's, without those in libraries."""
    innermost = sys._current_frames().get(thread.ident or 0)
    if innermost is None:
        return ""
    frames = [(frame, line) for frame, line in traceback.walk_stack(innermost) if not _is_in_library(frame)]
    outermost_first = reversed(frames[:_FRAMES_SHOWN])
    return "".join(traceback.StackSummary.extract(outermost_first).format()).rstrip()


def _is_in_library(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package != "hvd_rl" and frame.f_code.co_filename.startswith(_LIBRARIES)
