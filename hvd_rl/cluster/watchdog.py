"""Ends a rank that is alive but stuck, because it would hold the whole job and its allocation."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

_TICK_SECONDS = 0.5
_FRAMES_SHOWN = 6
# A rank that waits in a collective is probably not the one at fault, so it lets the others speak first.
_WAITING_GRACE = 1.5


class Watchdog:
    def __init__(
        self, rank: int, limit: float, pulse: Callable[[], None], fail: Callable[[str], None]
    ) -> None:
        """`pulse` is called as long as this process runs at all; `fail` once, with the cause."""
        self._rank, self._limit, self._pulse, self._fail = rank, limit, pulse, fail
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self.beat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def beat(self) -> None:
        self._ticks = 0  # counted, not timed, so that a job that was suspended as a whole is not stalled

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        modules = 0
        while not self._closed.wait(_TICK_SECONDS):
            self._pulse()
            if len(sys.modules) > modules:  # loading libraries is progress, however slow the disk is
                modules = len(sys.modules)
                self.beat()
            self._ticks += 1
            if (stalled := self._ticks * _TICK_SECONDS) <= self._limit:
                continue
            stack = traceback.extract_stack(sys._current_frames()[self._watched])
            waiting = any(frame.filename.endswith(("collectives.py", "learner.py")) for frame in stack)
            if waiting and stalled <= self._limit * _WAITING_GRACE + 1:
                continue
            own = [
                frame for frame in stack if "-packages/" not in frame.filename or "hvd_rl" in frame.filename
            ]
            where = "".join(traceback.format_list(own[-_FRAMES_SHOWN:])).rstrip()
            self._fail(
                f"Rank {self._rank} made no progress within cluster.stall_seconds, which is "
                f"{self._limit:g}. It was at:\n{where}"
            )
            time.sleep(0.1)
            os._exit(1)  # its threads cannot be joined; its actors die with it
