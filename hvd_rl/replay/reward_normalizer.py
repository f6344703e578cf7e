"""`agent.normalize_rewards`: divides rewards by the running deviation of returns (Engstrom et al., 2020)."""

from collections import defaultdict
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.moments import Moments, safe_divisor
from hvd_rl.specs.rows import NO_STEP, Rows


class RewardNormalizer:
    """Keeps a replay buffer's `reward_scale` up to date.

    The buffer holds the env's own rewards and scales them when they are drawn, so that old and new ones agree.
    """

    def __init__(self, buffer: ReplayBuffer, gamma: float, ranks: Ranks) -> None:
        self._buffer = buffer
        self._gamma = gamma
        self._ranks = ranks
        self._return_moments = Moments()
        # By env, of its episode so far. They are not saved, since a resumed job begins new episodes.
        self._running_returns: dict[int, float] = defaultdict(float)

    def observe(self, envs: np.ndarray, rows: Rows) -> None:
        """Takes in a round's rows, each env's in the order of time. This is a collective."""
        new_returns = self._advance_returns(envs, rows)
        new_moments = Moments.of(np.array(new_returns)).over_ranks(self._ranks)
        self._set_moments(self._return_moments.merged(new_moments))

    def _advance_returns(self, envs: np.ndarray, rows: Rows) -> list[float]:
        """Adds each step to the discounted return of its env, and returns that return as it was after each."""
        if not len(envs):
            return []
        running_returns = self._running_returns
        gamma = self._gamma
        new_returns = []
        for env, kind, reward in zip(
            envs.tolist(), rows["kind"].tolist(), rows["reward"].tolist(), strict=True
        ):
            if kind == NO_STEP:
                running_returns[env] = 0.0
            else:
                discounted_return = gamma * running_returns[env] + reward
                running_returns[env] = discounted_return
                new_returns.append(discounted_return)
        return new_returns

    def _set_moments(self, moments: Moments) -> None:
        self._return_moments = moments
        self._buffer.reward_scale = 1 / safe_divisor(float(moments.deviation), float(moments.mean))

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._return_moments.to_json()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_moments(Moments.from_json(state["returns"]))
