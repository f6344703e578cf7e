"""An estimate as the mean of one score for each episode, from which its intervals follow.

So any two estimates from one log can be compared in pairs, and any group of episodes has an estimate of its own.
"""

from dataclasses import dataclass, field, replace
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
    # [episodes]: how the influences would grow with the true value, for an estimate that is in effect a ratio
    tilts: np.ndarray = field(default_factory=lambda: np.zeros(()))

    def __add__(self, other: "Estimate") -> "Estimate":
        """The sum's error is mostly that of the less certain one, whose tilts it takes."""
        tilts = max(self, other, key=lambda estimate: estimate.standard_error).tilts
        return Estimate(self.scores + other.scores, self.doubts + other.doubts, tilts)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + Estimate(-other.scores, -other.doubts, other.tilts)

    def with_doubt(self, deviation: float) -> "Estimate":
        return replace(self, doubts=np.append(self.doubts, deviation))

    def widened(self, factor: float) -> "Estimate":
        return replace(
            self, scores=self.value + factor * (self.scores - self.value), doubts=factor * self.doubts
        )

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
        """Returns the 95% interval of Fieller (1954), which has no ends if the log leaves a ratio's divisor open.

        Without tilts, that is Student's.
        """
        count = len(self.scores)
        squared_quantile = float(special.stdtrit(max(1, count - 1), 0.975)) ** 2
        tilts = self.tilts - self.tilts.mean()
        # An error e is plausible where e^2 <= quantile^2 * (the variance of the mean of scores + e * tilts).
        curvature = 1 - squared_quantile * np.mean(np.square(tilts)) / count
        if curvature <= 0:
            return Interval(self.value, -np.inf, np.inf)
        shift = squared_quantile * np.mean(tilts * (self.scores - self.value)) / count / curvature
        margin = np.sqrt(shift**2 + squared_quantile * self.standard_error**2 / curvature)
        return Interval(self.value, float(self.value + shift - margin), float(self.value + shift + margin))
