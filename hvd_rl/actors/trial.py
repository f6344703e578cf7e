"""Plays given evaluation episodes. Each is assigned in advance, so short ones cannot crowd out long ones."""

from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.latest import ActFunction, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.specs.randomness import seeds, uniform


class PlayedEpisode(NamedTuple):
    number: int
    score: float
    length: int
    capped: bool
    info: list[float]


class Trial:
    """A driver. An episode's seed and random actions follow from its number alone."""

    def __init__(
        self, pool: ActorPool, act: ActFunction, numbers: range, epsilon: float, max_steps: int, seed: int
    ) -> None:
        self._pool, self._act, self._max_steps, self._seed = pool, act, max_steps, seed
        self._end, self._draws, envs = numbers.stop, np.arange(draw_count(pool.task)), len(pool.ids)
        self._epsilon, self._numbers = np.full(envs, epsilon, np.float32), numbers.start + np.arange(envs)
        self._lengths = np.full(envs, -1)  # steps taken in the current episode; -1 until it has been reset
        self.episodes: list[PlayedEpisode] = []

    def orders(self, ready: np.ndarray) -> np.ndarray:
        latest, orders, numbers, lengths = (
            self._pool.latest,
            self._pool.blank_orders(),
            self._numbers,
            self._lengths,
        )
        lengths[latest.fresh] = -1  # an episode that died with its actor is played again
        playing = ready & (numbers < self._end)
        stepping = playing & (lengths >= 0)
        orders["op"] = np.where(stepping, channel.STEP_ONLY, playing * channel.RESET)
        if (lengths < 0).any():
            orders["seed"] = seeds(self._seed, "evaluation", numbers)
        if stepping.any():
            draws = uniform(self._seed, "evaluation action", numbers[:, None], lengths[:, None], self._draws)
            decisions = self._act(latest, draws.astype(np.float32), self._epsilon, (numbers << 32) + lengths)
            orders["action"], latest.state[stepping] = decisions.action, decisions.state[stepping]
        return orders

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        self._lengths[envs] = rows["length"]
        over = rows["ended"] | (rows["length"] >= self._max_steps)
        for env, row in zip(envs[over], rows[over], strict=True):
            ended = bool(row["ended"])
            info = row["info"].tolist() if ended else [np.nan] * len(row["info"])
            totals = float(row["score"]), int(row["length"])
            self.episodes.append(PlayedEpisode(int(self._numbers[env]), *totals, not ended, info))
            self._numbers[env] += len(self._numbers)
            self._lengths[env] = -1
