"""Mixes random actions into a policy's decisions, and gives the propensities that the next log needs."""

import numpy as np
from scipy import stats

from hvd_rl.specs.spaces import ActionSpec


def explored(
    actions: np.ndarray,
    mask: np.ndarray | None,
    spec: ActionSpec,
    share: float,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the actions to take and their probabilities, given the best ones as the log names them.

    With the probability `share`, a Discrete action is drawn evenly from the legal ones. A quantity that is mostly
    exact has no density, so each gets Gaussian noise instead, of that share of its range and within its bounds.
    """
    if spec.continuous:
        low, high = spec.finite_bounds
        best = actions.reshape(len(actions), -1).astype(float)
        varies = high > low
        deviation = share * (high - low)[varies]
        ends = [(bound[varies] - best[:, varies]) / deviation for bound in np.array([spec.low, spec.high])]
        noisy = stats.truncnorm(*ends, best[:, varies], deviation)
        best[:, varies] = noisy.ppf(generator.random((len(best), varies.sum())))
        return spec.env_values(best), noisy.pdf(best[:, varies]).prod(axis=1)
    choices = spec.env_values(np.arange(spec.count))
    is_best = actions[:, None] == choices
    legal = np.ones_like(is_best) if mask is None else mask
    probabilities = (1 - share) * is_best + share * legal / legal.sum(axis=1, keepdims=True)
    totals = probabilities.cumsum(axis=1)
    drawn = np.sum(totals <= totals[:, -1:] * generator.random((len(actions), 1)), axis=1)
    return choices[drawn], probabilities[np.arange(len(actions)), drawn].round(12)
