"""Compares variants across tasks, by the interquartile mean of their normalised final scores."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from hvd_rl.errors import InputError, suggestion
from hvd_rl.experiments.report.estimates import Estimate, interquartile_mean
from hvd_rl.experiments.report.grouping import Task

_BASELINE_COLUMNS = ("task", "low", "high")

_Scores = dict[str, dict[str, list[float]]]  # by task's name and variant's label, the score of each seed


class Scale(NamedTuple):
    """The scores of a task that count as 0 and as 1."""

    low: float
    high: float

    def normalize(self, scores: list[float]) -> list[float]:
        return [(score - self.low) / (self.high - self.low) for score in scores]


class Aggregate(NamedTuple):
    """The comparison across tasks."""

    scales: dict[str, Scale]  # by task
    estimates: dict[str, Estimate]  # by variant
    left_out: list[str]  # the tasks and variants that the estimates lack, each with the reason


def aggregate(tasks: list[Task], baselines: Path | None) -> Aggregate:
    """Returns an estimate for each variant that has a score on every task. That takes at least two tasks.

    Scores are scaled by the `baselines` file, or else by each task's lowest and highest score.
    """
    scores = _final_scores(tasks)
    scales = _read_baselines(baselines, list(scores)) if baselines else _observed_scales(scores)
    if len(scores) < 2:
        return Aggregate({}, {}, [])
    left_out = [f"{task} (all its scores are equal)" for task in scores if task not in scales]
    if len(scales) < 2:
        return Aggregate(scales, {}, left_out)

    estimates = {}
    for label in dict.fromkeys(label for task in scales for label in scores[task]):
        scored_tasks = sum(label in scores[task] for task in scales)
        if scored_tasks < len(scales):
            left_out.append(f"{label} (scored on {scored_tasks} of {len(scales)} tasks)")
            continue
        estimates[label] = interquartile_mean(
            [scale.normalize(scores[task][label]) for task, scale in scales.items()]
        )
    return Aggregate(scales, estimates, left_out)


def _final_scores(tasks: list[Task]) -> _Scores:
    """Returns the scores, without the variants and the tasks that have none."""
    scores = {}
    for task in tasks:
        by_label = {variant.label_across_tasks: variant.scores for variant in task.variants if variant.scores}
        if by_label:
            scores[task.name] = by_label
    return scores


def _observed_scales(scores: _Scores) -> dict[str, Scale]:
    """Returns the range of each task's scores. A task whose scores are all equal has none."""
    scales = {}
    for task, by_label in scores.items():
        pooled = [score for seeds in by_label.values() for score in seeds]
        if min(pooled) < max(pooled):
            scales[task] = Scale(min(pooled), max(pooled))
    return scales


def _read_baselines(file: Path, tasks: list[str]) -> dict[str, Scale]:
    """Returns these tasks' scales from the user's CSV file. Raises InputError if it is wrong or lacks one."""
    scales = {}
    for line_number, row in _read_rows(file):
        try:
            scale = Scale(float(row["low"]), float(row["high"]))
        except (TypeError, ValueError):
            scale = Scale(math.nan, math.nan)
        place = f"{file}, line {line_number}"
        if not 0 < scale.high - scale.low < math.inf:
            raise InputError(f"{place}: low and high should be numbers, and high the greater.")
        if row["task"] in scales:
            raise InputError(f"{place}: {row['task']} is listed twice.")
        scales[row["task"] or ""] = scale
    for task in tasks:
        if task not in scales:
            raise InputError(f"{file}: has no line for the task {task}.{suggestion(task, scales)}")
    return {task: scales[task] for task in tasks}


def _read_rows(file: Path) -> list[tuple[int, dict[str, str]]]:
    """Returns each row of the baselines, after the number of its line."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.DictReader(stream, skipinitialspace=True)
            if not set(_BASELINE_COLUMNS) <= set(reader.fieldnames or ()):
                raise InputError(f"{file}: should begin with the line {','.join(_BASELINE_COLUMNS)}.")
            return [(reader.line_num, row) for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"{file}: cannot be read: {getattr(error, 'strerror', error)}.") from None
