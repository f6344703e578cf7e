"""Plays evaluation episodes. Each is assigned to an env in advance, so short ones cannot crowd out long ones."""

from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.policy_inputs import ActFunction, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.specs.randomness import seeds, uniform
from hvd_rl.specs.rows import NO_STEP

_STEPS_DRAWN_AT_ONCE = 64  # drawing for a single step takes nearly as long
_NOT_STARTED = -1  # the length of an episode whose env has yet to be reset


class PlayedEpisode(NamedTuple):
    """The result of one evaluation episode."""

    number: int
    score: float
    length: int
    capped: bool  # cut short by `evaluation.max_episode_steps`
    info: list[float]  # the values of `env.info_metrics`; NaN if it was capped
    # Only in self-play: whom the policy played against, in which seat, and the sign of its lead in return.
    opponent: str = ""
    seat: str = ""
    outcome: int = 0


class EvaluationDriver:
    """A driver for `ActorPool.run` that plays the episodes `numbers`, and keeps their results in `episodes`.

    An episode's seed and random actions follow from its number alone. With E envs, each plays every E-th episode.
    """

    def __init__(
        self, pool: ActorPool, act: ActFunction, numbers: range, epsilon: float, max_steps: int, seed: int
    ) -> None:
        env_count = len(pool.ids)
        self._pool = pool
        self._act = act
        self._max_steps = max_steps
        self._seed = seed
        self._stop_number = numbers.stop
        self._all_envs = np.arange(env_count)
        self._epsilons = np.full(env_count, epsilon, np.float32)
        self._numbers = numbers.start + self._all_envs  # of each env's current episode
        self._lengths = np.full(env_count, _NOT_STARTED)
        self._draws = np.zeros((env_count, _STEPS_DRAWN_AT_ONCE, draw_count(pool.task)), np.float32)
        self._commands = pool.idle_commands()
        self.episodes: list[PlayedEpisode] = []

    def next_commands(self, ready: np.ndarray) -> np.ndarray:
        latest = self._pool.policy_inputs
        commands = self._commands
        self._lengths[latest.needs_reset] = (
            _NOT_STARTED  # an episode that died with its actor is played again
        )
        playing = ready & (self._numbers < self._stop_number)
        stepping = playing & (self._lengths != _NOT_STARTED)
        starting = playing ^ stepping
        commands["op"] = stepping * np.uint8(channel.STEP_ONLY)  # and IDLE, which is 0, for the others
        if np.count_nonzero(starting):
            commands["op"][starting] = channel.RESET
            commands["seed"] = seeds(self._seed, "evaluation", self._numbers)
        if np.count_nonzero(stepping):
            noise_keys = (self._numbers << 32) + self._lengths  # one for each step of each episode
            latest.is_stepping = stepping
            decisions = self._act(latest, self._next_draws(stepping), self._epsilons, noise_keys)
            commands["action"] = decisions.action
            latest.state[stepping] = decisions.state[stepping]
        return commands

    def _next_draws(self, stepping: np.ndarray) -> np.ndarray:
        """Returns each env's uniform draws for its next step, and draws more for the envs that have run out."""
        offsets = self._lengths % _STEPS_DRAWN_AT_ONCE
        run_out = stepping & (offsets == 0)
        if np.count_nonzero(run_out):
            # These broadcast to [env, step, draw].
            numbers = self._numbers[run_out, None, None]
            steps = self._lengths[run_out, None, None] + np.arange(_STEPS_DRAWN_AT_ONCE)[:, None]
            draw_indices = np.arange(self._draws.shape[2])
            self._draws[run_out] = uniform(self._seed, "evaluation action", numbers, steps, draw_indices)
        return self._draws[self._all_envs, offsets]

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        lengths = rows["length"]
        self._lengths[envs] = lengths
        episode_is_over = (rows["ended"] | (lengths >= self._max_steps)) & (rows["kind"] != NO_STEP)
        for index in episode_is_over.nonzero()[0]:
            env = envs[index]
            last_row = rows[index]
            capped = not last_row["ended"]
            info = [np.nan] * len(last_row["info"]) if capped else last_row["info"].tolist()
            score = float(last_row["score"])
            length = int(last_row["length"])
            self.episodes.append(PlayedEpisode(int(self._numbers[env]), score, length, capped, info))
            self._numbers[env] += len(self._all_envs)
            self._lengths[env] = _NOT_STARTED

    def finish(self) -> None:
        self.episodes.sort()
