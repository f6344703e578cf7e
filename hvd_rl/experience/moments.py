"""Means and deviations that can be merged exactly, across rounds and across ranks."""

import functools
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks


class Moments(NamedTuple):
    size: int = 0
    mean: Any = 0.0
    spread: Any = 0.0  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Over the first axis."""
        if not len(values):
            return cls()
        return cls(len(values), values.mean(0, np.float64), values.var(0, np.float64) * len(values))

    @property
    def deviation(self) -> Any:
        return np.sqrt(self.spread / max(self.size, 1))

    def merged(self, other: "Moments") -> "Moments":
        """By the pairwise rule of Chan, Golub and LeVeque, which large means do not upset."""
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / max(size, 1)
        return Moments(size, self.mean + gap * share, self.spread + other.spread + gap**2 * self.size * share)

    def over_ranks(self, ranks: Ranks) -> "Moments":
        return functools.reduce(Moments.merged, map(Moments.from_json, ranks.gather(self.to_json())))

    def to_json(self) -> list[Any]:
        return [self.size, np.asarray(self.mean).tolist(), np.asarray(self.spread).tolist()]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Moments":
        return cls(data[0], np.array(data[1]), np.array(data[2]))
