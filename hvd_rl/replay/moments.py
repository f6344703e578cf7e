"""Means and standard deviations that can be merged exactly, across rounds and across ranks."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks

_NEGLIGIBLE_DEVIATION = 1e-6  # relative to the mean


class Moments(NamedTuple):
    """The count, mean and variation of some values. Each field is a number, or an array with one for each element."""

    size: Any = 0  # how many values there are; it differs between elements only if some were NaN
    mean: Any = 0.0
    spread: Any = 0.0  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Returns the moments over the first axis."""
        if not len(values):
            return cls()
        mean = values.mean(axis=0, dtype=np.float64)
        variance = values.var(axis=0, dtype=np.float64)
        return cls(len(values), mean, variance * len(values))

    @classmethod
    def of_present(cls, values: np.ndarray) -> "Moments":
        """Returns the moments over the first axis without its NaNs, which stand for missing values."""
        present = ~np.isnan(values)
        if present.all():
            return cls.of(values)
        size = present.sum(axis=0)
        mean = values.sum(axis=0, dtype=np.float64, where=present) / np.maximum(size, 1)
        spread = ((values - mean) ** 2).sum(axis=0, where=present)
        return cls(size, mean, spread)

    @classmethod
    def of_parts(cls, parts: Iterable[list[Any]]) -> "Moments":
        """Returns the moments of several sets, given each one's `to_json`."""
        return functools.reduce(Moments.merged, map(cls.from_json, parts))

    @property
    def root_mean_square(self) -> float:
        return float(np.hypot(self.mean, self.deviation))

    @property
    def deviation(self) -> Any:
        """The standard deviation, which is 0 where there are no values."""
        return np.sqrt(self.spread / np.maximum(self.size, 1))

    def merged(self, other: "Moments") -> "Moments":
        """Returns the moments of both sets, by the rule of Chan, Golub and LeVeque, which large means do not upset."""
        size = self.size + other.size
        mean_gap = other.mean - self.mean
        other_share = other.size / np.maximum(size, 1)
        mean = self.mean + mean_gap * other_share
        spread = self.spread + other.spread + mean_gap**2 * self.size * other_share
        return Moments(size, mean, spread)

    def where(self, condition: np.ndarray, otherwise: "Moments") -> "Moments":
        """Returns these moments for the elements for which the condition holds, and `otherwise` for the rest."""
        return Moments(*(np.where(condition, *fields) for fields in zip(self, otherwise, strict=True)))

    def over_ranks(self, ranks: Ranks) -> "Moments":
        """Returns the moments of all ranks' values together. This is a collective."""
        return Moments.of_parts(ranks.gather(self.to_json()))

    def to_json(self) -> list[Any]:
        return [np.asarray(field).tolist() for field in self]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Moments":
        return cls(*map(np.array, data))


def safe_divisor(deviation: float, mean: float) -> float:
    """Returns what to divide values by to bring them to a size of about 1.

    That is their deviation. Values that hardly vary are divided by their own size instead, and zeros by 1.
    """
    if deviation > _NEGLIGIBLE_DEVIATION * abs(mean):
        return deviation
    return abs(mean) if mean else 1.0
