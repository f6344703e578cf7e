"""The numbers behind a task's figures: learning curves over seeds, and where the time went."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from hvd_rl.errors import InputError, suggestion
from hvd_rl.experiments.report.estimates import t_margin
from hvd_rl.experiments.report.grouping import Task, Variant
from hvd_rl.experiments.report.runs import Line

# The metrics of the learning curves, with the labels of their axes.
MAIN_METRICS = {
    "train/return": "training return, exploring",
    "eval/return": "evaluation return",
    "validation/action_agreement": "agreement with held-out actions",
    "train/loss": "loss",
}
_ALWAYS_PLOTTED = ("*loss", "*/info/*")
# Acting is no phase: it overlaps these, and holds the learner up only while that is waiting.
PHASES = (
    "learning",
    "allreduce",
    "sampling",
    "waiting",
    "exchanging",
    "evaluating",
    "checkpointing",
    "other",
)
_MAX_POINTS = 300


class Curves(NamedTuple):
    """One metric of a variant's runs."""

    averaged: list[Line]  # the finished runs or, while there is none, all
    others: list[Line]
    mean: Line  # only where every averaged run has data
    margin: np.ndarray | None  # half the width of the mean's 95% interval; one run has none


def main_metrics(task: Task) -> list[str]:
    """Returns the main metrics that make a curve. The loss stands in where there is no training return."""
    metrics = [
        metric for metric in MAIN_METRICS if any(len(run.curve("seconds", metric).x) > 1 for run in task.runs)
    ]
    if "train/return" in metrics and "train/loss" in metrics:
        metrics.remove("train/loss")
    return metrics


def further_metrics(task: Task, patterns: Sequence[str]) -> list[str]:
    """Returns the losses, the env's own metrics and those that match the user's patterns, if not main metrics."""
    metrics = _logged_metrics([task]) - set(main_metrics(task))
    patterns = [*_ALWAYS_PLOTTED, *patterns]
    return sorted(metric for metric in metrics if any(_matches(metric, pattern) for pattern in patterns))


def require_logged(tasks: Sequence[Task], patterns: Sequence[str]) -> None:
    """Raises InputError if one of the user's patterns matches no metric of any run."""
    metrics = sorted(_logged_metrics(tasks))
    for pattern in patterns:
        if not any(_matches(metric, pattern) for metric in metrics):
            raise InputError(
                f"--metric: no run has logged {pattern}.{suggestion(pattern, metrics)} "
                f"They have: {', '.join(metrics)}."
            )


def _logged_metrics(tasks: Sequence[Task]) -> set[str]:
    """Returns the names that can be plotted. Those without a slash are counters, such as `env_steps`."""
    return {metric for task in tasks for run in task.runs for metric in run.metrics if "/" in metric}


def _matches(metric: str, pattern: str) -> bool:
    """Returns whether a pattern names the metric. It may leave out the prefix: `kl` matches `train/kl`."""
    return metric == pattern or fnmatchcase(metric, pattern) or fnmatchcase(metric, f"*/{pattern}")


def curves_of(variant: Variant, x_metric: str, y_metric: str) -> Curves | None:
    """Returns the curve of each run and their mean, or None if no run has logged the metric."""
    finished: list[Line] = []
    unfinished: list[Line] = []
    for run in variant.runs:
        line = run.curve(x_metric, y_metric)
        if len(line.x) == 0:
            continue
        if run.status == "finished":
            finished.append(line)
        else:
            unfinished.append(line)
    averaged = finished or unfinished
    if not averaged:
        return None
    others = unfinished if finished else []

    start = max(line.x[0] for line in averaged)
    end = min(line.x[-1] for line in averaged)
    points = np.unique(np.concatenate([line.x for line in averaged]))
    points = _thinned(points[(start <= points) & (points <= end)])
    values = np.array([np.interp(points, line.x, line.y) for line in averaged])  # [runs, points]
    return Curves(
        averaged=[Line(_thinned(line.x), _thinned(line.y)) for line in averaged],
        others=[Line(_thinned(line.x), _thinned(line.y)) for line in others],
        mean=Line(points, values.mean(axis=0)),
        margin=t_margin(values) if len(averaged) > 1 else None,
    )


def _thinned(values: np.ndarray) -> np.ndarray:
    """Returns evenly spaced values, few enough to keep the page small. The first and the last are among them."""
    indices = np.linspace(0, len(values) - 1, min(len(values), _MAX_POINTS))
    return values[indices.round().astype(int)]


def phase_seconds(variant: Variant) -> dict[str, float]:
    """Returns the mean seconds of each phase, over the runs that have logged their time. Empty if none has."""
    runs = [
        _without_overlap(run.seconds_by_phase) for run in variant.runs if run.seconds_by_phase["total"] > 0
    ]
    if not runs:
        return {}
    return {phase: float(np.mean([seconds[phase] for seconds in runs])) for phase in PHASES}


def _without_overlap(logged: dict[str, float]) -> dict[str, float]:
    """Returns seconds that add up to the run's total. As it is logged, learning includes the allreduce."""
    seconds = {phase: logged.get(phase, 0.0) for phase in PHASES}
    seconds["learning"] = max(0.0, seconds["learning"] - seconds["allreduce"])
    seconds["other"] = max(0.0, logged["total"] - sum(seconds.values()))
    return seconds
