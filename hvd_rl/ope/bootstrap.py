"""Fitted Q evaluation on bootstrap samples of a log's episodes, and 95% intervals from such samples."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import special

from hvd_rl.ope.fitted_q import MIN_LOG_DEVIATION, Fit, FittedQ
from hvd_rl.ope.logged_steps import LoggedSteps

BEHAVIOUR_COLUMN = -1

# A Discrete action is untried where the behaviour policy gives it less than this share of a uniform probability.
_UNTRIED_PROBABILITY = 0.02
# A Box's action is untried where it lies more than this many deviations from the behaviour policy's mean.
_UNTRIED_DEVIATIONS = 3.0
# A fit's weight in the values of an episode that it learned from. It is not 0, as a few are in every sample.
_IN_SAMPLE_WEIGHT = 1e-6
_MAX_THREADS = 8

_shared_fitted_q = functools.cache(FittedQ)  # so that a process compiles it once


class Interval(NamedTuple):
    centre: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if all of it lies above 0, -1 if all of it lies below, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    def contradicts(self, other: "Interval") -> bool:
        return self.high < other.low or self.low > other.high or self.sign * other.sign < 0


def fitted_interval(values: np.ndarray, allowance: float = 0) -> Interval:
    """Returns an interval from a few bootstrap fits, widened by an `allowance` for errors that they all share.

    Each side has its own spread, because values compound and so are skewed.
    """
    centre = float(np.median(values))
    fits_per_side = len(values) / 2

    def margin(distances: np.ndarray) -> float:
        spread = np.sqrt(np.square(distances.clip(0)).sum() / (fits_per_side - 0.5))
        return float(np.hypot(special.stdtrit(fits_per_side, 0.975) * spread, allowance))

    return Interval(centre, centre - margin(centre - values), centre + margin(values - centre))


def percentile_interval(values: np.ndarray) -> Interval:
    """Returns an interval from the whole log's estimate, followed by those of many bootstrap samples."""
    low, high = np.quantile(values[1:], [0.025, 0.975]).tolist()
    return Interval(float(values[0]), low, high)


class BootstrapFits(NamedTuple):
    """What the fits found together. Each policy has a column, and the behaviour policy has the last.

    The values in an episode are the mean of the fits that left it out.
    """

    returns: np.ndarray  # [fits, columns]: the mean value of the sample's start states
    state_values: np.ndarray  # [states, columns]
    action_values: np.ndarray  # [steps, columns]
    untried_shares: np.ndarray  # [policies]: how often they take an action that the log has not tried there


def bootstrap_fits(
    steps: LoggedSteps,
    policies: np.ndarray,
    fits: int,
    updates: int,
    threads: int = 1,
    show_progress: Callable[[float], None] = lambda share_done: None,
) -> BootstrapFits:
    """Evaluates `policies` [states, policies, width] on `fits` samples. `threads` does not change the result."""
    state_count, policy_count, width = policies.shape
    episode_of_state = np.repeat(np.arange(steps.episode_count), steps.lengths + 1)
    returns = []
    total_weights = np.zeros((steps.episode_count, 1))
    state_values = np.zeros((state_count, policy_count + 1))
    action_values = np.zeros((len(steps.state), policy_count + 1))
    behaviour = np.zeros((state_count, width if steps.discrete else 2 * width), np.float32)
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS))
    try:
        for episode_counts, fit in _fit_samples(pool, steps, policies, fits, updates):
            returns.append(np.average(fit.state_values[steps.start_states], axis=0, weights=episode_counts))
            weights = np.where(episode_counts > 0, _IN_SAMPLE_WEIGHT, 1)[:, None]
            total_weights += weights
            state_values += weights[episode_of_state] * fit.state_values
            action_values += weights[steps.episode] * fit.action_values
            behaviour += fit.behaviour / fits
            show_progress(len(returns) / fits)
    finally:
        pool.shutdown(cancel_futures=True)
    return BootstrapFits(
        returns=np.array(returns),
        state_values=state_values / total_weights[episode_of_state],
        action_values=action_values / total_weights[steps.episode],
        untried_shares=_untried_shares(behaviour[steps.state], policies[steps.state], steps.discrete),
    )


def _fit_samples(
    pool: ThreadPoolExecutor, steps: LoggedSteps, policies: np.ndarray, fits: int, updates: int
) -> Iterator[tuple[np.ndarray, Fit]]:
    """Yields each sample's episode counts and its fit, in the order of their seeds."""
    fitted_q = _shared_fitted_q(steps.discrete)

    def fit_sample(seed: int) -> tuple[np.ndarray, Fit]:
        generator = np.random.default_rng(seed)
        episode_counts = steps.resample(generator)
        return episode_counts, fitted_q.fit(steps, policies, episode_counts, updates, generator)

    yield pool.submit(fit_sample, 0).result()  # alone, so that only one thread compiles
    yield from pool.map(fit_sample, range(1, fits))


def _untried_shares(behaviour: np.ndarray, policies: np.ndarray, discrete: bool) -> np.ndarray:
    """Returns the share of each policy's actions that the fitted behaviour policy all but never takes."""
    if discrete:
        untried = special.softmax(behaviour, axis=1) < _UNTRIED_PROBABILITY / behaviour.shape[1]
        return np.einsum("spa,sa->p", policies, untried, dtype=float) / len(untried)
    mean, log_deviation = np.split(behaviour[:, None], 2, axis=-1)
    z_scores = (policies - mean) / np.exp(log_deviation.clip(MIN_LOG_DEVIATION))
    distance = np.sqrt(np.mean(np.square(z_scores), axis=-1))
    return np.mean(distance > _UNTRIED_DEVIATIONS, axis=0)
