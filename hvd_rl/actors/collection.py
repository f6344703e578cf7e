"""One round of acting. Step t of the whole job is taken by env t mod E, whatever the number of ranks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.group import ActFunction, Group, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.specs.randomness import seeds, uniform
from hvd_rl.specs.rows import Rows


class FinishedEpisode(NamedTuple):
    env_step: int  # the job's step that ended it
    score: float
    length: int
    info: list[float]


class _Plan(NamedTuple):
    """Each is [lockstep, env of the group, ...]."""

    steps: np.ndarray
    ops: np.ndarray
    epsilon: np.ndarray
    draws: np.ndarray


class Collection:
    """A driver that takes the given steps of the job. `epsilon` maps steps to their exploration rates."""

    def __init__(
        self,
        pool: ActorPool,
        choose: ActFunction,
        steps: range,
        total_envs: int,
        epsilon: Callable[[np.ndarray], np.ndarray],
        seed: int,
    ) -> None:
        self._choose, self._seed = choose, seed
        self._plans: dict[Group, _Plan] = {}
        self._cursors = dict.fromkeys(pool.groups, 0)
        self._log_probs: dict[Group, np.ndarray | None] = {}
        self._received: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.episodes: list[FinishedEpisode] = []
        locksteps = np.arange(steps.start // total_envs, -(-steps.stop // total_envs))
        for group in pool.groups:
            own = locksteps[:, None] * total_envs + group.ids % total_envs
            active = (own >= steps.start) & (own < steps.stop)
            own, active = own[active.any(1)], active[active.any(1)]
            draws = uniform(seed, "explore", own[..., None], np.arange(draw_count(pool.task)))
            ops = np.where(active, channel.STEP, channel.IDLE)
            self._plans[group] = _Plan(own, ops, epsilon(own).astype(np.float32), draws.astype(np.float32))

    def orders(self, group: Group) -> np.ndarray | None:
        plan, now = self._plans[group], self._cursors[group]
        if now == len(plan.steps):
            return None
        orders = group.blank_orders()
        if group.fresh:
            # Keyed by the step, so that a resumed run does not play its first episodes again.
            orders["op"] = channel.RESET
            orders["seed"] = seeds(self._seed, "env", plan.steps[now], group.restarts)
            self._log_probs[group] = None
        else:
            orders["op"] = plan.ops[now]
            orders["action"], self._log_probs[group] = self._choose(
                group.frames, group.mask, plan.draws[now], plan.epsilon[now], int(plan.steps[now, 0])
            )
        return orders

    def receive(self, group: Group, rows: np.ndarray) -> None:
        envs, log_probs = rows["env"], self._log_probs[group]
        taken = np.zeros(len(rows), np.float32) if log_probs is None else log_probs[envs]
        self._received.append((group.ids[envs], rows, taken))
        if log_probs is not None:
            steps = self._plans[group].steps[self._cursors[group]]
            self._cursors[group] += 1
            for row in np.flatnonzero(rows["ended"]):
                totals = float(rows["score"][row]), int(rows["length"][row]), rows["info"][row].tolist()
                self.episodes.append(FinishedEpisode(int(steps[envs[row]]), *totals))

    def rows(self) -> tuple[np.ndarray, Rows]:
        """Each row's env, and the rows: sorted by env and then by time, so arrival order leaves no trace."""
        if not self._received:
            return np.zeros(0, np.int64), {}
        envs, reports, log_probs = zip(*self._received, strict=True)
        joined = np.frombuffer(b"".join(report.data for report in reports), reports[0].dtype)
        ids = np.concatenate(envs)
        order = np.argsort(ids, kind="stable")
        columns = {name: joined[name][order] for name in joined.dtype.names or ()}
        return ids[order], columns | {"log_prob": np.concatenate(log_probs)[order]}
