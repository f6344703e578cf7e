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
_BUSY_TICKS = 3
_FRAMES_SHOWN = 6
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A rank that waits in a collective is probably not the one at fault, so it lets the others speak first.
_WAITING_GRACE = 1.5


class Watchdog:
    def __init__(
        self,
        coordinator: Coordinator,
        limit: float,
        pulse: Callable[[], None],
        killed_rank: Callable[[], str | None],
        fail: Callable[[str], None],
    ) -> None:
        """`pulse` is called as long as this process runs at all, and `fail` with the cause of the job's end.

        A rank that is busy, as with compiling, would hear of a killed peer only after the launcher's few seconds
        of grace. So this asks for a `killed_rank` in its place.
        """
        self._killed_rank = killed_rank
        self._coordinator, self._limit, self._pulse, self._fail = coordinator, limit, pulse, fail
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self.heartbeat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def heartbeat(self) -> None:
        self._ticks = 0  # counted, not timed, so that a job that was suspended as a whole is not stalled

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        modules = 0
        while not self._closed.wait(_TICK_SECONDS):
            self._pulse()
            if len(sys.modules) > modules:  # loading libraries is progress, however slow the disk is
                modules = len(sys.modules)
                self.heartbeat()
            self._ticks += 1
            if self._ticks >= _BUSY_TICKS and (loss := self._killed_rank()):
                self._fail(loss)
            if (stalled := self._ticks * _TICK_SECONDS) <= self._limit:
                continue
            if self._coordinator.ranks.may_wait and stalled <= self._limit * _WAITING_GRACE + 1:
                continue
            worker = self._coordinator.worker
            where = "\n".join(
                map(_place, [self._watched, *([worker.ident] if worker and worker.is_alive() else [])])
            )
            self._fail(
                f"Rank {self._coordinator.ranks.rank} made no progress within cluster.stall_seconds, which is "
                f"{self._limit:g}. It was at:\n{where}"
            )
            time.sleep(0.1)
            os._exit(1)  # its threads cannot be joined; its actors die with it


def _place(thread: int | None) -> str:
    """The last frames of our code and the user's, without the libraries'."""
    top = sys._current_frames().get(thread or 0)
    frames: list[tuple[FrameType, int]] = []
    for frame, line in traceback.walk_stack(top) if top else ():
        ours = frame.f_globals.get("__name__", "").partition(".")[0] == "hvd_rl"
        if ours or not frame.f_code.co_filename.startswith(_LIBRARIES):
            frames.insert(0, (frame, line))
    return "".join(traceback.StackSummary.extract(frames[-_FRAMES_SHOWN:]).format()).rstrip()
