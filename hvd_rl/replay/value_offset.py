"""Takes a large constant out of the rewards, beside which a network would hardly learn their differences.

The agent learns Q - c from the rewards r - c * (1 - discount). That is reward shaping by a constant potential
(Ng et al., 1999), so the best policy is the same for any *value offset* c, wherever episodes end.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.replay.moments import Moments

# Rewards that never vary keep their constant. A cost for each step is what makes an agent look for a way out.
_NEGLIGIBLE_VARIATION = 1e-7


class Shrinking(NamedTuple):
    """How many times smaller an offset has to make the rewards, to be taken up and to be kept."""

    to_begin: float
    to_keep: float


LARGE_CONSTANT = Shrinking(to_begin=5.0, to_keep=2.0)
ANY_CONSTANT = Shrinking(to_begin=1.2, to_keep=1.0)


def shifted_rewards(
    rewards: np.ndarray, terminal: np.ndarray, gamma: float | np.ndarray, offset: float
) -> np.ndarray:
    """Returns the rewards under which every value is lower by `offset`."""
    return rewards - offset * np.where(terminal, 1, 1 - gamma) if offset else rewards


class RewardMoments(NamedTuple):
    """The moments of the rewards, apart for the steps that go on and for those that terminate."""

    continuing: Moments = Moments()
    terminal: Moments = Moments()

    @classmethod
    def of(cls, rewards: np.ndarray, terminal: np.ndarray) -> "RewardMoments":
        return cls(Moments.of(rewards[~terminal]), Moments.of(rewards[terminal]))

    @property
    def of_all_steps(self) -> Moments:
        return self.continuing.merged(self.terminal)

    def with_parts(self, parts: list[list[Any]]) -> "RewardMoments":
        """Returns these moments merged with several others, given each one's `to_json`."""
        continuing, terminal = (Moments.of_parts(side) for side in zip(*parts, strict=True))
        return RewardMoments(self.continuing.merged(continuing), self.terminal.merged(terminal))

    def to_json(self) -> list[Any]:
        return [self.continuing.to_json(), self.terminal.to_json()]

    def best_offset(self, gamma: float, shrinking: Shrinking = LARGE_CONSTANT) -> float:
        """Returns the offset under which the mean reward is 0, or 0 if that would gain little."""
        total = self.continuing.size * self.continuing.mean + self.terminal.size * self.terminal.mean
        discounted_away = self.continuing.size * (1 - gamma) + self.terminal.size
        offset = float(np.float32(total / discounted_away)) if discounted_away else 0.0
        size = self._size(gamma, 0)
        is_worth_it = _NEGLIGIBLE_VARIATION * size < self._size(gamma, offset) < size / shrinking.to_begin
        return offset if is_worth_it else 0.0

    def still_fit(self, gamma: float, offset: float, shrinking: Shrinking = LARGE_CONSTANT) -> bool:
        return self._size(gamma, offset) <= self._size(gamma, 0) / shrinking.to_keep

    def _size(self, gamma: float, offset: float) -> float:
        """Returns the root of the sum of the shifted rewards' squares."""
        sides = [(self.continuing, offset * (1 - gamma)), (self.terminal, offset)]
        return math.sqrt(sum(side.spread + side.size * (side.mean - shift) ** 2 for side, shift in sides))
