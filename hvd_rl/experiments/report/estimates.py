"""Summaries of scores over seeds, each with a 95% confidence interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # one seed has none


def t_margin(samples: np.ndarray) -> np.ndarray:
    """Half the width of Student's interval for the mean over the first axis."""
    count = len(samples)
    return stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * samples.std(axis=0, ddof=1) / np.sqrt(count)


def mean_score(scores: Sequence[float], seen: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """Student's interval knows of no cap on a task's returns, so it is cut at the range that was `seen`."""
    mean = float(np.mean(scores))
    if len(scores) < 2:
        return Estimate(mean, None)
    margin = float(t_margin(np.array(scores, float)))
    return Estimate(mean, (max(mean - margin, seen[0]), min(mean + margin, seen[1])))


def interquartile_mean(scores_by_task: Sequence[Sequence[float]]) -> Estimate:
    """The mean of the middle half of all runs. Its bootstrap redraws seeds within each task, never across."""

    def middle(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)

    tasks = [np.array(scores, float) for scores in scores_by_task]
    value = float(middle(*tasks))
    if min(map(len, tasks)) < 2:
        return Estimate(value, None)
    low, high = stats.bootstrap(
        tasks,
        middle,
        n_resamples=RESAMPLES,
        batch=1000,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, (float(low), float(high)))
