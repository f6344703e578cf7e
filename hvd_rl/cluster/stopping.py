"""The ways to ask a job to stop: a signal, a STOP file, or the end of its wall-time budget."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from hvd_rl.errors import STOPPED_STATUS, StoppedByCtrlC

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_FILE_CHECK_SECONDS = 0.1  # the run folder may be on a slow network file system


class StopRequests:
    """Collects this rank's reasons to stop. The ranks act on one together, through the `Coordinator`."""

    def __init__(self, run: Path, max_seconds: float | None) -> None:
        self.run = run
        self.file = run / "STOP"
        self._max_seconds = max_seconds
        self._started_at = time.monotonic()
        self._deadline: float | None = None
        self._watching_file = False
        self._file_checked_at = self._started_at
        self._reason: str | None = None
        self.signal: str | None = (
            None  # the name of the first that has come, whether or not it stopped the job
        )

    def begin_training(self) -> None:
        """Sets the deadline. The budget counts from the job's start, but training gets at least a tenth of it."""
        if self._max_seconds is not None:
            self._deadline = max(
                self._started_at + self._max_seconds, time.monotonic() + self._max_seconds / 10
            )

    def watch_file(self) -> None:
        """Heeds the STOP file from now on. Until the job has claimed its folder, one may be an earlier job's."""
        self._watching_file = True

    def reason(self) -> str | None:
        """Returns the first reason to stop that has come up, or None."""
        now = time.monotonic()
        if self._reason is None and self._deadline is not None and now > self._deadline:
            self._reason = "train.max_seconds is spent"
        if self._reason is None and self._watching_file and now > self._file_checked_at + _FILE_CHECK_SECONDS:
            self._file_checked_at = now
            if self.file.exists():
                self._reason = "a STOP file"
        return self._reason

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Takes SIGTERM and SIGINT as requests to stop while the block runs. That only works on the main thread.

        The block is the job, so its budget counts from here.
        """
        self._started_at = time.monotonic()
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                previous_handlers[number] = signal.signal(number, self._note_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def pass_signal_on(self) -> None:
        """Ends the program if a signal came during the job, which has its checkpoint by now.

        A program that has set a handler of its own for SIGTERM decides there what becomes of it.
        """
        if self.signal == "SIGINT":
            raise StoppedByCtrlC
        if self.signal == "SIGTERM":
            if signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, None):
                raise SystemExit(STOPPED_STATUS)
            signal.raise_signal(signal.SIGTERM)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number).name
        self._reason = self._reason or self.signal
