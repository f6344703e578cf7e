"""The sizes of the rewards and returns that an online run has seen so far."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.moments import Moments, safe_divisor
from hvd_rl.replay.value_offset import RewardMoments, shifted_rewards
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Rows


class RunningRewards:
    """Statistics of all steps of the job, in the env's own unit. They are equal on all ranks.

    A step's *return* is here the discounted sum of its episode's rewards up to it (Engstrom et al., 2020). That is
    known at once, and is as large as the sum that follows a step. All but `unshifted` are of the rewards as they
    are under the run's value offset.
    """

    def __init__(self, gamma: float, ranks: Ranks, clip: float | None = None, constant: float = 0) -> None:
        self._gamma = gamma
        self._ranks = ranks
        self._clip = clip or math.inf
        self._constant = constant
        self.unshifted = RewardMoments()
        self._forget_shifted()

    def _forget_shifted(self) -> None:
        self._returns = Moments()
        self._nonzero_rewards = Moments()
        self.reward_extremes = (0.0, 0.0)
        self.return_extremes = (0.0, 0.0)
        # By env, of its episode so far. They are not saved, since a resumed job begins new episodes.
        self._running_returns: dict[int, float] = defaultdict(float)

    @property
    def has_seen_a_reward(self) -> bool:
        return any(self.reward_extremes)

    @property
    def return_deviation(self) -> float:
        return safe_divisor(float(self._returns.deviation), float(self._returns.mean))

    @property
    def reward_size(self) -> float:
        """The root mean square of the rewards that are not 0."""
        return self._nonzero_rewards.root_mean_square

    def observe(self, envs: np.ndarray, rows: Rows, offset: float = 0) -> None:
        """Takes in a round's rows, each env's in the order of time. This is a collective."""
        reports = self._ranks.gather(self._report(envs, rows, offset))
        self.unshifted = self.unshifted.with_parts([report["unshifted"] for report in reports])
        self._add_shifted(reports)

    def begin_again(self, envs: np.ndarray, rows: Rows, offset: float) -> None:
        """Keeps only the latest round's rows, as they are under a new offset. This is a collective."""
        self._forget_shifted()
        self._add_shifted(self._ranks.gather(self._report(envs, rows, offset)))

    def _report(self, envs: np.ndarray, rows: Rows, offset: float) -> dict[str, Any]:
        unshifted = RewardMoments()
        rewards = np.zeros(0)
        returns = np.zeros(0)
        if len(envs):
            is_step = rows["kind"] != NO_STEP
            terminal = rows["kind"] == TERMINAL
            clipped = rows["reward"].astype(np.float64).clip(-self._clip, self._clip) - self._constant
            unshifted = RewardMoments.of(clipped[is_step], terminal[is_step])
            shifted = shifted_rewards(clipped, terminal, self._gamma, offset)
            rewards = shifted[is_step]
            returns = np.array(self._advance_returns(envs, rows["kind"], shifted))
        return {
            "unshifted": unshifted.to_json(),
            "returns": Moments.of(returns).to_json(),
            "nonzero_rewards": Moments.of(rewards[rewards != 0]).to_json(),
            "reward_extremes": _extremes(rewards),
            "return_extremes": _extremes(returns),
        }

    def _add_shifted(self, reports: list[dict[str, Any]]) -> None:
        self._returns = self._returns.merged(Moments.of_parts(report["returns"] for report in reports))
        self._nonzero_rewards = self._nonzero_rewards.merged(
            Moments.of_parts(report["nonzero_rewards"] for report in reports)
        )
        self.reward_extremes = _extremes([self.reward_extremes, *(r["reward_extremes"] for r in reports)])
        self.return_extremes = _extremes([self.return_extremes, *(r["return_extremes"] for r in reports)])

    def _advance_returns(self, envs: np.ndarray, kinds: np.ndarray, rewards: np.ndarray) -> list[float]:
        """Adds each step to the discounted return of its env, and returns that return as it was after each."""
        running_returns = self._running_returns
        gamma = self._gamma
        new_returns = []
        for env, kind, reward in zip(envs.tolist(), kinds.tolist(), rewards.tolist(), strict=True):
            if kind == NO_STEP:
                running_returns[env] = 0.0
            else:
                discounted_return = gamma * running_returns[env] + reward
                running_returns[env] = discounted_return
                new_returns.append(discounted_return)
        return new_returns

    def state_dict(self) -> dict[str, Any]:
        return {
            "unshifted": self.unshifted.to_json(),
            "returns": self._returns.to_json(),
            "nonzero_rewards": self._nonzero_rewards.to_json(),
            "reward_extremes": list(self.reward_extremes),
            "return_extremes": list(self.return_extremes),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self.state_dict() | state
        self.unshifted = RewardMoments().with_parts([state["unshifted"]])
        self._returns = Moments.from_json(state["returns"])
        self._nonzero_rewards = Moments.from_json(state["nonzero_rewards"])
        self.reward_extremes = _extremes(state["reward_extremes"])
        self.return_extremes = _extremes(state["return_extremes"])


def _extremes(values: Any) -> tuple[float, float]:
    """Returns the least and the greatest of these values and 0."""
    return float(np.min(values, initial=0)), float(np.max(values, initial=0))
