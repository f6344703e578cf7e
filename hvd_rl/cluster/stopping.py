"""The ways to ask a job to stop: a signal, a STOP file, or the end of its wall-time budget."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_FILE_CHECK_SECONDS = 0.1  # the run folder may be on a slow network file system


class StopRequests:
    """What this rank has heard. Acting on it is a joint decision; see Coordinator."""

    def __init__(self, run: Path, max_seconds: float | None) -> None:
        self.file, self._max_seconds = run / "STOP", max_seconds
        self._checked = time.monotonic()
        self._deadline: float | None = None
        self._started = self._checked
        self._reason: str | None = None
        self._watching_file = False

    def begin_training(self) -> None:
        """The budget counts from the job's start. Training gets a tenth of it, however long set-up took."""
        if self._max_seconds is not None:
            self._deadline = max(self._started + self._max_seconds, time.monotonic() + self._max_seconds / 10)

    def watch_file(self) -> None:
        self._watching_file = True

    def reason(self) -> str | None:
        now = time.monotonic()
        if self._reason is None and self._deadline is not None and now > self._deadline:
            self._reason = "train.max_seconds is spent"
        if self._reason is None and self._watching_file and now > self._checked + _FILE_CHECK_SECONDS:
            self._checked = now
            self._reason = "a STOP file" if self.file.exists() else None
        return self._reason

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: FrameType | None) -> None:
            self._reason = self._reason or signal.Signals(number).name

        on_main = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, note) for number in _SIGNALS if on_main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)
