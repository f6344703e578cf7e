"""Fitted Q evaluation on bootstrap samples of a log's episodes. Each sample is fitted from scratch."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import special

from hvd_rl.ope.fitted_q import Fit, FittedQ
from hvd_rl.ope.logged_steps import LoggedSteps

# The log has not tried an action below this share of a uniform policy's chance, or this many deviations away.
_LEAST_SHARE, _MOST_DEVIATIONS = 0.02, 3.0
_MAX_THREADS = 8
_fitted_q = functools.cache(FittedQ)


class Refits(NamedTuple):
    """The last axis has the policies, and then the logger. An episode's values come from fits that left it out."""

    returns: np.ndarray  # [fits, policies + 1]
    state_values: np.ndarray
    action_values: np.ndarray
    untried: np.ndarray  # [policies]: the share of their actions, at the logged states


def refit(
    steps: LoggedSteps,
    policies: np.ndarray,
    fits: int,
    updates: int,
    threads: int = 1,
    show: Callable[[float], None] = lambda done: None,
) -> Refits:
    def one(number: int) -> tuple[np.ndarray, Fit]:
        generator = np.random.default_rng(number)
        counts = steps.resample(generator)
        return counts, _fitted_q(steps.discrete)(steps, policies, counts, updates, generator)

    returns, total, sums = [], np.zeros((len(steps.firsts), 1)), [0.0, 0.0, 0.0]
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS))
    try:
        for number in range(fits):
            if number < 2:  # the first alone, so that only one thread compiles
                results = pool.map(one, range(1, fits) if number else [0])
            counts, fit = next(results)
            returns.append(np.average(fit.state_values[steps.state[steps.firsts]], 0, counts))
            share = np.where(counts, 1e-6, 1)[:, None]  # a few episodes are in every sample
            sums[0] += np.repeat(share, steps.lengths + 1, axis=0) * fit.state_values
            sums[1] += share[steps.episode] * fit.action_values
            sums[2] += fit.behaviour / fits
            total += share
            show((number + 1) / fits)
    finally:
        pool.shutdown(cancel_futures=True)
    states, actions, behaviour = map(np.asarray, sums)
    states, actions = states / np.repeat(total, steps.lengths + 1, axis=0), actions / total[steps.episode]
    untried = _untried(behaviour[steps.state], policies[steps.state], steps.discrete)
    return Refits(np.array(returns), states, actions, untried)


def _untried(behaviour: np.ndarray, policies: np.ndarray, discrete: bool) -> np.ndarray:
    if discrete:
        rare = special.softmax(behaviour, axis=1) < _LEAST_SHARE / behaviour.shape[1]
        return np.einsum("spa,sa->p", policies, rare, dtype=float) / len(rare)
    centre, spread = np.split(behaviour[:, None], 2, axis=-1)
    distance = np.sqrt(np.mean(np.square((policies - centre) / np.exp(spread.clip(-4))), axis=-1))
    return np.mean(distance > _MOST_DEVIATIONS, axis=0)
