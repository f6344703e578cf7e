"""Estimates that reweight a log's steps by the behaviour policy's propensities."""

from typing import NamedTuple

import numpy as np

from hvd_rl.ope.behaviour_model import Behaviour
from hvd_rl.ope.estimate import Estimate
from hvd_rl.ope.logged_steps import LoggedSteps

_MAX_LOG_WEIGHT = 250.0
# Weights are reliable from this effective sample size, and with a mean between these two.
_MIN_EFFECTIVE_EPISODES = 100
_MIN_MEAN_WEIGHT = 0.7
_MAX_MEAN_WEIGHT = 1.4
_BANDWIDTH = 0.3  # in the behaviour policy's deviations


class WeightedEstimates(NamedTuple):
    returns: dict[str, Estimate]  # the policy's, by estimator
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


def probabilities_of_logged(steps: LoggedSteps, policy: np.ndarray, behaviour: Behaviour) -> np.ndarray:
    """Returns the policy's probability of each logged action.

    No logged quantity is exactly the policy's, so for a Box this is the density of a narrow Gaussian about the
    policy's action (Kallus and Zhou, 2018).
    """
    if behaviour.deviation is None:
        return np.sum(policy * steps.action, axis=1, dtype=float)
    width = _BANDWIDTH * behaviour.deviation.astype(float)
    return np.prod(
        np.exp(-0.5 * np.square((steps.action - policy) / width)) / (width * np.sqrt(2 * np.pi)), axis=1
    )


def importance_weights(steps: LoggedSteps, probabilities: np.ndarray) -> np.ndarray:
    """Returns how much likelier the policy is than the behaviour policy to take an episode's actions up to each step.

    `probabilities` are the policy's, of the logged actions.
    """
    assert steps.propensity is not None
    log_ratios = np.log(np.where(probabilities > 0, probabilities, 1)) - np.log(steps.propensity)
    weights = np.exp(_running_sums(steps, log_ratios).clip(max=_MAX_LOG_WEIGHT))
    still_possible = _running_sums(steps, probabilities == 0) == 0
    return np.where(still_possible, weights, 0)


def _running_sums(steps: LoggedSteps, values: np.ndarray) -> np.ndarray:
    """Returns the sums within each episode, up to and including each step."""
    totals = np.cumsum(values)
    before_episode = (totals - values)[steps.first_steps]
    return totals - before_episode[steps.episode]


def weighted_estimates(
    steps: LoggedSteps, probabilities: np.ndarray, td_errors: np.ndarray, state_values: np.ndarray
) -> WeightedEstimates:
    """Returns a policy's return by per-decision importance sampling, plain and self-normalised, and doubly robust.

    The former is from Precup et al. (2000), and weighted doubly robust from Thomas and Brunskill (2016).
    `td_errors` are those of the policy's Q-values. Its `state_values` also complete an episode that was cut.
    """
    count = steps.episode_count
    start_weights = steps.start_weights
    own_weights = importance_weights(steps, probabilities)
    weights = own_weights * start_weights[steps.episode]
    discounts = steps.gamma ** np.arange(steps.lengths.max())
    # An episode that is over keeps its last weight.
    last_weights = weights[steps.last_steps]
    ended_weights = np.bincount(steps.lengths, last_weights).cumsum()[:-1]
    totals = np.bincount(steps.time, weights) + ended_weights
    totals = np.where(totals > 0, totals, 1)

    def mean(episode_values: np.ndarray) -> Estimate:
        centre = start_weights @ episode_values
        return Estimate(centre + count * start_weights * (episode_values - centre))

    def self_normalized(step_values: np.ndarray) -> Estimate:
        """The scores are from the delta method, for a ratio at each time."""
        means = np.bincount(steps.time, weights * step_values) / totals
        shares = discounts / totals
        influences = steps.episode_sums(weights * shares[steps.time] * (step_values - means[steps.time]))
        from_each_time_on = np.append((shares * means)[::-1].cumsum()[::-1], 0)
        influences -= last_weights * from_each_time_on[steps.lengths]
        return Estimate(discounts @ means + count * influences)

    completed_rewards = (
        steps.reward + steps.is_last * steps.gamma * ~steps.terminal * state_values[steps.state + 1]
    )
    returns = {"doubly_robust": mean(state_values[steps.start_states]) + self_normalized(td_errors)}
    if steps.discrete:  # For a Box, these two would be of a policy with the kernel's noise.
        plain = mean(steps.episode_sums(own_weights * discounts[steps.time] * completed_rewards))
        returns = {
            "importance_sampling": plain,
            "self_normalized": self_normalized(completed_rewards),
        } | returns
    return WeightedEstimates(
        returns=returns,
        effective_sample_size=_effective_sample_size(last_weights),
        largest_weight=float(own_weights.max()),
        mean_weight=float(last_weights.sum()),
    )


def _effective_sample_size(weights: np.ndarray) -> float:
    squares = np.square(weights)
    return float(weights.sum() ** 2 / squares.sum()) if squares.any() else 0.0
