"""Steps an actor's envs one by one."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import STEP_RESULT, Stepper, raised_by_gymnasium, seed_global_generators
from hvd_rl.envs.environments import STEPS_MANY_AT_ONCE, make_env
from hvd_rl.envs.lives import Game
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.wrappers import attach_reward_recorder
from hvd_rl.specs.rows import FLOAT32_MAX, MAX_DEPTH, NO_STEP, STEP, TERMINAL

_OLD_STEP_ERROR = (
    "(expected 5, got 4)"  # what a wrapper raises around an env with the interface of the old `gym`
)


class SingleStepper(Stepper):
    """A stepper whose envs each follow their own command."""

    def __init__(
        self,
        recipe: EnvRecipe,
        env_ids: Sequence[int],
        seed: int,
        heartbeat: Callable[[], None],
        envs: list[gym.Env],
    ) -> None:
        super().__init__(recipe, env_ids, seed, heartbeat, envs)
        self._lengths = [0] * len(env_ids)
        self._seed = seed
        self._game_lengths = [0] * len(env_ids)
        self._reward_sums = [0.0] * len(env_ids)  # of the game's rewards as they are stored
        self._reward_recorders = [attach_reward_recorder(env) for env in envs]
        self._games = [Game(env) for env in envs]

    def execute(self, commands: np.ndarray) -> np.ndarray:
        self._row_count = 0
        stored_actions = commands["action"]
        env_actions = self.task.action.each_env_value(stored_actions)
        for env, op in enumerate(commands["op"].tolist()):
            if op == channel.RESET:
                self._start_game(env, int(commands["seed"][env]))
            elif op != channel.IDLE:
                self._columns["action"][self._row_count] = stored_actions[env]
                self._step(env, env_actions[env], starts_next_game=op == channel.STEP)
        self._check_rows()
        return self._rows[: self._row_count]

    def _reset(self, env: int, seed: int | None, *, may_go_on: bool) -> tuple[Any, Any, bool]:
        """Returns the observation, the info, and whether the env has gone on with its game."""
        if seed is not None:
            seed_global_generators(seed)
            self.envs[env].action_space.seed(seed)
        game = self._games[env]
        game.before_reset()
        observation, info = self.envs[env].reset(seed=seed)
        return observation, info, game.note_reset(info, may_go_on=may_go_on)

    def _start_game(self, env: int, seed: int | None) -> None:
        observation, info, went_on = self._reset(env, seed, may_go_on=False)
        if went_on:  # a game was cut short, and the env resets only those that are over
            self._remake(env)
            if seed is None:
                seed = int(np.random.randint(2**31))
            observation, info, _ = self._reset(env, seed, may_go_on=False)
        self._write_first_row(env, observation, info, new_game=True)

    def _remake(self, env: int) -> None:
        self.envs[env].close()
        remade = make_env(self._recipe, self.env_ids[env], self._seed)
        had_lives = self._games[env].has_lives
        self._reward_recorders[env] = attach_reward_recorder(remade)
        self._games[env] = Game(remade)
        self._games[env].has_lives = had_lives
        self.envs[env] = self.wrap_remade_env(remade)

    def _write_first_row(self, env: int, observation: Any, info: Any, *, new_game: bool) -> None:
        self._lengths[env] = 0
        if new_game:
            self._game_lengths[env] = 0
            self._reward_sums[env] = 0.0
            if recorder := self._reward_recorders[env]:
                recorder.total = 0.0
        self._columns["action"][self._row_count] = 0
        self._write_row(env, observation, info, reward=0.0, kind=NO_STEP, ended=False)

    def _step(self, env: int, action: Any, *, starts_next_game: bool) -> None:
        """Steps one env and writes its row, and the first row of the next episode if that is due."""
        observation, reward, terminated, truncated, info = self._checked_step(env, action)
        self._reward_sums[env] += reward
        ended = terminated or truncated
        if ended and not terminated:
            self._note_truncation(self._lengths[env])
        try:
            self._games[env].note_step(info, ended=ended)
        except ValueError as error:
            raise self._refusal(str(error)) from None
        self._write_row(env, observation, info, reward, TERMINAL if terminated else STEP, ended)
        if ended:
            self._end_episode(env, info, terminated=terminated, starts_next_game=starts_next_game)

    def _end_episode(self, env: int, last_info: Any, *, terminated: bool, starts_next_game: bool) -> None:
        """Goes on with the env's next life, if it has one. Only a reset can show that."""
        last_row = self._row_count - 1
        game = self._games[env]
        if not (game.may_go_on(terminated=terminated) and (starts_next_game or game.has_lives is not False)):
            self._finish_game(env, last_row, last_info)
            if starts_next_game:
                self._start_game(env, seed=None)
            return
        last_info = copy.copy(last_info)  # an env may reuse it
        observation, info, went_on = self._reset(env, seed=None, may_go_on=True)
        if went_on:
            self._columns["ended"][last_row] = False
        else:
            self._finish_game(env, last_row, last_info)
        if went_on or starts_next_game:
            self._write_first_row(env, observation, info, new_game=not went_on)

    def _checked_step(self, env: int, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self._game_lengths[env] += 1
        self._lengths[env] += 1
        try:
            result = self.envs[env].step(action)
        except ValueError as error:
            if _OLD_STEP_ERROR in str(error) and raised_by_gymnasium(error):
                raise self._env_error(env, f"step has to return {STEP_RESULT}") from None
            raise
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise self._env_error(env, f"step has to return {STEP_RESULT}") from None
        try:
            reward = float(reward) if isinstance(reward, int | float) else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            cure = f". {STEPS_MANY_AT_ONCE.rstrip('.')}" if np.ndim(terminated) else ""
            raise self._env_error(env, f"the reward {reward!r} is not a number{cure}") from None
        if not abs(reward) <= FLOAT32_MAX:  # also true of NaN
            raise self._env_error(env, f"the reward is {reward}, which is not finite as a float32")
        return observation, reward, bool(terminated), bool(truncated), info

    def _write_row(
        self, env: int, observation: Any, info: Any, reward: float, kind: int, ended: bool
    ) -> None:
        """Completes the next row, whose action the caller has written."""
        row = self._row_count
        columns = self._columns
        self._write_observation(env, row, observation)
        columns["env"][row] = env
        columns["kind"][row] = kind
        columns["ended"][row] = ended
        columns["reward"][row] = reward
        columns["score"][row] = self._score(env)
        columns["length"][row] = self._game_lengths[env]
        columns["depth"][row] = min(self._lengths[env], MAX_DEPTH)
        self._write_mask(env, row, self.envs[env], observation, info, ended=ended)
        self._row_count += 1
        self._heartbeat()

    def _score(self, env: int) -> float:
        """Returns the game's return so far as it is reported, which may be counted beneath some wrappers."""
        recorder = self._reward_recorders[env]
        if recorder and math.isfinite(recorder.total):
            return recorder.total
        return self._reward_sums[env]
