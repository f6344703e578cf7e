"""Messages and progress for the user, on standard error.

Progress is a bar on a terminal or in a notebook's cell. In a log file or under a launcher it is an occasional line.
"""

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

# Not `tqdm.auto`: in a notebook it warns if ipywidgets is missing, and otherwise needs a widget extension.
from tqdm import tqdm

from hvd_rl.masking import scrubbed

_SHORTEST_LINE_PERIOD_SECONDS = 5
_LONGEST_LINE_PERIOD_SECONDS = 60
_REDRAW_SECONDS = 0.25
_BAR_STEPS = 1000
_UNKNOWN_SCREEN = os.terminal_size((200, 24))
_RATE_WINDOW_SECONDS = 60


def clock_text(seconds: float) -> str:
    """Returns a duration in the form `1:02:03`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}"


def bytes_text(size: float) -> str:
    """Returns a number of bytes in the form `1.5 GB` or `20.0 MB`."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def count_text(number: int, noun: str) -> str:
    """Returns a count in the form `1 rank` or `2 ranks`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def number_text(value: float, digits: int = 5) -> str:
    """Returns a score or the like: `25,169` from a thousand on, as steps are shown, and else to so many digits."""
    rounded = float(f"{value:.{digits}g}")
    if 1e3 <= abs(rounded) < 1e15:
        return f"{value:,.0f}"
    return f"{rounded:.{max(digits, 3)}g}"


def spread_text(mean: float, deviation: float) -> str:
    """Returns a mean and its standard deviation in the form `25,169 ± 2,520 (sd)`."""
    return f"{number_text(mean)} ± {number_text(deviation, 3)} (sd)"


def escaped(text: str) -> str:
    """Returns lines of text with escapes for what a terminal would obey, which a name from a file may hold."""
    return "".join(
        letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text
    )


class Console:
    """Tells the user what is going on. In a job only rank 0's console `speaks`, so each message appears once."""

    def __init__(self, *, speaks: bool = True) -> None:
        self._speaks = speaks
        self._warned_of: set[str] = set()

    def say(self, text: str) -> None:
        if self._speaks:
            with contextlib.suppress(OSError):  # a launcher that has died must not cost us the checkpoint
                print(escaped(scrubbed(text)), file=sys.stderr, flush=True)

    def warn(self, text: str, *, once_for: str | None = None) -> None:
        """Says a warning once. Warnings with the same `once_for` count as one, whatever their text."""
        topic = once_for or text
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self.say(f"warning: {text}")

    @contextlib.contextmanager
    def task(self, name: str) -> Iterator[Callable[..., None]]:
        """Shows a task's progress while the block runs, and yields the function `show(share_done, text=name)`.

        The share runs from 0 to 1. The function may be called as often as the caller likes.
        """
        if self._speaks and _can_draw_a_bar():
            with _progress_bar(name) as show:
                yield show
        else:
            yield self._progress_lines(name)

    def _progress_lines(self, name: str) -> Callable[..., None]:
        """Returns a `show` that prints a line now and then, and more rarely as the task goes on."""
        started = time.monotonic()
        next_line_at = started + _SHORTEST_LINE_PERIOD_SECONDS

        def show(share_done: float, text: str = name) -> None:
            nonlocal next_line_at
            now = time.monotonic()
            if now >= next_line_at:
                period = max(_SHORTEST_LINE_PERIOD_SECONDS, (now - started) / 10)
                next_line_at = now + min(period, _LONGEST_LINE_PERIOD_SECONDS)
                self.say(f"{share_done:4.0%}  {text}")

        return show


class _Bar(tqdm):
    """A tqdm bar that leaves the user's process alone: it starts no thread, and takes no multiprocessing lock."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class _StreamAboveBar:
    """Stands in for an output stream while a bar shows, and prints each of its lines above the bar."""

    def __init__(self, stream: TextIO, bar: _Bar) -> None:
        self._stream = stream
        self._bar = bar
        self._unfinished_line = ""

    def write(self, text: str) -> int:
        with _Bar.get_lock():
            lines, newline, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
            if newline:
                self._bar.clear()
                print(lines, file=self._stream, flush=True)
                self._bar.refresh()
        return len(text)

    def flush(self) -> None:
        if self._unfinished_line:
            self.write("\n")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _progress_bar(name: str) -> Iterator[Callable[..., None]]:
    """Draws a bar, and yields its `show`. Afterwards a terminal's bar is wiped, and a notebook's stays."""
    bar = _Bar(
        desc=escaped(name),
        total=_BAR_STEPS,
        file=sys.stderr,
        bar_format="{percentage:3.0f}% |{bar:10}| {desc}",
        mininterval=_REDRAW_SECONDS,
        miniters=0,  # the text may change while the share does not
        dynamic_ncols=_screen_has_a_size(),
        ncols=_UNKNOWN_SCREEN.columns,
        nrows=_UNKNOWN_SCREEN.lines,
        leave=False,
    )

    def show(share_done: float, text: str = name) -> None:
        steps_done = round(min(max(0.0, share_done), 1.0) * _BAR_STEPS)
        bar.set_description_str(escaped(text), refresh=False)
        bar.update(steps_done - bar.n)

    try:
        with _printing_above(bar):
            yield show
    finally:
        bar.leave = _in_notebook() and bar.n > 0
        bar.close()


@contextlib.contextmanager
def _printing_above(bar: _Bar) -> Iterator[None]:
    """Keeps our messages, Python's warnings and whatever the user's code prints from garbling the bar."""
    with contextlib.ExitStack() as redirections:
        stderr = _StreamAboveBar(sys.stderr, bar)
        redirections.enter_context(contextlib.redirect_stderr(stderr))
        redirections.callback(stderr.flush)
        if sys.stdout and (_in_notebook() or sys.stdout.isatty()):
            stdout = _StreamAboveBar(sys.stdout, bar)
            redirections.enter_context(contextlib.redirect_stdout(stdout))
            redirections.callback(stdout.flush)
        yield


def _can_draw_a_bar() -> bool:
    another_bar_shows = isinstance(sys.stderr, _StreamAboveBar)
    return not another_bar_shows and (_in_notebook() or sys.stderr.isatty())


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _screen_has_a_size() -> bool:
    """Returns False in a notebook, and on a terminal that reports 0 by 0, where tqdm would draw nothing."""
    if _in_notebook():
        return False
    try:
        return min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except OSError:
        return False


class _Sample(NamedTuple):
    time: float
    position: int


class Pace:
    """Measures a rate over the last minute, so that a quick warm-up does not skew the time left for long."""

    def __init__(self, position: int) -> None:
        self._samples = collections.deque([_Sample(time.monotonic(), position)])

    @property
    def seconds(self) -> float:
        """The length of time over which the rate is measured."""
        return time.monotonic() - self._samples[0].time

    def rate(self, position: int) -> float:
        """Notes the present position, and returns how far it advances in a second."""
        now = time.monotonic()
        if now > self._samples[-1].time + 1:
            self._samples.append(_Sample(now, position))
        while len(self._samples) > 2 and self._samples[1].time < now - _RATE_WINDOW_SECONDS:
            self._samples.popleft()
        oldest = self._samples[0]
        return (position - oldest.position) / max(now - oldest.time, 1e-9)
