"""What a job tells the user: from rank 0 only, as a bar on a terminal and as plain lines elsewhere."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LINE_SECONDS = (5, 60)  # plain lines start at the first period, and slow down to the second
_RATE_SECONDS = 60


def clock_text(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def bytes_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


class Console:
    def __init__(self, *, speaks: bool = True) -> None:
        self._speaks = speaks
        self._warned: set[str] = set()

    def say(self, text: str) -> None:
        if self._speaks:
            with contextlib.suppress(OSError):  # a launcher that has died must not cost us the checkpoint
                print(text, file=sys.stderr, flush=True)

    def warn(self, text: str, *, once_for: str | None = None) -> None:
        if (once_for or text) not in self._warned:
            self._warned.add(once_for or text)
            self.say(f"warning: {text}")

    @contextlib.contextmanager
    def task(self, name: str) -> Iterator[Callable[..., None]]:
        """Yields a function of the share that is done and, optionally, a text to show in place of `name`."""
        if not (self._speaks and sys.stderr.isatty()):
            yield self._line_printer(name)
            return
        text = rich.progress.TextColumn("{task.description}", markup=False)
        columns = rich.progress.BarColumn(16), rich.progress.TaskProgressColumn(), text
        with rich.progress.Progress(
            *columns, console=rich.console.Console(stderr=True), transient=True, refresh_per_second=4
        ) as bar:
            task = bar.add_task(name, total=1)
            yield lambda done, text=name: bar.update(task, completed=done, description=text)

    def _line_printer(self, name: str) -> Callable[..., None]:
        began = time.monotonic()
        due = began + _LINE_SECONDS[0]

        def show(done: float, text: str = name) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + min(max(_LINE_SECONDS[0], (now - began) / 10), _LINE_SECONDS[1])
                self.say(f"{done:4.0%}  {text}")

        return show


class Pace:
    """The rate over the last minute, so that a quick warm-up does not skew the time left for long."""

    def __init__(self, position: int) -> None:
        self._marks = collections.deque([(time.monotonic(), position)])

    def rate(self, position: int) -> float:
        now = time.monotonic()
        if now > self._marks[-1][0] + 1:
            self._marks.append((now, position))
        while len(self._marks) > 2 and self._marks[1][0] < now - _RATE_SECONDS:
            self._marks.popleft()
        return (position - self._marks[0][1]) / max(now - self._marks[0][0], 1e-9)
