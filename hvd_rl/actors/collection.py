"""One round of acting. Step t of the whole job is taken by env t mod E, whatever the number of ranks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.latest import ActFunction, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.specs.randomness import seeds, uniform
from hvd_rl.specs.rows import NO_STEP, Rows


class FinishedEpisode(NamedTuple):
    env_step: int  # the job's step that ended it
    score: float
    length: int
    info: list[float]


class Collection:
    """A driver that takes the given steps of the job. `epsilon` maps steps to their exploration rates."""

    def __init__(
        self,
        pool: ActorPool,
        act: ActFunction,
        steps: range,
        total_envs: int,
        epsilon: Callable[[np.ndarray], np.ndarray],
        seed: int,
    ) -> None:
        self._pool, self._act, self._seed, self._stop = pool, act, seed, steps.stop
        self._ids, self._envs = np.array(pool.ids), np.arange(len(pool.ids))
        # These are [turn, env, ...], with one turn more than any env takes.
        turns = np.arange(-(-len(steps) // total_envs) + 1)[:, None]
        self._steps = steps.start + (self._ids - steps.start) % total_envs + turns * total_envs
        draws = uniform(seed, "explore", self._steps[..., None], np.arange(draw_count(pool.task)))
        self._draws, self._epsilon = draws.astype(np.float32), epsilon(self._steps).astype(np.float32)
        self._columns: Rows = {}
        self._turns = np.zeros(len(pool.ids), np.int64)
        self._received: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.episodes: list[FinishedEpisode] = []

    def orders(self, ready: np.ndarray) -> np.ndarray:
        latest, orders, now = self._pool.latest, self._pool.blank_orders(), (self._turns, self._envs)
        steps = self._steps[now]
        stepping = ready & ~latest.fresh & (steps < self._stop)
        if stepping.any():
            decisions = self._act(latest, self._draws[now], self._epsilon[now], steps)
            orders["op"], orders["action"] = stepping * channel.STEP, decisions.action
            for name, values in decisions.columns.items():
                if name not in self._columns:
                    self._columns[name] = np.zeros((len(self._steps), *values.shape), values.dtype)
                self._columns[name][self._turns[stepping], stepping] = values[stepping]
            latest.state[stepping] = decisions.state[stepping]
        if latest.fresh.any():
            orders["op"][latest.fresh] = channel.RESET
            # Keyed by the step, so that a resumed run does not play its first episodes again.
            orders["seed"] = seeds(self._seed, "env", steps, latest.restarts)
        return orders

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        turns = self._turns[envs]
        self._received.append((envs, turns, rows))
        self._turns[envs[rows["kind"] != NO_STEP]] += 1
        for row in np.flatnonzero(rows["ended"]):
            totals = float(rows["score"][row]), int(rows["length"][row]), rows["info"][row].tolist()
            self.episodes.append(FinishedEpisode(int(self._steps[turns[row], envs[row]]), *totals))

    def rows(self) -> tuple[np.ndarray, Rows]:
        """Each row's env, and the rows: sorted by env and then by time, so arrival order leaves no trace."""
        if not self._received:
            return np.zeros(0, np.int64), {}
        *places, reports = zip(*self._received, strict=True)
        envs, turns = map(np.concatenate, places)
        joined = np.frombuffer(b"".join(report.data for report in reports), reports[0].dtype)
        order = np.argsort(envs, kind="stable")
        rows = {name: joined[name][order] for name in joined.dtype.names or ()}
        decided = {name: column[turns[order], envs[order]] for name, column in self._columns.items()}
        return self._ids[envs[order]], rows | decided
