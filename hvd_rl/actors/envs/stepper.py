"""Steps an actor's envs and writes what they return into rows, refusing anything that would be stored wrong."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.envs.atari import FRAME_STACK, AtariGame
from hvd_rl.actors.envs.environments import make_env
from hvd_rl.actors.envs.recipe import EnvRecipe
from hvd_rl.actors.envs.space_reading import action_spec, mask_reader, observation_spec
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.rows import MAX_DEPTH, NO_STEP, STEP, TERMINAL
from hvd_rl.specs.spaces import Field, TaskSpec

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_STEP_RESULT = "(observation, reward, terminated, truncated, info)"


def seed_global_generators(seed: int) -> None:
    """For simulators that ignore the seed of `reset` and draw from these."""
    random.seed(seed)
    np.random.seed(seed)


class Stepper:
    def __init__(self, recipe: EnvRecipe, ids: Sequence[int], seed: int, alive: Callable[[], None]) -> None:
        seed_global_generators(seed)
        self._recipe, self._ids, self._alive = recipe, ids, alive
        self.envs = []
        for index in ids:
            self.envs.append(make_env(recipe, index))
            alive()
        first = self.envs[0]
        try:
            specs = observation_spec(first.observation_space), action_spec(first.action_space)
        except InputError as error:
            raise InputError(f"{recipe.key}: {recipe.name}: {error}") from None
        result = first.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(f"{recipe.key}: {recipe.name}: reset has to return (observation, info).")
        self._read_mask = mask_reader(first, *result) if recipe.action_mask else None
        self.task = TaskSpec(*specs, masked=self._read_mask is not None)
        self.frame_stack = FRAME_STACK if isinstance(first.unwrapped, AtariGame) else 1
        self._rows = np.zeros(2 * len(ids), channel.report_dtype(self.task, len(recipe.info_metrics)))
        self._columns = {name: self._rows[name] for name in self._rows.dtype.names or ()}
        self._fields = [(field, self._columns[field.name]) for field in self.task.observation.fields]
        self._scores, self._lengths = [0.0] * len(ids), [0] * len(ids)
        self._count = 0

    def obey(self, orders: np.ndarray) -> np.ndarray:
        """One row for each step and each reset. The next call reuses the array."""
        self._count = 0
        indices = orders["action"]
        own = self.task.action.own_values(indices)
        actions = own.tolist() if self.task.action.discrete else own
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
        self._columns["action"][self._count] = 0
        self._write(env, observation, 0.0, NO_STEP, False, info)

    def _step(self, env: int, action: Any) -> bool:
        result = self.envs[env].step(action)
        self._lengths[env] += 1
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise self._fault(env, f"step has to return {_STEP_RESULT}") from None
        try:
            reward = float(reward) if isinstance(reward, int | float) else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise self._fault(env, f"the reward {reward!r} is not a number") from None
        if not abs(reward) <= _FLOAT32_MAX:
            raise self._fault(env, f"the reward is {reward}, which is not finite as a float32")
        self._scores[env] += reward
        ended = bool(terminated or truncated)
        self._write(env, observation, reward, TERMINAL if terminated else STEP, ended, info)
        return ended

    def _write(self, env: int, observation: Any, reward: float, kind: int, ended: bool, info: Any) -> None:
        """Copies at once, because an env may reuse its arrays."""
        row, columns = self._count, self._columns
        try:
            leaves = self.task.observation.flatten(observation)
        except (InputError, ValueError) as error:
            raise self._fault(env, str(error).rstrip(".")) from None
        for (field, column), leaf in zip(self._fields, leaves, strict=True):
            exact = leaf.shape == field.shape and leaf.dtype == column.dtype
            column[row] = leaf if exact else self._convert(env, field, leaf)
        if self._read_mask:
            columns["mask"][row] = self._mask(env, self._read_mask(self.envs[env], observation, info), ended)
        columns["env"][row], columns["kind"][row], columns["ended"][row] = env, kind, ended
        columns["reward"][row], columns["score"][row] = reward, self._scores[env]
        columns["length"][row], columns["depth"][row] = self._lengths[env], min(self._lengths[env], MAX_DEPTH)
        if ended:
            columns["info"][row] = [self._info_value(env, info, key) for key in self._recipe.info_metrics]
        self._count += 1
        self._alive()

    def _convert(self, env: int, field: Field, leaf: np.ndarray) -> np.ndarray:
        if leaf.squeeze().shape != tuple(size for size in field.shape if size != 1):
            raise self._fault(env, f"{field.name} has shape {leaf.shape}, and its space says {field.shape}")
        if leaf.dtype.kind not in "biuf":
            raise self._fault(env, f"{field.name} holds {leaf.dtype} values, not numbers")
        with np.errstate(all="ignore"):
            cast = leaf.astype(field.dtype)
        if cast.dtype.kind != "f" and not np.array_equal(cast, leaf):
            raise self._fault(env, f"{field.name} holds values that its space's {field.dtype} cannot")
        return cast.reshape(field.shape)

    def _mask(self, env: int, mask: Any, ended: bool) -> np.ndarray:
        action = self.task.action
        if mask is None and ended:
            return np.ones(action.count, bool)
        if mask is None:
            raise self._fault(env, "the action mask is missing, though reset gave one")
        legal = (
            np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        )
        if len(legal) != action.count or not ((legal == 0) | (legal == 1)).all():
            raise self._fault(env, f"the action mask {legal} should be {action.count} values, each 0 or 1")
        groups = np.cumsum([0, *action.counts[:-1]])
        if not ended and not np.logical_or.reduceat(legal != 0, groups).all():
            raise self._fault(env, "the action mask allows no action, though the episode goes on")
        return legal != 0

    def _info_value(self, env: int, info: Any, key: str) -> float:
        try:
            return float(np.asarray(info.get(key, np.nan)).item())
        except (TypeError, ValueError):
            raise self._fault(env, f"info[{key!r}], which env.info_metrics names, is not a number") from None

    def _check_values(self) -> None:
        for field, column in self._fields:
            values = column[: self._count].reshape(self._count, -1)
            if field.counts:
                good = (values >= field.starts) & (values < np.add(field.starts, field.counts))
                problem = "outside its discrete space"
            elif values.dtype.kind == "f":
                good, problem = np.abs(values) <= np.float32(_FLOAT32_MAX), "not finite as a float32"
            else:
                continue
            if not good.all():
                row, element = np.argwhere(~good)[0]
                what = f"{field.name}[{element}] is {values[row, element]}, which is {problem}"
                raise self._fault(int(self._columns["env"][row]), what, int(self._columns["length"][row]))

    def _fault(self, env: int, what: str, step: int | None = None) -> JobError:
        step = self._lengths[env] if step is None else step
        return JobError(f"env {self._ids[env]} ({self._recipe.name}), step {step} of its episode: {what}.")
