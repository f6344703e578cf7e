"""An estimate as the mean of one score for each episode, from which its intervals follow.

So any two estimates from one log can be compared in pairs, and any group of episodes has an estimate of its own.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import special


class Interval(NamedTuple):
    centre: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if all of it lies above 0, -1 if all of it lies below, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    def contradicts(self, other: "Interval") -> bool:
        return self.high < other.low or self.low > other.high or self.sign * other.sign < 0


@dataclass(frozen=True)
class Estimate:
    scores: np.ndarray  # [episodes]: the estimate plus each episode's influence on it
    # Independent errors that the scores do not show, each as its signed standard deviation. Estimates that are
    # combined list the same sources in the same order, or none.
    doubts: np.ndarray = field(default_factory=lambda: np.zeros(()))

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.scores + other.scores, self.doubts + other.doubts)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.scores - other.scores, self.doubts - other.doubts)

    def with_doubt(self, deviation: float) -> "Estimate":
        return Estimate(self.scores, np.append(self.doubts, deviation))

    def widened(self, factor: float) -> "Estimate":
        return Estimate(self.value + factor * (self.scores - self.value), factor * self.doubts)

    def of(self, episodes: np.ndarray) -> "Estimate":
        """Returns the estimate for some of the episodes."""
        return Estimate(self.scores[episodes], self.doubts)

    @property
    def value(self) -> float:
        return float(self.scores.mean())

    @property
    def standard_error(self) -> float:
        count = len(self.scores)
        if count < 2:
            return np.inf
        return float(np.sqrt(self.scores.var(ddof=1) / count + np.square(self.doubts).sum()))

    def interval(self) -> Interval:
        """Returns the 95% interval."""
        margin = float(special.stdtrit(max(1, len(self.scores) - 1), 0.975)) * self.standard_error
        return Interval(self.value, self.value - margin, self.value + margin)
