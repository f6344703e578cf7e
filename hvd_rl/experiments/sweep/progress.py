"""A sweep's progress: one live table on a terminal, and a line for each change elsewhere."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import rich.console
import rich.live
import rich.table
from rich.text import Text

from hvd_rl.config.settings import Config
from hvd_rl.console import Console, clock_text, number_text
from hvd_rl.experiments.metric_lines import read_metrics
from hvd_rl.training.schedule import Schedule

_METRICS_TAIL_BYTES = 1 << 14
_REDRAW_SECONDS = 1
_TALLY_LINE_SECONDS = 60
_SPARE_TERMINAL_LINES = 4
_WIDTH_WITHOUT_TERMINAL = 1000  # so that no name is folded
# Every status of a run. A terminal that is too short for all runs shows them in this order.
_STATUS_COLOURS = {
    "running": "cyan",
    "failed": "red",
    "in use": "yellow",  # another process has it
    "stopped": "yellow",
    "waiting": "dim",
    "finished": "green",
}
_STOPPING = "Stopping with checkpoints. Ctrl-C ends the runs at once."


@dataclass
class SweepRun:
    """A run of a sweep, whose status changes as the sweep goes on."""

    name: str  # its folder, relative to the sweep's
    path: Path
    config: Config
    status: str
    cause: str = ""  # why it failed


class _ProgressCells(NamedTuple):
    """How far a run has come, as the table shows it."""

    done: str
    train_return: str
    eval_return: str
    time: str


def tally(runs: list[SweepRun]) -> str:
    """Returns a text such as `4 finished, 2 running`."""
    counts = Counter(run.status for run in runs)
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def print_table(runs: list[SweepRun]) -> None:
    width = None if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL
    rich.console.Console(width=width).print(_table(runs))


def _table(runs: list[SweepRun]) -> rich.table.Table:
    table = rich.table.Table(rich.table.Column("run", overflow="fold"), "status", box=None, pad_edge=False)
    for heading in ("done", "train return", "eval return", "time"):
        table.add_column(heading, justify="right", no_wrap=True)
    for run in runs:
        status = Text(run.status, _STATUS_COLOURS.get(run.status, "green"))
        table.add_row(Text(run.name), status, *_read_progress(run))
    return table


def _read_progress(run: SweepRun) -> _ProgressCells:
    latest: dict[str, float] = {}
    for line in read_metrics(run.path, _METRICS_TAIL_BYTES):
        latest |= line
    position = latest.get("env_steps" if run.config.online else "updates", 0)
    return _ProgressCells(
        done=f"{position / Schedule(run.config).length:.0%}",
        train_return=number_text(latest["train/return"]) if "train/return" in latest else "",
        eval_return=number_text(latest["eval/return"]) if "eval/return" in latest else "",
        time=clock_text(latest["seconds"]) if "seconds" in latest else "",
    )


class _LiveTable:
    """Redraws the table in place, on a terminal."""

    def __init__(self, runs: list[SweepRun], live: rich.live.Live) -> None:
        self._runs = runs
        self._live = live
        self._next_redraw_at = 0.0

    def update(self, *, stopping: bool) -> None:
        if time.monotonic() < self._next_redraw_at:
            return
        self._next_redraw_at = time.monotonic() + _REDRAW_SECONDS
        hint = _STOPPING if stopping else ""
        footer = Text(f"{tally(self._runs)}. {hint}")
        self._live.update(rich.console.Group(_table(self._runs_that_fit()), footer), refresh=True)

    def _runs_that_fit(self) -> list[SweepRun]:
        room = max(1, self._live.console.height - _SPARE_TERMINAL_LINES)
        if len(self._runs) <= room:
            return self._runs
        statuses = list(_STATUS_COLOURS)
        return sorted(self._runs, key=lambda run: statuses.index(run.status))[:room]


class _StatusLines:
    """Prints a line when a run's status changes, and a tally now and then, as suits a log file."""

    def __init__(self, runs: list[SweepRun]) -> None:
        self._runs = runs
        self._console = Console()
        self._printed_statuses = {run.name: run.status for run in runs}
        self._next_tally_at = time.monotonic() + _TALLY_LINE_SECONDS

    def update(self, *, stopping: bool) -> None:
        if stopping:
            self._console.warn(_STOPPING)
        for run in self._runs:
            if run.status != self._printed_statuses[run.name]:
                self._printed_statuses[run.name] = run.status
                self._console.say(f"{run.name}: {run.status}")
        if time.monotonic() >= self._next_tally_at:
            self._next_tally_at = time.monotonic() + _TALLY_LINE_SECONDS
            running = [
                f"{run.name} {_read_progress(run).done}" for run in self._runs if run.status == "running"
            ]
            self._console.say("; ".join([tally(self._runs), *running]))


@contextlib.contextmanager
def progress_display(runs: list[SweepRun]) -> Iterator[_LiveTable | _StatusLines]:
    """Yields a display, whose `update` is to be called often. It starts no thread, because the sweep forks."""
    if not sys.stderr.isatty():
        yield _StatusLines(runs)
        return
    console = rich.console.Console(stderr=True)
    with rich.live.Live(console=console, auto_refresh=False, transient=True) as live:
        yield _LiveTable(runs, live)
