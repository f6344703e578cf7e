"""Collects one round of experience.

Step t of the whole job is taken by env t mod E, where E is the job's number of envs. Seeds and random draws are
keyed by t, so the rows depend neither on the number of ranks nor on the order in which actors answer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.policy_inputs import ActFunction, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.actors.run_ahead import cumulative_steps
from hvd_rl.specs.randomness import seeds, uniform
from hvd_rl.specs.rows import NO_STEP, Rows

MAX_STEPS_AHEAD = 256


class FinishedEpisode(NamedTuple):
    """A training episode that ended in this round."""

    env_step: int  # the job's step that ended it
    score: float
    length: int
    info: list[float]  # the values of `env.info_metrics`


class Collected(NamedTuple):
    """A round's steps, as the replay buffer takes them."""

    env_ids: np.ndarray  # of each row
    rows: Rows  # sorted by env and then by time
    episodes: list[FinishedEpisode]


class Collector:
    """A driver for `ActorPool.run` that takes the pool's share of the job's `steps`.

    `epsilon` maps steps to their exploration rates. A vector env may have to take further steps, which wait for the
    next round: at most `most_ahead` for each env. An env's *turn* counts its steps from the start of the round.
    """

    def __init__(
        self,
        pool: ActorPool,
        act: ActFunction,
        steps: range,
        total_envs: int,
        epsilon: Callable[[np.ndarray], np.ndarray],
        seed: int,
        max_steps_ahead: int = MAX_STEPS_AHEAD,
    ) -> None:
        self._pool = pool
        self._act = act
        self._seed = seed
        self._most_ahead = max_steps_ahead
        self._env_ids = np.array(pool.ids)
        self._all_envs = np.arange(len(pool.ids))

        first_steps = steps.start + (self._env_ids - steps.start) % total_envs
        self._steps_due = -(
            (first_steps - steps.stop) // total_envs
        )  # of each env; a division that rounds up
        if pool.run_ahead:
            self._stop_step = pool.run_ahead.end_of_lockstep(steps, total_envs)
            self._turns = pool.run_ahead.steps_ahead.copy()
        else:
            self._stop_step = steps.stop
            self._turns = np.zeros(len(pool.ids), np.int64)

        # These tables are [turn, env, ...], with one turn more than any env takes.
        turn_count = len(range(steps.start, self._stop_step, total_envs)) + 1
        if pool.run_ahead:
            # An env steps on while a neighbour spends up to every other call on a reset.
            turn_count = self._turns.max() + 2 * turn_count
        self._job_steps = first_steps + np.arange(turn_count)[:, None] * total_envs
        draws = uniform(seed, "explore", self._job_steps[..., None], np.arange(draw_count(pool.task)))
        self._draws = draws.astype(np.float32)
        self._epsilons = epsilon(self._job_steps).astype(np.float32)
        self._policy_columns: Rows = {}

        self._commands = pool.idle_commands()
        self._answers: list[tuple[np.ndarray, np.ndarray]] = []  # the arguments of each `receive`
        self._row_env_ids = np.zeros(0, np.int64)
        self._rows: Rows = {}
        self.episodes: list[FinishedEpisode] = []

    def next_commands(self, ready: np.ndarray) -> np.ndarray:
        latest = self._pool.policy_inputs
        commands = self._commands
        current_turns = self._turns, self._all_envs  # an index into the tables
        job_steps = self._job_steps[current_turns]
        reset_count = np.count_nonzero(latest.needs_reset)

        stepping = ready & (job_steps < self._stop_step)
        if self._pool.run_ahead:  # the envs of a vector env can only step together
            stepping = self._pool.with_neighbours(stepping)
        if reset_count:
            stepping &= ~latest.needs_reset
        commands["op"] = stepping * np.uint8(channel.STEP)  # and IDLE, which is 0, for the others

        stepping_count = np.count_nonzero(stepping)
        if stepping_count:
            decisions = self._act(
                latest, self._draws[current_turns], self._epsilons[current_turns], job_steps
            )
            commands["action"] = decisions.action
            acting = slice(None) if stepping_count == len(job_steps) else stepping  # a slice is quicker
            for name, values in decisions.columns.items():
                if name not in self._policy_columns:
                    self._policy_columns[name] = np.zeros((len(self._job_steps), *values.shape), values.dtype)
                self._policy_columns[name][self._turns[acting], self._all_envs[acting]] = values[acting]
            latest.state[acting] = decisions.state[acting]

        if reset_count:
            commands["op"][latest.needs_reset] = channel.RESET
            # The seed is keyed by the step, so that a resumed run does not play its first episodes again.
            commands["seed"] = seeds(self._seed, "env", job_steps, latest.restarts)
        return commands

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        self._answers.append((envs, rows))
        self._turns[envs[rows["kind"] != NO_STEP]] += 1

    def finish(self) -> None:
        envs, rows = self._join_received()
        if self._pool.run_ahead:
            envs, rows = self._pool.run_ahead.exchange(envs, rows, self._steps_due, self._most_ahead)
        if len(envs):
            self._row_env_ids = self._env_ids[envs]
            self._rows = rows
            self.episodes = self._finished_episodes(envs, rows)

    def rows(self) -> tuple[np.ndarray, Rows]:
        """Returns the id of each row's env, and the round's rows, sorted by env and then by time."""
        return self._row_env_ids, self._rows

    def _join_received(self) -> tuple[np.ndarray, Rows]:
        """Returns each row's env and all received rows, sorted by env, with the columns that the policy added."""
        if not self._answers:
            return np.zeros(0, np.int64), {}
        env_arrays, row_arrays = zip(*self._answers, strict=True)
        self._answers = []
        envs = np.concatenate(env_arrays)
        # Joining the bytes is much quicker than concatenating many structured arrays.
        joined = np.frombuffer(b"".join(rows.data for rows in row_arrays), row_arrays[0].dtype)

        order = np.argsort(envs, kind="stable")
        envs = envs[order]
        joined = joined.take(order)
        rows = {name: joined[name] for name in joined.dtype.names or ()}

        turns = (cumulative_steps(envs, rows) - 1).clip(0)
        if self._pool.run_ahead:  # its waiting steps took the first turns of the round
            turns += self._pool.run_ahead.steps_ahead[envs]
        return envs, rows | {name: column[turns, envs] for name, column in self._policy_columns.items()}

    def _finished_episodes(self, envs: np.ndarray, rows: Rows) -> list[FinishedEpisode]:
        last_rows = rows["ended"].nonzero()[0]
        last_turns = cumulative_steps(envs, rows)[last_rows] - 1
        job_steps = self._job_steps[last_turns, envs[last_rows]].tolist()
        scores = rows["score"][last_rows].tolist()
        lengths = rows["length"][last_rows].tolist()
        infos = rows["info"][last_rows].tolist()
        return list(map(FinishedEpisode, job_steps, scores, lengths, infos))
