"""What a task's figures show, as numbers: learning curves over seeds, and where the time went."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from hvd_rl.errors import InputError, suggestion
from hvd_rl.experiments.report.estimates import t_margin
from hvd_rl.experiments.report.grouping import Task, Variant

METRICS = {
    "train/return": "training return, exploring",
    "eval/return": "evaluation return",
    "validation/action_agreement": "agreement with held-out actions",
    "train/loss": "loss",
}
_USUAL = ("*loss", "*/info/*")
# Acting is not among them: it overlaps these, and holds the learner up only while that is waiting.
PHASES = ("learning", "allreduce", "sampling", "waiting", "evaluating", "checkpointing", "other")
_MAX_POINTS = 300

Line = tuple[np.ndarray, np.ndarray]


class Curves(NamedTuple):
    averaged: list[Line]  # the finished runs or, while there is none, all
    others: list[Line]
    mean: Line  # only where every averaged run has data
    margin: np.ndarray | None


def shown_metrics(task: Task) -> list[str]:
    """Those that make a curve. The loss stands in where there is no training return."""
    logged = [name for name in METRICS if any(len(run.curve("seconds", name)[0]) > 1 for run in task.runs)]
    return [name for name in logged if name != "train/loss" or "train/return" not in logged]


def further_metrics(task: Task, patterns: Sequence[str]) -> list[str]:
    """The losses, the env's own metrics and those that are asked for, beyond `shown_metrics`."""
    names = _logged([task]) - set(shown_metrics(task))
    return sorted(name for name in names if any(_matches(name, pattern) for pattern in (*_USUAL, *patterns)))


def require_logged(tasks: Sequence[Task], patterns: Sequence[str]) -> None:
    names = sorted(_logged(tasks))
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise InputError(
                f"--metric: no run has logged {pattern}.{suggestion(pattern, names)} They have: {', '.join(names)}."
            )


def _logged(tasks: Sequence[Task]) -> set[str]:
    return {name for task in tasks for run in task.runs for name in run.columns if "/" in name}


def _matches(name: str, pattern: str) -> bool:
    """`kl` stands for `train/kl` too."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")


def curves_of(variant: Variant, x: str, y: str) -> Curves | None:
    lines = [(run.curve(x, y), run.status == "finished") for run in variant.runs if len(run.curve(x, y)[0])]
    if not lines:
        return None
    any_finished = any(finished for _, finished in lines)
    averaged = [line for line, finished in lines if finished == any_finished]
    others = [line for line, finished in lines if finished != any_finished]
    start, end = max(xs[0] for xs, _ in averaged), min(xs[-1] for xs, _ in averaged)
    points = np.unique(np.concatenate([xs for xs, _ in averaged]))
    points = _thinned(points[(start <= points) & (points <= end)])
    values = np.array([np.interp(points, *line) for line in averaged])
    return Curves(
        [(_thinned(xs), _thinned(ys)) for xs, ys in averaged],
        [(_thinned(xs), _thinned(ys)) for xs, ys in others],
        (points, values.mean(axis=0)),
        t_margin(values) if len(averaged) > 1 else None,
    )


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), _MAX_POINTS)).round().astype(int)]


def phase_seconds(variant: Variant) -> dict[str, float]:
    """Means over the runs that have logged any, as far as they have logged it."""
    spent = []
    for run in variant.runs:
        if run.spent["total"] > 0:
            own = {phase: run.spent.get(phase, 0.0) for phase in PHASES}
            own["learning"] = max(0.0, own["learning"] - own["allreduce"])
            spent.append(own | {"other": max(0.0, run.spent["total"] - sum(own.values()))})
    return {phase: float(np.mean([own[phase] for own in spent])) for phase in PHASES} if spent else {}
