"""One round of acting. Step t of the whole job is taken by env t mod E, whatever the number of ranks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.latest import ActFunction, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.actors.surplus import counted_steps
from hvd_rl.specs.randomness import seeds, uniform
from hvd_rl.specs.rows import NO_STEP, Rows

MOST_AHEAD = 256


class FinishedEpisode(NamedTuple):
    env_step: int  # the job's step that ended it
    score: float
    length: int
    info: list[float]


class Collector:
    """A driver that takes the given steps of the job. `epsilon` maps steps to their exploration rates.

    A vector env may have to take more, which wait for the next round: at most `most_ahead` for each env.
    """

    def __init__(
        self,
        pool: ActorPool,
        act: ActFunction,
        steps: range,
        total_envs: int,
        epsilon: Callable[[np.ndarray], np.ndarray],
        seed: int,
        most_ahead: int = MOST_AHEAD,
    ) -> None:
        self._pool, self._act, self._seed, self._most_ahead = pool, act, seed, most_ahead
        self._ids, self._envs = np.array(pool.ids), np.arange(len(pool.ids))
        first = steps.start + (self._ids - steps.start) % total_envs
        self._due = -((first - steps.stop) // total_envs)
        self._stop, self._turns = steps.stop, np.zeros(len(pool.ids), np.int64)
        if surplus := pool.surplus:
            self._stop, self._turns = surplus.end_of_lockstep(steps, total_envs), surplus.steps.copy()
        # These are [turn, env, ...], with one turn more than any env takes.
        turns = -(-(self._stop - steps.start) // total_envs) + 1
        turns = self._turns.max() + 2 * turns if surplus else turns  # every other call may be a reset
        self._steps = first + np.arange(turns)[:, None] * total_envs
        draws = uniform(seed, "explore", self._steps[..., None], np.arange(draw_count(pool.task)))
        self._draws, self._epsilon = draws.astype(np.float32), epsilon(self._steps).astype(np.float32)
        self._columns: Rows = {}
        self._orders = pool.blank_orders()
        self._received: list[tuple[np.ndarray, np.ndarray]] = []
        self._rows: tuple[np.ndarray, Rows] = np.zeros(0, np.int64), {}
        self.episodes: list[FinishedEpisode] = []

    def orders(self, ready: np.ndarray) -> np.ndarray:
        latest, orders, now = self._pool.latest, self._orders, (self._turns, self._envs)
        steps, fresh = self._steps[now], np.count_nonzero(latest.fresh)
        stepping = ready & (steps < self._stop)
        if self._pool.surplus:
            stepping = self._pool.with_neighbours(stepping)
        if fresh:
            stepping &= ~latest.fresh
        orders["op"] = stepping * np.uint8(channel.STEP)
        if count := np.count_nonzero(stepping):
            decisions = self._act(latest, self._draws[now], self._epsilon[now], steps)
            orders["action"], some = decisions.action, slice(None) if count == len(steps) else stepping
            for name, values in decisions.columns.items():
                if name not in self._columns:
                    self._columns[name] = np.zeros((len(self._steps), *values.shape), values.dtype)
                self._columns[name][self._turns[some], self._envs[some]] = values[some]
            latest.state[some] = decisions.state[some]
        if fresh:
            orders["op"][latest.fresh] = channel.RESET
            # Keyed by the step, so that a resumed run does not play its first episodes again.
            orders["seed"] = seeds(self._seed, "env", steps, latest.restarts)
        return orders

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        self._received.append((envs, rows))
        self._turns[envs[rows["kind"] != NO_STEP]] += 1

    def finish(self) -> None:
        surplus = self._pool.surplus
        envs, rows = self._arrived(surplus.steps if surplus else 0)
        if surplus:
            envs, rows = surplus.exchange(envs, rows, self._due, self._most_ahead)
        if not len(envs):
            return
        self._rows, ends = (self._ids[envs], rows), rows["ended"].nonzero()[0]
        steps = self._steps[counted_steps(envs, rows)[ends] - 1, envs[ends]]
        totals = (rows[name][ends].tolist() for name in ("score", "length", "info"))
        self.episodes = list(map(FinishedEpisode, steps.tolist(), *totals))

    def _arrived(self, first_turns: np.ndarray | int) -> tuple[np.ndarray, Rows]:
        if not self._received:
            return self._rows
        places, reports = zip(*self._received, strict=True)
        joined = np.frombuffer(b"".join(report.data for report in reports), reports[0].dtype)
        order = np.argsort(envs := np.concatenate(places), kind="stable")
        envs, joined = envs[order], joined.take(order)
        rows = {name: joined[name] for name in joined.dtype.names or ()}
        turns = (counted_steps(envs, rows) - 1).clip(0) + np.broadcast_to(first_turns, len(self._envs))[envs]
        self._received = []
        return envs, rows | {name: column[turns, envs] for name, column in self._columns.items()}

    def rows(self) -> tuple[np.ndarray, Rows]:
        """Each row's env, and the rows: sorted by env and then by time, so arrival order leaves no trace."""
        return self._rows
