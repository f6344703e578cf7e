"""Estimates that reweight a log's steps by the behaviour policy's propensities, with their bootstrap samples."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from hvd_rl.ope.logged_steps import LoggedSteps

_RESAMPLES = 1000
_MAX_GROUPS = 2000  # more episodes than this are resampled in random groups
_MAX_LOG_WEIGHT = 250.0
# Weights are reliable from this effective sample size, and with a mean between these two.
_MIN_EFFECTIVE_EPISODES = 100
_MIN_MEAN_WEIGHT = 0.7
_MAX_MEAN_WEIGHT = 1.4


class WeightedEstimates(NamedTuple):
    """Each array has the estimate from the whole log, followed by those from its bootstrap samples."""

    returns: dict[str, np.ndarray]  # the policy's, by estimator
    logged_return: np.ndarray
    effective_sample_size: float  # in episodes
    largest_weight: float
    mean_weight: float  # 1, but for chance, if the behaviour policy tried whatever the policy does

    @property
    def reliable(self) -> bool:
        """Whether the weights rest on enough episodes, and the log seems to cover the policy."""
        return (
            self.effective_sample_size >= _MIN_EFFECTIVE_EPISODES
            and _MIN_MEAN_WEIGHT < self.mean_weight < _MAX_MEAN_WEIGHT
        )


def importance_weights(steps: LoggedSteps, probabilities: np.ndarray) -> np.ndarray:
    """Returns how much likelier the policy is than the behaviour policy to take an episode's actions up to each step.

    `probabilities` are the policy's, of the logged actions.
    """
    assert steps.propensity is not None
    log_ratios = np.log(np.where(probabilities > 0, probabilities, 1) / steps.propensity)
    weights = np.exp(_running_sums(steps, log_ratios).clip(max=_MAX_LOG_WEIGHT))
    still_possible = _running_sums(steps, probabilities == 0) == 0
    return np.where(still_possible, weights, 0)


def _running_sums(steps: LoggedSteps, values: np.ndarray) -> np.ndarray:
    """Returns the sums within each episode, up to and including each step."""
    totals = np.cumsum(values)
    before_episode = (totals - values)[steps.first_steps]
    return totals - before_episode[steps.episode]


class _Samples:
    """The whole log and its bootstrap samples, over all of which a sum is one matrix product."""

    def __init__(self, steps: LoggedSteps, generator: np.random.Generator) -> None:
        groups = min(steps.episode_count, _MAX_GROUPS)
        self._steps = steps
        self._group_of_episode = generator.permutation(steps.episode_count) % _MAX_GROUPS
        resampled = generator.multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES)
        self._group_counts = np.vstack([np.ones(groups), resampled])  # [samples, groups]
        self.sizes = self._group_counts @ np.bincount(self._group_of_episode)  # in episodes

    def mean(self, episode_values: np.ndarray) -> np.ndarray:
        """Returns [samples]: the mean over each sample's episodes."""
        return self._group_counts @ np.bincount(self._group_of_episode, episode_values) / self.sizes

    def sums_by_time(self, step_values: np.ndarray) -> np.ndarray:
        """Returns [samples, time]: the sum over each sample's first steps, over its second steps, and so on."""
        steps = self._steps
        cells = (self._group_of_episode[steps.episode], steps.time)
        shape = (self._group_counts.shape[1], int(steps.lengths.max()))
        return self._group_counts @ sparse.csr_array((step_values, cells), shape=shape)


def weighted_estimates(
    steps: LoggedSteps,
    probabilities: np.ndarray,
    action_values: np.ndarray,
    state_values: np.ndarray,
    logged_returns: np.ndarray,
    generator: np.random.Generator,
) -> WeightedEstimates:
    """Returns a policy's return by per-decision importance sampling, plain and self-normalised, and doubly robust.

    The former is from Precup et al. (2000), and weighted doubly robust from Thomas and Brunskill (2016).
    `probabilities` and `action_values` are the policy's, of the logged actions. Its `state_values` also complete
    an episode that was cut.
    """
    weights = importance_weights(steps, probabilities)
    samples = _Samples(steps, generator)
    discounts = steps.gamma ** np.arange(steps.lengths.max())

    # An episode that is over keeps its last weight.
    ended_weights = np.cumsum(samples.sums_by_time(weights * steps.is_last), axis=1)
    total_weights = samples.sums_by_time(weights) + np.pad(ended_weights[:, :-1], [(0, 0), (1, 0)])
    total_weights = np.where(total_weights > 0, total_weights, 1)

    def self_normalized(step_values: np.ndarray) -> np.ndarray:
        return samples.sums_by_time(weights * step_values) / total_weights @ discounts

    next_values = steps.gamma * ~steps.terminal * state_values[steps.state + 1]
    completed_rewards = steps.reward + steps.is_last * next_values
    td_errors = steps.reward + next_values - action_values
    returns = {
        "importance_sampling": samples.sums_by_time(weights * completed_rewards) @ discounts / samples.sizes,
        "self_normalized": self_normalized(completed_rewards),
        "doubly_robust": samples.mean(state_values[steps.start_states]) + self_normalized(td_errors),
    }
    episode_weights = weights[steps.last_steps]
    return WeightedEstimates(
        returns=returns,
        logged_return=samples.mean(logged_returns),
        effective_sample_size=_effective_sample_size(episode_weights),
        largest_weight=float(weights.max()),
        mean_weight=float(episode_weights.mean()),
    )


def _effective_sample_size(weights: np.ndarray) -> float:
    squares = np.square(weights)
    return float(weights.sum() ** 2 / squares.sum()) if squares.any() else 0.0
