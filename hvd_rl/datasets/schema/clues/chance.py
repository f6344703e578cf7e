"""How much evidence it takes to rule out a coincidence."""

import math

import numpy as np

FEWEST_ROWS = 20  # The values of a shorter log show nothing.
_LOG_CHANCE = math.log(1e-3)


def is_no_coincidence(share: float, count: int) -> bool:
    """Returns whether `count` rows would hardly all have by chance what this share of rows has."""
    return count * math.log(max(share, 1e-12)) < _LOG_CHANCE


def standardized(matrix: np.ndarray) -> np.ndarray:
    """Returns the columns that vary, with mean 0 and variance 1. A value that is not finite becomes the mean."""
    finite = np.isfinite(matrix)
    values = np.where(finite, matrix, 0).astype(float).clip(-1e100, 1e100)
    mean = values.sum(axis=0) / np.maximum(finite.sum(axis=0), 1)
    centred = np.where(finite, values - mean, 0)
    spread = centred.std(axis=0)
    varies = spread > 1e-12 * np.abs(mean)
    return centred[:, varies] / spread[varies]


def lagged_correlation(columns: np.ndarray, lag: int = 1) -> np.ndarray:
    """Returns each standardized column's correlation with its own value `lag` rows later."""
    return np.einsum("ij,ij->j", columns[:-lag], columns[lag:]) / (len(columns) - lag)
