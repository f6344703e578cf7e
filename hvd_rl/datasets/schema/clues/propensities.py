"""Tests whether some probabilities are those with which the behaviour policy took its actions."""

import numpy as np

from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS

_LEAST_PROBABILITY = 0.05  # Weights are capped, so that their standard error means something.


def are_propensities(values: np.ndarray, actions: np.ndarray) -> bool | None:
    """Returns whether the values are the propensities of these discrete actions, or None if that stays open.

    Weighted by 1 / propensity, the rows of each action add up to all rows in which it could be taken.
    """
    known = ~np.isnan(values)
    values = values[known]
    if not len(values) or (values <= 0).any() or (values > 1.01).any():
        return False
    if len(values) < FEWEST_ROWS:
        return None
    _, action = np.unique(actions[known], return_inverse=True)
    capped = 1 / np.maximum(values, _LEAST_PROBABILITY)
    error = np.sqrt(np.bincount(action, capped**2)) / len(values)
    if (np.bincount(action, capped) / len(values) > 1.05 + 4 * error).any():
        return False
    total = np.mean(1 / values) / (action.max() + 1)
    return True if abs(total - 1) < 0.15 else None
