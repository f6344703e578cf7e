"""Steps an actor's envs one by one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import (
    FLOAT32_MAX,
    STEP_RESULT,
    Stepper,
    raised_by_gymnasium,
    seed_global_generators,
)
from hvd_rl.envs.masks import legal_actions
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.wrappers import attach_reward_recorder, stated_return_warning
from hvd_rl.specs.rows import MAX_DEPTH, NO_STEP, STEP, TERMINAL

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
        self._reward_sums = [0.0] * len(env_ids)  # of the rewards as they are stored
        self._reward_recorders = [attach_reward_recorder(env) for env in envs]

    def execute(self, commands: np.ndarray) -> np.ndarray:
        self._row_count = 0
        stored_actions = commands["action"]
        action_batch = self.task.action.env_values(stored_actions)
        if self.task.action.discrete:
            env_actions = action_batch.tolist()
        else:  # the ellipsis keeps an action of shape () an array
            env_actions = [action_batch[env, ...] for env in range(len(action_batch))]
        for env, op in enumerate(commands["op"].tolist()):
            if op == channel.RESET:
                self._reset(env, int(commands["seed"][env]))
            elif op != channel.IDLE:
                self._columns["action"][self._row_count] = stored_actions[env]
                ended = self._step(env, env_actions[env])
                if ended and op == channel.STEP:
                    self._reset(env, seed=None)
        self._check_observations()
        return self._rows[: self._row_count]

    def _reset(self, env: int, seed: int | None) -> None:
        if seed is not None:
            seed_global_generators(seed)
            self.envs[env].action_space.seed(seed)
        observation, info = self.envs[env].reset(seed=seed)
        self._reward_sums[env] = 0.0
        self._lengths[env] = 0
        if recorder := self._reward_recorders[env]:
            recorder.total = 0.0
        self._columns["action"][self._row_count] = 0
        self._write_row(env, observation, info, reward=0.0, kind=NO_STEP, ended=False)

    def _step(self, env: int, action: Any) -> bool:
        """Steps one env and writes its row. Returns whether the episode has ended."""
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
            raise self._env_error(env, f"the reward {reward!r} is not a number") from None
        if not abs(reward) <= FLOAT32_MAX:  # also true of NaN
            raise self._env_error(env, f"the reward is {reward}, which is not finite as a float32")
        self._reward_sums[env] += reward
        ended = bool(terminated or truncated)
        if ended and not terminated:
            self._note_truncation(self._lengths[env])
        self._write_row(env, observation, info, reward, TERMINAL if terminated else STEP, ended)
        return ended

    def _write_row(
        self, env: int, observation: Any, info: Any, reward: float, kind: int, ended: bool
    ) -> None:
        """Completes the next row, whose action the caller has written."""
        row = self._row_count
        columns = self._columns
        length = self._lengths[env]
        score = self._score(env)
        self._write_observation(env, row, observation)
        columns["env"][row] = env
        columns["kind"][row] = kind
        columns["ended"][row] = ended
        columns["reward"][row] = reward
        columns["score"][row] = score
        columns["length"][row] = length
        columns["depth"][row] = min(length, MAX_DEPTH)

        # This may call the env, whose own ValueError must not be caught below.
        mask = self._read_mask(self.envs[env], observation, info) if self._read_mask else None
        try:
            if self._read_mask:
                columns["mask"][row] = legal_actions(mask, self.task.action, ended=ended)
            if ended:
                columns["info"][row] = self.info_metrics.read(info, length)
        except ValueError as error:
            raise self._env_error(env, str(error).rstrip(".")) from None

        if self._watch_for_unread_mask and info:
            self._warn_of_unread_mask("the info of a later step", info)
        if ended:
            self.warn(
                *self.info_metrics.warnings(), stated_return_warning(info, score, self._reward_sums[env])
            )
        self._row_count += 1
        self._heartbeat()

    def _score(self, env: int) -> float:
        """Returns the episode's return so far as it is reported, which may be counted beneath some wrappers."""
        recorder = self._reward_recorders[env]
        if recorder and math.isfinite(recorder.total):
            return recorder.total
        return self._reward_sums[env]
