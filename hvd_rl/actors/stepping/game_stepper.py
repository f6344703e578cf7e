"""Steps an actor's games. Each seat of each game has the commands and the rows that a single env would have."""

from collections.abc import Callable, Sequence
from typing import cast

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import Stepper, seed_global_generators
from hvd_rl.envs.environments import naming_the_env
from hvd_rl.envs.games import Game, Turn
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import JobError
from hvd_rl.specs.rows import MAX_DEPTH, NO_STEP, STEP, TERMINAL


class GameStepper(Stepper):
    """A stepper in which `env` counts seats, game by game. `envs` are the games, perhaps inside wrappers.

    A game steps when the seats whose turn it is are told to, and restarts only when its first seat gets a RESET. Its
    answer has a row for each `Turn`.
    """

    def __init__(
        self,
        recipe: EnvRecipe,
        game_ids: Sequence[int],
        seed: int,
        heartbeat: Callable[[], None],
        envs: list[gym.Env],
    ) -> None:
        self._games = [cast(Game, env.unwrapped) for env in envs]
        self._seats = tuple(map(str, self._games[0].agents))
        env_ids = [game_id for game_id in game_ids for _ in self._seats]
        self._lengths = [0] * len(env_ids)
        super().__init__(recipe, env_ids, seed, heartbeat, envs)
        self._states_returns = False
        if any(game.agents != self._games[0].agents for game in self._games):
            raise self._refusal("its envs differ in their possible_agents.")
        self._stored_actions = np.zeros(len(env_ids), self._rows.dtype["action"])  # each seat's latest
        self._write_observation(
            0, 0, next(turn for turn in self._games[0].turns if not turn.ended).observation
        )
        self._filler = self._rows[0].copy()

    def execute(self, commands: np.ndarray) -> np.ndarray:
        self._row_count = 0
        seat_count = len(self._seats)
        acting = (commands["op"] == channel.STEP).nonzero()[0]
        self._stored_actions[acting] = commands["action"][acting]
        actions_by_game: dict[int, dict[int, object]] = {}
        for env, action in zip(
            acting.tolist(), self.task.action.each_env_value(commands["action"][acting]), strict=True
        ):
            index, seat = divmod(env, seat_count)
            actions_by_game.setdefault(index, {})[seat] = action
        for index, op in enumerate(commands["op"][::seat_count].tolist()):
            with naming_the_env(self._recipe):
                if op == channel.RESET:
                    self._reset(index, int(commands["seed"][index * seat_count]))
                elif index in actions_by_game:
                    self.envs[index].step(actions_by_game[index])
                else:
                    continue
            for turn in self._games[index].turns:
                self._write_turn(index, turn)
            self._heartbeat()
        self._check_rows()
        return self._rows[: self._row_count]

    def _reset(self, index: int, seed: int) -> None:
        if seed == channel.NO_SEED:
            self.envs[index].reset()
        else:
            seed_global_generators(seed)
            self.envs[index].reset(seed=seed)

    def _write_turn(self, index: int, turn: Turn) -> None:
        env = index * len(self._seats) + turn.seat
        row = self._row_count
        columns = self._columns
        self._lengths[env] = turn.depth
        if turn.is_learned or not turn.ended:
            self._write_observation(env, row, turn.observation)
            self._write_mask(env, row, self._games[index], turn.observation, turn.info, ended=turn.ended)
        else:  # Nobody reads its observation, which the env may not even have.
            self._rows[row] = self._filler
        columns["env"][row] = env
        columns["kind"][row] = (TERMINAL if turn.terminated else STEP) if turn.depth else NO_STEP
        columns["action"][row] = self._stored_actions[env] if turn.depth else 0
        columns["is_learned"][row] = turn.is_learned
        columns["ended"][row] = turn.ended
        columns["reward"][row] = turn.reward
        columns["score"][row] = turn.score
        columns["length"][row] = turn.depth
        columns["depth"][row] = min(turn.depth, MAX_DEPTH)
        if turn.ended:
            self._finish_game(env, row, turn.info)
        self._row_count += 1

    def _env_error(self, env: int, problem: str, step: int | None = None) -> JobError:
        return super()._env_error(env, f"{self._seats[env % len(self._seats)]}: {problem}", step)
