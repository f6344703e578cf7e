"""The table of all runs, which ends the page and is what `--csv` saves."""

import csv
import io
from typing import NamedTuple

from hvd_rl.experiments.report.grouping import Task
from hvd_rl.experiments.report.runs import AbsentRun, Run
from hvd_rl.serving.predictions_file import inert

_FORMAT_VERSION = 1
_REPEAT_NOTE = "Not counted: another run has the same settings and seed."


class RunRow(NamedTuple):
    """One run. The fields are the columns of the CSV file, in order; None is an empty cell."""

    task: str | None = None
    variant: str | None = None
    seed: int | None = None
    status: str = ""
    eval_return: float | None = None
    env_steps: int | None = None
    updates: int | None = None
    seconds: float | None = None
    ranks: int | None = None
    run: str = ""
    note: str = ""
    format_version: int = _FORMAT_VERSION


CSV_HEADER = ",".join(RunRow._fields) + "\r\n"


def run_rows(tasks: list[Task], absent: list[AbsentRun]) -> list[RunRow]:
    """Returns a row for every run, whatever became of it."""
    rows = []
    for task in tasks:
        for variant in task.variants:
            rows += [_row(run, task, variant.label, note=run.cause) for run in variant.runs]
        rows += [_row(run, task, label="", note=_REPEAT_NOTE) for run in task.repeats]
    return rows + [RunRow(run=run.name, status=run.status, note=run.cause) for run in absent]


def _row(run: Run, task: Task, label: str, note: str) -> RunRow:
    return RunRow(
        task=task.name,
        variant=label,
        seed=run.config.seed,
        status=run.status,
        eval_return=run.score,
        env_steps=int(run.last("env_steps") or 0),
        updates=int(run.last("updates") or 0),
        seconds=run.last("seconds"),
        ranks=run.ranks,
        run=run.name,
        note=note,
    )


def as_csv(rows: list[RunRow]) -> bytes:
    """Returns the table as a CSV file, in which no text can pass for a spreadsheet's formula."""
    text = io.StringIO()
    text.write(CSV_HEADER)
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue().encode(errors="backslashreplace")
