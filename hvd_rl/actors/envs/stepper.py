"""Steps an actor's envs and writes what they return into rows, refusing anything that would be stored wrong."""

import math
import random
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.envs.atari import FRAME_STACK, AtariGame, atari_warnings
from hvd_rl.actors.envs.environments import make_env
from hvd_rl.actors.envs.info_metrics import InfoMetrics
from hvd_rl.actors.envs.masks import legal_actions, mask_reader, unread_mask
from hvd_rl.actors.envs.recipe import EnvRecipe
from hvd_rl.actors.envs.space_reading import action_spec, observation_spec, observation_warnings
from hvd_rl.actors.envs.wrappers import methods_of, other_return, tally_rewards, wrapper_warnings
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.rows import MAX_DEPTH, NO_STEP, STEP, TERMINAL
from hvd_rl.specs.spaces import Field, TaskSpec

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_STEP_RESULT = "(observation, reward, terminated, truncated, info)"
_OLD_RESET = "reset has to take seed= and options=, and return (observation, info)"
# What a wrapper raises around an env with the interface of `gym`.
_OLD_RESET_ERROR = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")
_OLD_STEP_ERROR = "(expected 5, got 4)"


def seed_global_generators(seed: int) -> None:
    """For simulators that ignore the seed of `reset` and draw from these."""
    random.seed(seed)
    np.random.seed(seed)


def _space(env: gym.Env, name: str) -> Any:
    if (space := getattr(env, name, None)) is None:
        raise InputError(f"the env has no {name}. Set it in its __init__.")
    return space


def _first_reset(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(seed=seed)
    except (TypeError, ValueError) as error:
        if not (
            _OLD_RESET_ERROR.search(str(error)) or ("unpack" in str(error) and _raised_by_gymnasium(error))
        ):
            raise
        result = None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(f"{_OLD_RESET}.")
    return result


def _raised_by_gymnasium(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(("gymnasium.core", "gymnasium.wrappers"))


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
            seen = observation_spec(_space(first, "observation_space"), recipe.ignore_keys)
            action = action_spec(_space(first, "action_space"))
            observation, info = _first_reset(first, seed)
        except InputError as error:
            raise InputError(f"{recipe.key}: {recipe.name}: {error}") from None
        wants_mask = recipe.action_mask and not action.low
        self._read_mask = mask_reader(first, observation, info) if wants_mask else None
        self._lacks_mask = wants_mask and not self._read_mask
        self.task = TaskSpec(seen, action, masked=self._read_mask is not None)
        self.frame_stack = FRAME_STACK if isinstance(first.unwrapped, AtariGame) else 1
        self._rows = np.zeros(2 * len(ids), channel.report_dtype(self.task, len(recipe.info_metrics)))
        self._columns = {name: self._rows[name] for name in self._rows.dtype.names or ()}
        self._fields = [(field, self._columns[field.name]) for field in self.task.observation.fields]
        self._scores, self._lengths = [0.0] * len(ids), [0] * len(ids)
        self._count, self._truncated_at = 0, 0
        self.info_metrics = InfoMetrics(recipe.info_metrics)
        self._warned: set[str] = set()
        self._warnings: list[str] = []
        self.warn(
            *observation_warnings(first.observation_space, recipe.ignore_keys), *wrapper_warnings(first)
        )
        self.warn(*atari_warnings(first, seen.fields, frame_stack_given=recipe.frame_stack_given))
        self._look_for_mask("its info", info)
        self._look_for_mask("its observation", observation)
        self._look_for_mask("its methods", methods_of(first))
        self._tallies = [tally_rewards(env) for env in self.envs]

    def warn(self, *texts: str | None) -> None:
        for text in texts:
            if text and text not in self._warned:
                self._warned.add(text)
                self._warnings.append(text)

    def new_warnings(self) -> list[str]:
        """Each is given once. None names an env's number, so that those of all actors are alike."""
        warnings, self._warnings = self._warnings, []
        return warnings

    def obey(self, orders: np.ndarray) -> np.ndarray:
        """One row for each step and each reset. The next call reuses the array."""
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
            if _OLD_STEP_ERROR not in str(error) or not _raised_by_gymnasium(error):
                raise
            result = None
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
        if ended and not terminated:
            self._check_time_limit(self._lengths[env])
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

    def _score(self, env: int) -> float:
        tally = self._tallies[env]
        return tally.total if tally and math.isfinite(tally.total) else self._scores[env]

    def _look_for_mask(self, place: str, values: Any) -> None:
        if self._lacks_mask and isinstance(values, Mapping) and (warning := unread_mask(place, values)):
            self._lacks_mask = False
            self.warn(warning)

    def _check_time_limit(self, length: int) -> None:
        """Two episodes cut at the same step show a limit inside the env, which cannot be lifted from outside."""
        limit = self._recipe.max_episode_steps
        if limit and self._truncated_at == length < limit:
            self.warn(
                f"env.max_episode_steps is {limit:,}, but the env itself truncates its episodes sooner. Raise its "
                "own limit too, through env.kwargs or the factory."
            )
        self._truncated_at = length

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
