"""Means and deviations that can be merged exactly, across rounds and across ranks."""

import functools
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks


class Moments(NamedTuple):
    size: Any = 0  # one for each element, if some values were NaN
    mean: Any = 0.0
    spread: Any = 0.0  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Over the first axis."""
        if not len(values):
            return cls()
        return cls(len(values), values.mean(0, np.float64), values.var(0, np.float64) * len(values))

    @classmethod
    def of_present(cls, values: np.ndarray) -> "Moments":
        """The same without NaNs, which stand for missing values."""
        if (present := ~np.isnan(values)).all():
            return cls.of(values)
        size = present.sum(0)
        mean = values.sum(0, np.float64, where=present) / np.maximum(size, 1)
        return cls(size, mean, ((values - mean) ** 2).sum(0, where=present))

    @property
    def deviation(self) -> Any:
        return np.sqrt(self.spread / np.maximum(self.size, 1))

    def merged(self, other: "Moments") -> "Moments":
        """By the pairwise rule of Chan, Golub and LeVeque, which large means do not upset."""
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / np.maximum(size, 1)
        return Moments(size, self.mean + gap * share, self.spread + other.spread + gap**2 * self.size * share)

    def over_ranks(self, ranks: Ranks) -> "Moments":
        return functools.reduce(Moments.merged, map(Moments.from_json, ranks.gather(self.to_json())))

    def to_json(self) -> list[Any]:
        return [np.asarray(part).tolist() for part in self]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Moments":
        return cls(*map(np.array, data))
