"""`agent.normalize_rewards`: the running deviation of discounted returns (Engstrom et al., 2020)."""

from collections import defaultdict
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import NO_STEP, Rows


class RewardNormalizer:
    """The store keeps the env's own rewards, and scales them when they are drawn, so old and new ones agree."""

    def __init__(self, buffer: ReplayBuffer, gamma: float, ranks: Ranks) -> None:
        self._buffer, self._gamma, self._ranks = buffer, gamma, ranks
        self._moments = Moments()
        # Of each env's episode so far. They are not saved, since a resumed job begins new episodes.
        self._returns: dict[int, float] = defaultdict(float)

    def observe(self, envs: np.ndarray, rows: Rows) -> None:
        """Takes in a round's rows, each env's in the order of time. A collective."""
        returns, gamma, seen = self._returns, self._gamma, []
        columns = (envs, rows["kind"], rows["reward"]) if len(envs) else ()
        for env, kind, reward in zip(*(column.tolist() for column in columns), strict=True):
            if kind == NO_STEP:
                returns[env] = 0.0
            else:
                returns[env] = total = gamma * returns[env] + reward
                seen.append(total)
        self._use(self._moments.merged(Moments.of(np.array(seen)).over_ranks(self._ranks)))

    def _use(self, moments: Moments) -> None:
        """Returns that have never varied are divided by their size."""
        self._moments, size, deviation = moments, abs(float(moments.mean)), float(moments.deviation)
        self._buffer.reward_scale = 1 / (deviation if deviation > 1e-6 * size else size or 1)

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._moments.to_json()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._use(Moments.from_json(state["returns"]))
