"""Plays given evaluation episodes. Each is assigned in advance, so short ones cannot crowd out long ones."""

from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.group import ActFunction, Group, draw_count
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
        self, pool: ActorPool, choose: ActFunction, numbers: range, epsilon: float, max_steps: int, seed: int
    ) -> None:
        self._choose, self._epsilon, self._max_steps, self._seed = choose, epsilon, max_steps, seed
        self._end, self._draws = numbers.stop, np.arange(draw_count(pool.task))
        self._envs = sum(len(group.ids) for group in pool.groups)
        first_id = pool.groups[0].ids[0]
        self._numbers = {group: numbers.start + group.ids - first_id for group in pool.groups}
        # Steps taken in the current episode; -1 until it has been reset.
        self._lengths = {group: np.full(len(group.ids), -1) for group in pool.groups}
        self.episodes: list[PlayedEpisode] = []

    def orders(self, group: Group) -> np.ndarray | None:
        numbers, lengths = self._numbers[group], self._lengths[group]
        playing = numbers < self._end
        if not playing.any():
            return None
        if group.fresh:
            lengths[:] = -1  # an episode that died with its actor is played again
        orders = group.blank_orders()
        orders["op"] = np.where(
            playing, np.where(lengths < 0, channel.RESET, channel.STEP_ONLY), channel.IDLE
        )
        if (lengths < 0).any():
            orders["seed"] = seeds(self._seed, "evaluation", numbers)
        draws = uniform(self._seed, "evaluation action", numbers[:, None], lengths[:, None], self._draws)
        epsilon = np.full(len(numbers), self._epsilon, np.float32)
        orders["action"], _ = self._choose(group.frames, group.mask, draws.astype(np.float32), epsilon, 0)
        return orders

    def receive(self, group: Group, rows: np.ndarray) -> None:
        numbers, lengths = self._numbers[group], self._lengths[group]
        lengths[rows["env"]] = rows["length"]
        for row in rows[rows["ended"] | (rows["length"] >= self._max_steps)]:
            env, ended = row["env"], bool(row["ended"])
            info = row["info"].tolist() if ended else [np.nan] * len(row["info"])
            totals = float(row["score"]), int(row["length"])
            self.episodes.append(PlayedEpisode(int(numbers[env]), *totals, not ended, info))
            numbers[env] += self._envs
            lengths[env] = -1
