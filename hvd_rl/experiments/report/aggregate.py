"""Compares variants across tasks, on scores that are brought to one scale."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

from hvd_rl.errors import InputError, suggestion
from hvd_rl.experiments.report.estimates import Estimate, interquartile_mean
from hvd_rl.experiments.report.grouping import Task

_COLUMNS = ("task", "low", "high")


class Aggregate(NamedTuple):
    scales: dict[str, tuple[float, float]]  # by task: the scores that count as 0 and as 1
    estimates: dict[str, Estimate]  # by variant
    notes: list[str]


def aggregate(tasks: list[Task], baselines: Path | None) -> Aggregate:
    scores = {task.name: {v.label: v.scores for v in task.variants if v.scores} for task in tasks}
    scores = {name: variants for name, variants in scores.items() if variants}
    notes: list[str] = []
    if baselines:
        scales = _read_baselines(baselines, list(scores))
    else:
        pooled = {name: [s for own in variants.values() for s in own] for name, variants in scores.items()}
        scales = {name: (min(own), max(own)) for name, own in pooled.items() if min(own) < max(own)}
        notes += [f"{name} is left out: all its scores are equal." for name in scores if name not in scales]
    if len(scores) < 2:
        return Aggregate({}, {}, [])
    estimates = {}
    for label in dict.fromkeys(label for name in scales for label in scores[name]) if len(scales) > 1 else ():
        if lacking := [name for name in scales if label not in scores[name]]:
            notes.append(f"{label} is left out: it has no final score on {'; '.join(lacking)}.")
            continue
        scaled = [
            [(s - low) / (high - low) for s in scores[name][label]] for name, (low, high) in scales.items()
        ]
        estimates[label] = interquartile_mean(scaled)
        if len(set(map(len, scaled))) > 1:
            notes.append(f"{label} has more seeds on some tasks, and those weigh more.")
    return Aggregate(scales, estimates, notes)


def _read_baselines(file: Path, tasks: list[str]) -> dict[str, tuple[float, float]]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.DictReader(stream, skipinitialspace=True)
            if not set(_COLUMNS) <= set(reader.fieldnames or ()):
                raise InputError(f"{file}: should begin with the line {','.join(_COLUMNS)}.")
            rows = [(reader.line_num, row) for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"{file}: cannot be read: {getattr(error, 'strerror', error)}.") from None
    scales = {}
    for line, row in rows:
        try:
            low, high = float(row["low"]), float(row["high"])
        except (TypeError, ValueError):
            low = high = math.nan
        if not 0 < high - low < math.inf:
            raise InputError(f"{file}, line {line}: low and high should be numbers, and high the greater.")
        if row["task"] in scales:
            raise InputError(f"{file}, line {line}: {row['task']} is listed twice.")
        scales[row["task"] or ""] = low, high
    for task in tasks:
        if task not in scales:
            raise InputError(f"{file}: has no line for the task {task}.{suggestion(task, scales)}")
    return {task: scales[task] for task in tasks}
