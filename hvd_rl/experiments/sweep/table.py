"""A sweep's progress: one live table on a terminal, and a line for each change elsewhere."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import rich.console
import rich.live
import rich.table
from rich.text import Text

from hvd_rl.config.settings import Config
from hvd_rl.console import Console, clock_text
from hvd_rl.experiments.metric_lines import read_metrics
from hvd_rl.training.schedule import Schedule

_TAIL_BYTES = 1 << 14
_REDRAW_SECONDS = 1
_LINE_SECONDS = 60
_SPARE_LINES = 4
_ANY_WIDTH = 1000
# On a terminal that is too short for all rows, these come first.
_COLOURS = {"running": "cyan", "failed": "red", "in use": "yellow", "stopped": "yellow", "waiting": "dim"}
_STOPPING = "Stopping with checkpoints. Ctrl-C ends the runs at once."


@dataclass
class Row:
    name: str
    path: Path
    config: Config
    status: str
    cause: str = ""

    def cells(self) -> list[str]:
        """The share that is done, the latest training and evaluation returns, and the time spent."""
        last = {k: v for line in read_metrics(self.path, _TAIL_BYTES) for k, v in line.items()}
        done = last.get("env_steps" if self.config.online else "updates", 0) / Schedule(self.config).length
        returns = [f"{last[key]:.5g}" if key in last else "" for key in ("train/return", "eval/return")]
        return [f"{done:.0%}", *returns, clock_text(last["seconds"]) if "seconds" in last else ""]


def tally(rows: list[Row]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(r.status for r in rows).items())


def print_table(rows: list[Row]) -> None:
    rich.console.Console(width=None if sys.stdout.isatty() else _ANY_WIDTH).print(_table(rows))


def _table(rows: list[Row]) -> rich.table.Table:
    table = rich.table.Table(rich.table.Column("run", overflow="fold"), "status", box=None, pad_edge=False)
    for heading in ("done", "train return", "eval return", "time"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(Text(row.name), Text(row.status, _COLOURS.get(row.status, "green")), *row.cells())
    return table


@contextlib.contextmanager
def watching(rows: list[Row]) -> Iterator[Callable[..., None]]:
    """Yields a function to call often. It starts no thread, since the sweep forks."""
    if not sys.stderr.isatty():
        yield _line_printer(rows)
        return
    console, order, due = rich.console.Console(stderr=True), [*_COLOURS, "finished"], 0.0

    def show(*, stopping: bool) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due, room = time.monotonic() + _REDRAW_SECONDS, max(1, console.height - _SPARE_LINES)
            shown = rows if len(rows) <= room else sorted(rows, key=lambda r: order.index(r.status))[:room]
            footer = Text(f"{tally(rows)}. {_STOPPING * stopping}")
            live.update(rich.console.Group(_table(shown), footer), refresh=True)

    with rich.live.Live(console=console, auto_refresh=False, transient=True) as live:
        yield show


def _line_printer(rows: list[Row]) -> Callable[..., None]:
    console, told = Console(), [row.status for row in rows]
    due = time.monotonic() + _LINE_SECONDS

    def show(*, stopping: bool) -> None:
        nonlocal due
        if stopping:
            console.warn(_STOPPING)
        for index, row in enumerate(rows):
            if row.status != told[index]:
                told[index] = row.status
                console.say(f"{row.name}: {row.status}")
        if time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            running = [f"{row.name} {row.cells()[0]}" for row in rows if row.status == "running"]
            console.say("; ".join([tally(rows), *running]))

    return show
