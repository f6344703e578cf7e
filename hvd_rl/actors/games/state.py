"""Whose turn it is in each of a pool's games, and how the seats have fared so far."""

from typing import NamedTuple

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.policy_inputs import ActFunction, Decisions, PolicyInputs
from hvd_rl.actors.pool import ActorPool


class Result(NamedTuple):
    """How a game has gone for some of its seats."""

    score: float  # the mean return of those that took part
    length: int  # their steps together
    info: list[float]  # their means of `env.info_metrics`


class GameStates:
    """Arrays are [game, seat]. A game is over, or has not begun, while no seat has the turn."""

    def __init__(self, pool: ActorPool) -> None:
        self._pool = pool
        self.shape = (len(pool.ids), len(pool.task.seats))
        self.has_turn = np.zeros(self.shape, bool)
        self.scores = np.zeros(self.shape)
        self.lengths = np.zeros(self.shape, np.int64)
        self._took_part = np.zeros(self.shape, bool)
        # An agent may leave and join again. These are the totals of its earlier episodes in this game.
        self._earlier_scores = np.zeros(self.shape)
        self._earlier_lengths = np.zeros(self.shape, np.int64)
        self._infos = np.zeros((*self.shape, len(pool.recipe.info_metrics)))
        self.commands = pool.idle_commands().reshape(self.shape)

    def begin_commands(self) -> np.ndarray:
        """Makes all commands IDLE. Returns which games' actors have just started, and so have lost them."""
        self.commands["op"] = channel.IDLE
        # After a reset, at least one seat no longer needs any.
        is_lost: np.ndarray = np.all(self._pool.policy_inputs.needs_reset.reshape(self.shape), axis=1)
        self.has_turn[is_lost] = False
        return is_lost

    def command_reset(self, games: np.ndarray, seeds: np.ndarray) -> None:
        """Restarts the flagged games. `seeds` has an entry for every game."""
        self.commands["op"][games, 0] = channel.RESET
        self.commands["seed"][:, 0] = seeds
        for array in (
            self.scores,
            self.lengths,
            self._took_part,
            self._earlier_scores,
            self._earlier_lengths,
        ):
            array[games] = 0
        self._infos[games] = np.nan

    def command_steps(
        self, seats: np.ndarray, act: ActFunction, inputs: PolicyInputs, *arguments: np.ndarray
    ) -> Decisions:
        """Has the flagged seats take the actions that `act` chooses from the inputs and the further `arguments`."""
        inputs.is_stepping = acting = seats.ravel()
        decisions = act(inputs, *arguments)
        self.commands["op"][seats] = channel.STEP
        self.commands["action"][seats] = decisions.action[acting]
        inputs.state[acting] = decisions.state[acting]
        self.has_turn[seats] = False
        return decisions

    def receive(self, players: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Takes one actor's rows, and returns the games that they are from."""
        at = games, _ = np.divmod(players, self.shape[1])
        self.has_turn[at] = ~rows["ended"]
        self.scores[at] = self._earlier_scores[at] + rows["score"]
        self.lengths[at] = self._earlier_lengths[at] + rows["length"]
        self._took_part[at] = True
        if rows["ended"].any():
            ended = np.divmod(players[rows["ended"]], self.shape[1])
            self._earlier_scores[ended] = self.scores[ended]
            self._earlier_lengths[ended] = self.lengths[ended]
            self._infos[ended] = rows["info"][rows["ended"]]
        return np.unique(games)

    def result(self, game: int, seats: np.ndarray) -> Result:
        """Returns the game's result so far for the flagged seats."""
        seats = seats & self._took_part[game]
        infos = [column[np.isfinite(column)] for column in self._infos[game, seats].T]
        return Result(
            score=float(self.scores[game, seats].sum() / max(seats.sum(), 1)),
            length=int(self.lengths[game, seats].sum()),
            info=[float(column.mean()) if len(column) else np.nan for column in infos],
        )
