"""Estimates that reweight a log's steps by the logger's probabilities, for any resampling of its episodes."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from hvd_rl.ope.logged_steps import LoggedSteps

_RESAMPLES = 1000
_MAX_GROUPS = 2000  # more episodes than this are drawn in random groups
_MAX_LOG_WEIGHT = 250.0


class Weighted(NamedTuple):
    """Each array has the estimate from the whole log, followed by those from its bootstrap samples."""

    estimates: dict[str, np.ndarray]
    logged: np.ndarray
    effective_sample_size: float  # in episodes
    largest_weight: float
    mean_weight: float  # 1, but for chance, if the logger tried whatever the policy does


def running_sums(steps: LoggedSteps, values: np.ndarray) -> np.ndarray:
    """Within each episode, up to and including the step."""
    totals = np.cumsum(values)
    return totals - (totals - values)[steps.firsts][steps.episode]


def importance_weights(steps: LoggedSteps, chances: np.ndarray) -> np.ndarray:
    """By how much likelier the policy is than the logger to take an episode's actions, up to each step."""
    assert steps.propensity is not None
    logs = running_sums(steps, np.log(np.where(chances > 0, chances, 1) / steps.propensity))
    return np.exp(logs.clip(max=_MAX_LOG_WEIGHT)) * (running_sums(steps, chances == 0) == 0)


def reweighted(
    steps: LoggedSteps,
    chances: np.ndarray,
    action_values: np.ndarray,
    state_values: np.ndarray,
    logged_returns: np.ndarray,
    generator: np.random.Generator,
) -> Weighted:
    """Per-decision importance sampling (Precup et al., 2000) and weighted doubly robust (Thomas and Brunskill, 2016).

    `chances` are the policy's, of the logged actions. Its `state_values` complete an episode that was cut.
    """
    weights, episodes = importance_weights(steps, chances), len(steps.firsts)
    groups = generator.permutation(episodes) % _MAX_GROUPS
    count, longest = min(episodes, _MAX_GROUPS), int(steps.lengths.max())
    draws = np.vstack([np.ones(count), generator.multinomial(count, np.full(count, 1 / count), _RESAMPLES)])
    sizes = draws @ np.bincount(groups)

    def mean(of_episodes: np.ndarray) -> np.ndarray:
        return draws @ np.bincount(groups, of_episodes) / sizes

    def by_age(values: np.ndarray) -> np.ndarray:
        """[samples, ages]: the weighted sums."""
        places = groups[steps.episode], steps.age
        return draws @ sparse.csr_array((weights * values, places), shape=(count, longest))

    last = np.roll(steps.age, -1) == 0
    # An episode that is over keeps its last weight.
    totals = by_age(np.ones(len(weights))) + np.pad(np.cumsum(by_age(last), axis=1)[:, :-1], [(0, 0), (1, 0)])
    discounts = steps.gamma ** np.arange(longest)

    def normalised(values: np.ndarray) -> np.ndarray:
        return by_age(values) / np.where(totals > 0, totals, 1) @ discounts

    later = steps.gamma * ~steps.terminal * state_values[steps.state + 1]
    completed, final = steps.reward + last * later, weights[steps.lasts]
    estimates = {
        "importance_sampling": by_age(completed) @ discounts / sizes,
        "self_normalized": normalised(completed),
        "doubly_robust": mean(state_values[steps.state[steps.firsts]])
        + normalised(steps.reward + later - action_values),
    }
    effective = float(final.sum() ** 2 / np.square(final).sum()) if np.square(final).any() else 0.0
    return Weighted(estimates, mean(logged_returns), effective, float(weights.max()), float(final.mean()))
