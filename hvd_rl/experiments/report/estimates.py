"""Summaries of scores over seeds, each with a 95% confidence interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 10_000


class Estimate(NamedTuple):
    """A summary of scores, with its confidence interval."""

    value: float
    interval: tuple[float, float] | None  # one seed has none


def t_margin(samples: np.ndarray) -> np.ndarray:
    """Returns half the width of Student's interval for the mean over the first axis."""
    count = len(samples)
    return stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * samples.std(axis=0, ddof=1) / np.sqrt(count)


def mean_score(scores: Sequence[float], limits: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """Returns the mean with Student's interval, cut at `limits` because it knows of no cap on a task's returns."""
    mean = float(np.mean(scores))
    if len(scores) < 2:
        return Estimate(mean, None)
    margin = float(t_margin(np.array(scores, float)))
    lowest, highest = limits
    return Estimate(mean, (max(mean - margin, lowest), min(mean + margin, highest)))


def interquartile_mean(scores_by_task: Sequence[Sequence[float]]) -> Estimate:
    """Returns the mean of the middle half of all runs, with a stratified bootstrap interval.

    Every task weighs the same, however many seeds it has. The bootstrap redraws seeds within each task, and
    never across tasks.
    """
    tasks = [np.array(scores, float) for scores in scores_by_task]
    value = float(_mean_of_middle_half(*tasks))
    if min(map(len, tasks)) < 2:
        return Estimate(value, None)
    low, high = stats.bootstrap(
        tasks,
        _mean_of_middle_half,
        n_resamples=RESAMPLES,
        batch=1000,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(value, (float(low), float(high)))


def _mean_of_middle_half(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """Takes the seeds on the last axis. With as many for each task, this is `scipy.stats.trim_mean` at a quarter."""
    scores = np.concatenate(tasks, axis=axis)
    seed_counts = np.array([task.shape[axis] for task in tasks])
    weights = np.repeat(seed_counts.max() / seed_counts, seed_counts)
    order = scores.argsort(axis=axis)
    cut = weights.mean() * (len(weights) // 4)
    middle = (cut, weights.sum() - cut)
    upper_edges = weights[order].cumsum(axis=axis)
    kept = np.clip(upper_edges, *middle) - np.clip(upper_edges - weights[order], *middle)
    return np.average(np.take_along_axis(scores, order, axis), axis=axis, weights=kept)
