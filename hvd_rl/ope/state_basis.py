"""Functions of a state's features, of which values and advantages are taken to be linear combinations.

They depend on no reward, so that a regression on them has honest standard errors.
"""

from typing import NamedTuple

import numpy as np

_MAX_BINS = 24
_MAX_BINS_IN_ALL = 192
_RANDOM_UNITS = 384
_SAMPLE_STATES = 10_000  # from which bins and principal components are found
_MIN_VARIANCE_SHARE = 1e-6  # of the first component's. Less is rounding.
_BLOCK_ROWS = 8192


class StateBasis(NamedTuple):
    """Uncorrelated functions of unit variance, the smoothest first, after a column of ones."""

    values: np.ndarray  # [states, functions]
    variances: (
        np.ndarray
    )  # [functions]: a prior for their coefficients, in which the first after the ones has 1


def with_bins(features: np.ndarray) -> np.ndarray:
    """Returns standardised features, followed by a ramp for each bin between their quantiles."""
    sample = _sample(features)
    levels = [np.unique(column) for column in sample.T]
    numeric = [index for index, values in enumerate(levels) if len(values) > 2]
    bins = min(_MAX_BINS, _MAX_BINS_IN_ALL // max(1, len(numeric)))
    columns = [features]
    for index in numeric if bins > 1 else []:
        edges = levels[index]
        if len(edges) > bins + 1:
            edges = np.unique(np.quantile(sample[:, index], np.linspace(0, 1, bins + 1), method="nearest"))
        ramps = ((features[:, [index]] - edges[:-1]) / np.diff(edges)).clip(0, 1)
        columns.append((ramps - 0.5) * (2 / np.sqrt(len(edges))))
    return np.concatenate(columns, axis=1, dtype=np.float32)


def state_basis(features: np.ndarray, acted: np.ndarray, size: int) -> StateBasis:
    """Returns at most `size` principal components of the features, their bins, and random interactions of them.

    `acted` lists the states in which a step was taken, over which the components are uncorrelated.
    """
    generator = np.random.default_rng(0)
    width = features.shape[1]
    # Each unit is the product of two ramps, each along a random mix of about two features.
    mixes = generator.normal(size=(2, width, _RANDOM_UNITS))
    mixes *= generator.random(mixes.shape) < 1 / width
    mixes[[[0], [1]], generator.integers(0, width, (2, _RANDOM_UNITS)), np.arange(_RANDOM_UNITS)] = 1
    mixes = (mixes / np.linalg.norm(mixes, axis=1, keepdims=True)).astype(np.float32)
    mixes *= generator.choice([-1, 1], (2, 1, _RANDOM_UNITS)).astype(np.float32)
    shifts = generator.normal(0.5, 0.7, (2, 1, _RANDOM_UNITS)).astype(np.float32)
    binned = with_bins(features)

    def expanded(states: np.ndarray | slice) -> np.ndarray:
        first, second = np.maximum(features[states] @ mixes + shifts, 0)
        return np.concatenate([binned[states], first * second * (0.5 * width / _RANDOM_UNITS) ** 0.5], axis=1)

    sample = expanded(_sample(acted))
    mean = sample.mean(0)
    sample -= mean
    variances, directions = np.linalg.eigh((sample.T @ sample).astype(np.float64) / len(sample))
    kept = np.flatnonzero(variances > max(_MIN_VARIANCE_SHARE * variances[-1], 1e-9))[::-1][: size - 1]
    projection = (directions[:, kept] / np.sqrt(variances[kept])).astype(np.float32)

    values = np.ones((len(features), 1 + len(kept)), np.float32)
    for start in range(0, len(features), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        values[block, 1:] = (expanded(block) - mean) @ projection
    return StateBasis(values, np.append(1, variances[kept] / max(variances[-1], 1e-9)))


def _sample(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _SAMPLE_STATES:
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), _SAMPLE_STATES, replace=False)]
