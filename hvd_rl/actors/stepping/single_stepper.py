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
from hvd_rl.envs.masks import MaskReader, legal_actions, mask_reader
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.wrappers import other_return, tally_rewards
from hvd_rl.specs.rows import MAX_DEPTH, NO_STEP, STEP, TERMINAL

_OLD_STEP_ERROR = "(expected 5, got 4)"  # what a wrapper raises around an env with the interface of `gym`


class SingleStepper(Stepper):
    def __init__(
        self, recipe: EnvRecipe, ids: Sequence[int], seed: int, alive: Callable[[], None], envs: list[gym.Env]
    ) -> None:
        super().__init__(recipe, ids, seed, alive, envs)
        self._scores, self._lengths = [0.0] * len(ids), [0] * len(ids)
        self._tallies = [tally_rewards(env) for env in envs]

    def _find_masks(self, observation: Any, info: dict[str, Any]) -> MaskReader | None:
        return mask_reader(self.envs[0], observation, info)

    def obey(self, orders: np.ndarray) -> np.ndarray:
        self._count = 0
        indices = orders["action"]
        own = self.task.action.own_values(indices)
        # The ellipsis keeps an action of shape () an array.
        actions = own.tolist() if self.task.action.discrete else [own[env, ...] for env in range(len(own))]
        for env, op in enumerate(orders["op"].tolist()):
            if op == channel.RESET:
                self._reset(env, int(orders["seed"][env]))
            elif op != channel.IDLE:
                self._columns["action"][self._count] = indices[env]
                if self._step(env, actions[env]) and op == channel.STEP:
                    self._reset(env, None)
        self._check_values()
        return self._rows[: self._count]

    def _reset(self, env: int, seed: int | None) -> None:
        if seed is not None:
            seed_global_generators(seed)
            self.envs[env].action_space.seed(seed)
        observation, info = self.envs[env].reset(seed=seed)
        self._scores[env], self._lengths[env] = 0.0, 0
        if tally := self._tallies[env]:
            tally.total = 0.0
        self._columns["action"][self._count] = 0
        self._write(env, observation, 0.0, NO_STEP, False, info)

    def _step(self, env: int, action: Any) -> bool:
        self._lengths[env] += 1
        try:
            result: Any = self.envs[env].step(action)
        except ValueError as error:
            if _OLD_STEP_ERROR not in str(error) or not raised_by_gymnasium(error):
                raise
            result = None
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise self._fault(env, f"step has to return {STEP_RESULT}") from None
        try:
            reward = float(reward) if isinstance(reward, int | float) else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise self._fault(env, f"the reward {reward!r} is not a number") from None
        if not abs(reward) <= FLOAT32_MAX:
            raise self._fault(env, f"the reward is {reward}, which is not finite as a float32")
        self._scores[env] += reward
        ended = bool(terminated or truncated)
        if ended and not terminated:
            self._check_time_limit(self._lengths[env])
        self._write(env, observation, reward, TERMINAL if terminated else STEP, ended, info)
        return ended

    def _write(self, env: int, observation: Any, reward: float, kind: int, ended: bool, info: Any) -> None:
        row, columns = self._count, self._columns
        self._write_observation(env, row, observation)
        columns["env"][row], columns["kind"][row], columns["ended"][row] = env, kind, ended
        columns["reward"][row], columns["score"][row] = reward, self._score(env)
        columns["length"][row], columns["depth"][row] = self._lengths[env], min(self._lengths[env], MAX_DEPTH)
        mask = self._read_mask(self.envs[env], observation, info) if self._read_mask else None
        try:
            if self._read_mask:
                columns["mask"][row] = legal_actions(mask, self.task.action, ended=ended)
            if ended:
                columns["info"][row] = self.info_metrics.read(info, self._lengths[env])
        except ValueError as error:
            raise self._fault(env, str(error).rstrip(".")) from None
        if self._lacks_mask and info:
            self._look_for_mask("the info of a later step", info)
        if ended:
            self.warn(*self.info_metrics.warnings(), other_return(info, self._score(env), self._scores[env]))
        self._count += 1
        self._alive()

    def _score(self, env: int) -> float:
        tally = self._tallies[env]
        return tally.total if tally and math.isfinite(tally.total) else self._scores[env]
