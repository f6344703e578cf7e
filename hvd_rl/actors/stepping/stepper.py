"""What stepping single envs and a vector env share: the rows, and refusing anything that would be stored wrong."""

import abc
import random
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.envs.atari import FRAME_STACK, atari_games, atari_warnings
from hvd_rl.envs.environments import blaming
from hvd_rl.envs.info_metrics import InfoMetrics
from hvd_rl.envs.masks import unread_mask
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import action_spec, observation_spec, observation_warnings
from hvd_rl.envs.wrappers import methods_of, wrapper_warnings
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.spaces import Field, TaskSpec

FLOAT32_MAX = float(np.finfo(np.float32).max)
STEP_RESULT = "(observation, reward, terminated, truncated, info)"
_OLD_RESET = "reset has to take seed= and options=, and return (observation, info)"
# What a wrapper raises around an env with the interface of `gym`.
_OLD_RESET_ERROR = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")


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
            _OLD_RESET_ERROR.search(str(error)) or ("unpack" in str(error) and raised_by_gymnasium(error))
        ):
            raise
        result = None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(f"{_OLD_RESET}.")
    return result


def raised_by_gymnasium(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(("gymnasium.core", "gymnasium.wrappers"))


class Stepper(abc.ABC):
    _lengths: Any  # of each env's episode so far
    _space_prefix = ""
    runs_ahead = False  # some envs step while others spend a call on a reset

    def __init__(
        self, recipe: EnvRecipe, ids: Sequence[int], seed: int, alive: Callable[[], None], envs: list[Any]
    ) -> None:
        self._recipe, self.ids, self._alive, self.envs = recipe, ids, alive, envs
        first = envs[0]
        with blaming(recipe):
            space = _space(first, f"{self._space_prefix}observation_space")
            seen = observation_spec(space, recipe.ignore_keys)
            action = action_spec(_space(first, f"{self._space_prefix}action_space"))
            # A game has nothing to show in a reset, and its reset is slow.
            observation, info = (
                _first_reset(first, seed) if recipe.wrappers or not atari_games(first) else (None, {})
            )
        wants_mask = recipe.action_mask and not action.low
        self._read_mask = self._find_masks(observation, info) if wants_mask else None
        self._lacks_mask = wants_mask and not self._read_mask
        self.task = TaskSpec(seen, action, masked=self._read_mask is not None)
        self.frame_stack = FRAME_STACK if atari_games(first) else 1
        self._rows = np.zeros(2 * len(ids), channel.report_dtype(self.task, len(recipe.info_metrics)))
        self._columns = {name: self._rows[name] for name in self._rows.dtype.names or ()}
        self._fields = [(field, self._columns[field.name]) for field in self.task.observation.fields]
        self._count, self._truncated_at = 0, 0
        self.info_metrics = InfoMetrics(recipe.info_metrics)
        self._warned: set[str] = set()
        self._warnings: list[str] = []
        self.warn(*observation_warnings(space, recipe.ignore_keys), *wrapper_warnings(first))
        self.warn(*atari_warnings(first, seen.fields, frame_stack_given=recipe.frame_stack_given))
        self._look_for_mask("its info", info)
        self._look_for_mask("its observation", observation)
        self._look_for_mask("its methods", methods_of(first))

    def warn(self, *texts: str | None) -> None:
        for text in texts:
            if text and text not in self._warned:
                self._warned.add(text)
                self._warnings.append(text)

    def new_warnings(self) -> list[str]:
        """Each is given once. None names an env's number, so that those of all actors are alike."""
        warnings, self._warnings = self._warnings, []
        return warnings

    @abc.abstractmethod
    def obey(self, orders: np.ndarray) -> np.ndarray:
        """One row for each step and each reset. The next call reuses the array."""

    @abc.abstractmethod
    def _find_masks(self, observation: Any, info: dict[str, Any]) -> Any:
        """A function that reads legal actions, if the first reset shows that there are any."""

    def _write_observation(self, env: int, row: int, observation: Any) -> None:
        """Copies at once, because an env may reuse its arrays."""
        try:
            leaves = self.task.observation.flatten(observation)
        except (InputError, ValueError) as error:
            raise self._fault(env, str(error).rstrip(".")) from None
        for (field, column), leaf in zip(self._fields, leaves, strict=True):
            exact = leaf.shape == field.shape and leaf.dtype == column.dtype
            column[row] = leaf if exact else self._convert(env, field, leaf)

    def _convert(self, env: int, field: Field, leaf: np.ndarray, batch: tuple[int, ...] = ()) -> np.ndarray:
        shape = (*batch, *field.shape)
        if leaf.squeeze().shape != tuple(size for size in shape if size != 1):
            raise self._fault(env, f"{field.name} has shape {leaf.shape}, and its space says {shape}")
        if leaf.dtype.kind not in "biuf":
            raise self._fault(env, f"{field.name} holds {leaf.dtype} values, not numbers")
        with np.errstate(all="ignore"):
            cast = leaf.astype(field.dtype)
        if cast.dtype.kind != "f" and not np.array_equal(cast, leaf):
            raise self._fault(env, f"{field.name} holds values that its space's {field.dtype} cannot")
        return cast.reshape(shape)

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
                good = np.isfinite(values) if values.itemsize <= 4 else np.abs(values) <= FLOAT32_MAX
                problem = "not finite as a float32"
            else:
                continue
            if np.count_nonzero(good) < good.size:
                row, element = np.argwhere(~good)[0]
                what = f"{field.name}[{element}] is {values[row, element]}, which is {problem}"
                raise self._fault(int(self._columns["env"][row]), what, int(self._columns["length"][row]))

    def _fault(self, env: int, what: str, step: int | None = None) -> JobError:
        step = self._lengths[env] if step is None else step
        return JobError(f"env {self.ids[env]} ({self._recipe.name}), step {step} of its episode: {what}.")
