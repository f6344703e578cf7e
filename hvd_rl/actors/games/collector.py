"""Collects rounds of experience from games.

A step is one seat's transition, and step t of the job belongs to game t mod E. One move of a game may complete several
steps, so a game plays until it has enough, and the rest wait for the next round. Each game's draws are keyed by the
round and its own moves, so the rows depend neither on the number of ranks nor on the order in which actors answer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.collector import FinishedEpisode
from hvd_rl.actors.games.queues import GameQueue, Pieces, take_rows
from hvd_rl.actors.games.state import GameStates
from hvd_rl.actors.policy_inputs import ActFunction, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.specs.randomness import seeds, uniform
from hvd_rl.specs.rows import Rows


class Sparring(NamedTuple):
    """An opponent that takes one of the two seats in a `share` of the games. Its steps are not learned from."""

    act: ActFunction
    share: float


class GameCollector:
    """A driver for `ActorPool.run`, which lasts from round to round. Call `begin_round` before each."""

    def __init__(
        self,
        pool: ActorPool,
        act: ActFunction,
        total_games: int,
        epsilon: Callable[[np.ndarray], np.ndarray],
        seed: int,
        pieces: Pieces,
    ) -> None:
        self._pool = pool
        self._act = act
        self._total_games = total_games
        self._epsilon = epsilon
        self._seed = seed
        self._states = GameStates(pool)
        self._game_ids = np.array(pool.ids)
        self._seat_count = len(pool.task.seats)
        frame_stack = pool.policy_inputs.frames[0].shape[1]
        self._queues = [GameQueue(self._seat_count, frame_stack, pieces) for _ in pool.ids]
        self._is_learner = np.ones(self._states.shape, bool)
        self._columns: list[Rows] = [{}] * pool.player_count  # of each seat's latest action

    def begin_round(self, steps: range, sparring: Sparring | None = None) -> "GameCollector":
        self._sparring = sparring
        self._first_steps = steps.start + (self._game_ids - steps.start) % self._total_games
        self._steps_due = -(
            (self._first_steps - steps.stop) // self._total_games
        )  # a division that rounds up
        self._moves = np.zeros(len(self._game_ids), np.int64)
        self.episodes: list[FinishedEpisode] = []
        return self

    def next_commands(self, ready: np.ndarray) -> np.ndarray:
        states = self._states
        is_lost = states.begin_commands()
        available = np.array([queue.available for queue in self._queues])
        is_playing = ready[:: self._seat_count] & (available < self._steps_due)
        is_over = ~states.has_turn.any(axis=1)
        keys = seeds(self._seed, "move", self._first_steps, self._moves)
        if (starting := is_playing & is_over).any():
            self._start_games(starting, is_lost, keys)
        if (acting := states.has_turn & is_playing[:, None]).any():
            job_steps = self._first_steps + np.minimum(available, self._steps_due) * self._total_games
            self._take_turns(acting, keys, self._epsilon(job_steps))
        self._moves += is_playing
        return states.commands.ravel()

    def _start_games(self, games: np.ndarray, is_lost: np.ndarray, keys: np.ndarray) -> None:
        self._states.command_reset(games, np.where(is_lost, keys, channel.NO_SEED))
        self._is_learner[games] = True
        if self._sparring:
            has_opponent = games & (uniform(self._seed, "opponent", keys) < self._sparring.share)
            self._is_learner[has_opponent, keys[has_opponent] % 2] = False

    def _take_turns(self, acting: np.ndarray, keys: np.ndarray, epsilons: np.ndarray) -> None:
        seat_keys = (keys[:, None] * self._seat_count + np.arange(self._seat_count)).ravel()
        draws = uniform(self._seed, "explore", seat_keys[:, None], np.arange(draw_count(self._pool.task)))
        arguments = (
            draws.astype(np.float32),
            epsilons.astype(np.float32).repeat(self._seat_count),
            seat_keys,
        )
        inputs = self._pool.policy_inputs
        if (learners := acting & self._is_learner).any():
            columns = self._states.command_steps(learners, self._act, inputs, *arguments).columns
            for player in learners.ravel().nonzero()[0].tolist() if columns else ():
                self._columns[player] = {name: column[player].copy() for name, column in columns.items()}
        if (opponents := acting & ~self._is_learner).any():
            act = self._sparring.act if self._sparring else self._act
            self._states.command_steps(opponents, act, inputs, *arguments)

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        is_stored = rows["is_learned"] & self._is_learner.ravel()[envs]
        for player, record, stored, ended in zip(envs.tolist(), rows, is_stored, rows["ended"], strict=True):
            game, seat = divmod(player, self._seat_count)
            if stored:
                self._queues[game].add(seat, record, self._columns[player])
            if ended:
                self._queues[game].end_episode(seat)
        games = self._states.receive(envs, rows)
        for game in games[~self._states.has_turn[games].any(axis=1)].tolist():
            job_step = int(self._first_steps[game] + self._moves[game] * self._total_games)
            self.episodes.append(
                FinishedEpisode(job_step, *self._states.result(game, self._is_learner[game]))
            )

    def finish(self) -> None:
        games, rows = take_rows(self._queues, self._steps_due)
        self._rows = self._game_ids[games], rows

    def rows(self) -> tuple[np.ndarray, Rows]:
        """Returns the id of each row's game, and the round's rows, sorted by game."""
        return self._rows
