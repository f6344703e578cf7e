"""What the steppers of single envs and of a vector env share: the rows, and the checks on what goes into them."""

import abc
import random
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.actors import channel
from hvd_rl.envs import atari
from hvd_rl.envs.environments import naming_the_env
from hvd_rl.envs.info_metrics import InfoMetrics
from hvd_rl.envs.masks import find_mask_reader, unread_mask_warning
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import action_spec, observation_spec, observation_warnings
from hvd_rl.envs.wrappers import methods_of, wrapper_warnings
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.spaces import Field, TaskSpec

FLOAT32_MAX = float(np.finfo(np.float32).max)
STEP_RESULT = "(observation, reward, terminated, truncated, info)"
# What an env with the interface of the old `gym` raises when it is reset.
_OLD_RESET_ERROR = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")


class Stepper(abc.ABC):
    """Executes commands on an actor's envs, and writes what they return as rows.

    It refuses anything that would be stored wrong, and gathers warnings about the rest. Throughout the steppers,
    `env` is an env's index within the actor, and `env_ids[env]` is its number in the job.
    """

    runs_ahead = False  # whether some envs step while others spend a call on a reset
    _space_prefix = ""  # of the attributes that hold one env's spaces
    _lengths: list[int] | np.ndarray  # of each env's episode so far

    def __init__(
        self,
        recipe: EnvRecipe,
        env_ids: Sequence[int],
        seed: int,
        heartbeat: Callable[[], None],
        envs: list[Any],
    ) -> None:
        """`envs` is a list of single envs, or holds one vector env. The first is reset, to see if it has masks."""
        self.env_ids = env_ids
        self.envs = envs
        self.info_metrics = InfoMetrics(recipe.info_metrics)
        self._recipe = recipe
        self._heartbeat = heartbeat
        self._last_truncated_length = 0
        self._given_warnings: set[str] = set()
        self._new_warnings: list[str] = []

        first_env = envs[0]
        is_atari = atari.find_games(first_env) is not None
        self.frame_stack = atari.FRAME_STACK if is_atari else 1
        with naming_the_env(recipe):
            observation_space = _required_space(first_env, f"{self._space_prefix}observation_space")
            observations = observation_spec(observation_space, recipe.ignore_keys)
            actions = action_spec(_required_space(first_env, f"{self._space_prefix}action_space"))
            observation = None
            info: dict[str, Any] = {}
            if recipe.wrappers or not is_atari:  # a bare Atari game has no mask, and its reset is slow
                observation, info = _first_reset(first_env, seed)

        may_have_mask = recipe.action_mask and not actions.low  # a Box has none
        self._read_mask = find_mask_reader(first_env, observation, info) if may_have_mask else None
        self._watch_for_unread_mask = may_have_mask and self._read_mask is None
        self.task = TaskSpec(observations, actions, masked=self._read_mask is not None)
        self._allocate_rows()

        self.warn(*observation_warnings(observation_space, recipe.ignore_keys))
        self.warn(*wrapper_warnings(first_env))
        self.warn(
            *atari.game_warnings(first_env, observations.fields, frame_stack_given=recipe.frame_stack_given)
        )
        self._warn_of_unread_mask("its info", info)
        self._warn_of_unread_mask("its observation", observation)
        self._warn_of_unread_mask("its methods", methods_of(first_env))

    def _allocate_rows(self) -> None:
        """Makes room for one answer, in which each env may have a row for a step and one for a reset."""
        dtype = channel.row_dtype(self.task, len(self._recipe.info_metrics))
        self._rows = np.zeros(2 * len(self.env_ids), dtype)
        self._row_count = 0
        self._columns = {name: self._rows[name] for name in dtype.names or ()}  # views of `_rows`
        fields = self.task.observation.fields
        self._observation_columns = [(field, self._columns[field.name]) for field in fields]

    @abc.abstractmethod
    def execute(self, commands: np.ndarray) -> np.ndarray:
        """Executes a command for each env, and returns a row for each step and reset. The next call reuses them."""

    def warn(self, *texts: str | None) -> None:
        """Adds the warnings that were not given before. None names an env's number, so all actors' are alike."""
        for text in texts:
            if text and text not in self._given_warnings:
                self._given_warnings.add(text)
                self._new_warnings.append(text)

    def new_warnings(self) -> list[str]:
        """Returns the warnings since the last call."""
        warnings = self._new_warnings
        self._new_warnings = []
        return warnings

    def _write_observation(self, env: int, row: int, observation: Any) -> None:
        """Copies one env's observation into a row at once, because an env may reuse its arrays."""
        try:
            leaves = self.task.observation.flatten(observation)
        except (InputError, ValueError) as error:
            raise self._env_error(env, str(error).rstrip(".")) from None
        for (field, column), leaf in zip(self._observation_columns, leaves, strict=True):
            fits = leaf.shape == field.shape and leaf.dtype == column.dtype
            column[row] = leaf if fits else self._convert(env, field, leaf)

    def _convert(
        self, env: int, field: Field, leaf: np.ndarray, batch_shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Returns the array in its field's shape and dtype. Raises a JobError where that would change its meaning."""
        shape = (*batch_shape, *field.shape)
        if leaf.squeeze().shape != tuple(size for size in shape if size != 1):
            raise self._env_error(env, f"{field.name} has shape {leaf.shape}, and its space says {shape}")
        if leaf.dtype.kind not in "biuf":
            raise self._env_error(env, f"{field.name} holds {leaf.dtype} values, not numbers")
        with np.errstate(all="ignore"):
            converted = leaf.astype(field.dtype)
        if converted.dtype.kind != "f" and not np.array_equal(converted, leaf):
            raise self._env_error(env, f"{field.name} holds values that its space's {field.dtype} cannot")
        return converted.reshape(shape)

    def _check_observations(self) -> None:
        """Raises a JobError for a written value that is not finite, or is outside its discrete space."""
        for field, column in self._observation_columns:
            values = column[: self._row_count].reshape(self._row_count, -1)
            if field.counts:
                valid = (values >= field.starts) & (values < np.add(field.starts, field.counts))
                problem = "outside its discrete space"
            elif values.dtype.kind == "f":
                valid = np.isfinite(values) if values.itemsize <= 4 else np.abs(values) <= FLOAT32_MAX
                problem = "not finite as a float32"
            else:
                continue
            if np.count_nonzero(valid) < valid.size:
                row, element = np.argwhere(~valid)[0]
                raise self._env_error(
                    int(self._columns["env"][row]),
                    f"{field.name}[{element}] is {values[row, element]}, which is {problem}",
                    step=int(self._columns["length"][row]),
                )

    def _warn_of_unread_mask(self, place: str, values: object) -> None:
        """Warns, once, if an env that is taken to have no mask seems to have one among `values`."""
        if not (self._watch_for_unread_mask and isinstance(values, Mapping)):
            return
        if warning := unread_mask_warning(place, values):
            self._watch_for_unread_mask = False
            self.warn(warning)

    def _note_truncation(self, length: int) -> None:
        """Warns of two early truncations at the same step: they show a limit inside the env, which we cannot lift."""
        limit = self._recipe.max_episode_steps
        if limit and length < limit and length == self._last_truncated_length:
            self.warn(
                f"env.max_episode_steps is {limit:,}, but the env itself truncates its episodes sooner. Raise its "
                "own limit too, through env.kwargs or the factory."
            )
        self._last_truncated_length = length

    def _env_error(self, env: int, problem: str, step: int | None = None) -> JobError:
        """Returns an error that names the env and the step, which by default is its episode's latest."""
        if step is None:
            step = self._lengths[env]
        return JobError(
            f"env {self.env_ids[env]} ({self._recipe.name}), step {step} of its episode: {problem}."
        )


def seed_global_generators(seed: int) -> None:
    """Seeds Python's and NumPy's global generators, for simulators that ignore the seed of `reset`."""
    random.seed(seed)
    np.random.seed(seed)


def raised_by_gymnasium(error: Exception) -> bool:
    """Returns whether the error comes from one of Gymnasium's wrappers, and not from the env inside it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__"))
    return module.startswith(("gymnasium.core", "gymnasium.wrappers"))


def _required_space(env: gym.Env, attribute: str) -> gym.Space:
    space = getattr(env, attribute, None)
    if space is None:
        raise InputError(f"the env has no {attribute}. Set it in its __init__.")
    return space


def _first_reset(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    """Returns the observation and the info. Raises an InputError for an env with the interface of the old `gym`."""
    old_interface = InputError("reset has to take seed= and options=, and return (observation, info).")
    try:
        result = env.reset(seed=seed)
    except (TypeError, ValueError) as error:
        wrapper_could_not_unpack = "unpack" in str(error) and raised_by_gymnasium(error)
        if wrapper_could_not_unpack or _OLD_RESET_ERROR.search(str(error)):
            raise old_interface from None
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise old_interface
    return result
