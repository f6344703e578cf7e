"""What the steppers of single envs and of a vector env share: the rows, and the checks on what goes into them."""

import abc
import functools
import math
import operator
import random
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.magnitudes import LARGEST_OBSERVATION, LARGEST_REWARD, Magnitudes
from hvd_rl.actors.stepping.precision import Precision
from hvd_rl.envs import action_spaces, atari, masks, space_reading, vectors
from hvd_rl.envs.environments import STEPS_MANY_AT_ONCE, naming_the_env
from hvd_rl.envs.info_metrics import InfoMetrics
from hvd_rl.envs.lives import SCORES_OF_LIVES
from hvd_rl.envs.objections import Objection
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.running_statistics import known_normalisers
from hvd_rl.envs.wrappers import changed_reward_warnings, layers, stated_total, trusts_stated_returns
from hvd_rl.errors import InputError, JobError
from hvd_rl.specs.rows import TERMINAL
from hvd_rl.specs.spaces import Field, ObservationSpec, TaskSpec

_RESETS_TO_SETTLE = 4  # after which an action space that the first reset has changed counts as fixed
STEP_RESULT = "(observation, reward, terminated, truncated, info)"
# What an env with the interface of the old `gym` raises when it is reset.
_OLD_RESET_ERROR = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")


class Stepper(abc.ABC):
    """Executes commands on an actor's envs, and writes what they return as rows.

    It refuses anything that would be stored wrong. What it finds before it `has_started` becomes `objections`, on
    which the rank decides. Throughout the steppers, `env` is an env's index within the actor, and `env_ids[env]` is
    its number in the job.

    A row's `ended`, `score` and `length` are those of the game, where episodes are only its lives.
    """

    runs_ahead = False  # whether some envs step while others spend a call on a reset
    _space_prefix = ""  # of the attributes that hold one env's spaces
    _seats: tuple[str, ...] = ()  # of a game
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
        self.objections: list[Objection] = []
        self.has_started = False
        self.wrap_remade_env: Callable[[gym.Env], gym.Env] = lambda env: env
        self._recipe = recipe
        self._heartbeat = heartbeat
        self._last_truncated_length = 0
        self._given_warnings: set[str] = set()
        self._new_warnings: list[str] = []

        first_env = envs[0]
        with naming_the_env(recipe):
            observation_space = _required_space(first_env, f"{self._space_prefix}observation_space")
            observation, info = self._read_task(first_env, observation_space, seed)
        fields = self.task.observation.fields
        self.frame_stack = atari.usual_frame_stack(first_env, fields)
        self._allocate_rows()
        self._reward_magnitudes = Magnitudes(1, LARGEST_REWARD)
        self._observation_magnitudes = {
            field.name: Magnitudes(
                math.prod(field.shape),
                LARGEST_OBSERVATION,
                space_reading.field_bounds(field, observation_space),
            )
            for field in fields
            if not field.counts and (field.dtype.startswith("float") or field.dtype.endswith("64"))
        }
        self._precisions = {field.name: Precision(field.name) for field in fields if recipe.checks_precision}
        # By path, the values of the text that is left out. Text that never varies tells the policy nothing.
        self._texts: dict[space_reading.SpacePath, set[str]] = {
            path: set() for path in space_reading.unseen_text(observation_space, recipe.ignore_keys)
        }
        self._states_returns = trusts_stated_returns(first_env)
        # For each env, whether its last game terminated without a stated return.
        self._ended_unstated = np.zeros(len(env_ids), bool)

        self.warn(*(field.layout_warning for field in fields), *changed_reward_warnings(first_env))
        self._inspect(first_env, observation_space, observation, info)

    def _read_task(self, env: Any, observation_space: gym.Space, seed: int) -> tuple[Any, dict[str, Any]]:
        """Sets `task` and where masks come from. Returns what the first reset gave."""
        recipe = self._recipe
        observations = space_reading.observation_spec(observation_space, recipe.ignore_keys)
        self._fix_action_space(_required_space(env, f"{self._space_prefix}action_space"))
        actions = space_reading.action_spec(action_spaces.usable_action_space(env, recipe.action_bounds))
        observation = None
        info: dict[str, Any] = {}
        # A bare Atari game has no mask, and its reset is slow.
        if recipe.wrappers or not atari.find_games(env):
            observation, info = _first_reset(env, seed)
            if not isinstance(env, VectorEnv):
                _require_one_observation(observations.fields, observation)

        may_have_mask = bool(recipe.action_mask) and not actions.continuous
        self._mask = (
            masks.find_mask_source(env, observation, info, recipe.mask_name) if may_have_mask else None
        )
        self._watch_for_unread_mask = may_have_mask and self._mask is None

        space = action_spaces.stated_action_space(env)
        is_covered_by_mask = self._mask and action_spaces.offered_actions(space, actions) is not None
        if action_spaces.fingerprint(space) != self._action_fingerprint and not is_covered_by_mask:
            self._settle_action_space(env, seed)
            actions = space_reading.action_spec(action_spaces.usable_action_space(env, recipe.action_bounds))
        self.task = TaskSpec(observations, actions, masked=self._mask is not None, seats=self._seats)
        return observation, info

    def _fix_action_space(self, space: gym.Space) -> None:
        """Notes the space that the env has to keep. The space itself would not do, as it may be edited in place."""
        self._action_fingerprint = action_spaces.fingerprint(space)
        self._first_action_text = str(space)

    def _settle_action_space(self, env: Any, seed: int) -> None:
        """Takes the space that the first reset has set, unless further resets change it again."""
        self._fix_action_space(action_spaces.stated_action_space(env))
        for offset in range(1, _RESETS_TO_SETTLE + 1):
            self._heartbeat()
            env.reset(seed=seed + offset)
            space = action_spaces.stated_action_space(env)
            if action_spaces.fingerprint(space) != self._action_fingerprint:
                raise InputError(action_spaces.moving_space_problem(self._first_action_text, space))

    def _inspect(
        self, env: Any, observation_space: gym.Space, observation: Any, info: dict[str, Any]
    ) -> None:
        """Objects to all that shows without a step."""
        innermost = layers(env)[-1]
        if isinstance(innermost, VectorEnv) and not vectors.has_known_mode(_outermost_vector_env(env)):
            self.object_to(vectors.UNKNOWN_MODE)
        self.object_to(*space_reading.unknown_key_problems(observation_space, self._recipe.ignore_keys))
        self.object_to(*known_normalisers(env))
        if games := atari.find_games(env):
            self.object_to(*games.objections)
        if self._mask:
            self.object_to(masks.bypassed_mask_problem(env, self._mask))
        if self._watch_for_unread_mask:
            if isinstance(env, VectorEnv):
                info = vectors.info_of(info, 0, env.num_envs)
                if observation is not None:
                    observation = vectors.observation_of(observation_space, observation, 0)
            action = self.task.action
            self._object_to_unread_mask(
                masks.unread_mask_problem(info, action, place="its info", at_start=True)
                or masks.unread_mask_problem(observation, action, place="its observation", at_start=True)
                or masks.unread_method_problem(env)
            )

    def _allocate_rows(self) -> None:
        """Makes room for one answer, in which each env may have a row for a step and one for a reset."""
        dtype = channel.row_dtype(self.task, self._recipe)
        self._rows = np.zeros(2 * len(self.env_ids), dtype)
        self._row_count = 0
        self._columns = {name: self._rows[name] for name in dtype.names or ()}  # views of `_rows`
        fields = self.task.observation.fields
        self._observation_columns = [(field, self._columns[field.name]) for field in fields]

    @abc.abstractmethod
    def execute(self, commands: np.ndarray) -> np.ndarray:
        """Executes a command for each env, and returns a row for each step and reset. The next call reuses them."""

    @property
    def watches_text(self) -> bool:
        return bool(self._texts)

    def object_to(self, *findings: Objection | str | None) -> None:
        """Notes reasons to refuse a new run. Once the job has started, it raises the first as an InputError."""
        for finding in filter(None, findings):
            objection = Objection(finding) if isinstance(finding, str) else finding
            error = self._refusal(objection.text)
            if self.has_started:
                raise error
            self.objections.append(objection._replace(text=str(error)))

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

    def _write_mask(
        self, env: int, row: int, simulator: gym.Env, observation: Any, info: Any, *, ended: bool
    ) -> None:
        """Writes one env's legal actions into a row, and checks all else that the next action depends on."""
        legal = None
        if self._mask:
            # This may call the env, whose own ValueError must not be caught below.
            mask = self._mask.read(simulator, observation, info)
            try:
                legal = self._mask.legal_actions(mask, self.task.action, ended=ended)
            except ValueError as error:
                raise self._env_error(env, str(error).rstrip(".")) from None
            self._columns["mask"][row] = legal
        if not ended:  # no action follows an episode's last row
            self._check_action_space(simulator.action_space, legal)
            if self._watch_for_unread_mask and info:
                self._check_for_unread_mask(info)
            if self._texts:
                self._check_text(observation)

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
        precision = self._precisions.get(field.name)
        if precision and precision.is_watching and (leaf.dtype.itemsize, field.dtype) == (8, "float32"):
            self.object_to(precision.watch(leaf.reshape(math.prod(batch_shape), -1)))
        return converted.reshape(shape)

    def _check_rows(self) -> None:
        """Raises a JobError for a written value that is absurd, or is outside its discrete space."""
        row_count = self._row_count
        rewards = self._columns["reward"][:row_count, None]
        if absurd := self._reward_magnitudes.find_absurd(rewards):
            raise self._row_error(
                absurd.row,
                f"the reward is {rewards[absurd.row, 0]:g}, which is {absurd.problem}. Have the env end such an "
                "episode with a penalty of an ordinary size, or if such rewards are meant, give them in a larger unit",
            )
        for field, column in self._observation_columns:
            values = column[:row_count].reshape(row_count, -1)
            if field.counts:
                valid = (values >= field.starts) & (values < np.add(field.starts, field.counts))
                if np.count_nonzero(valid) < valid.size:
                    row, element = np.argwhere(~valid)[0]
                    problem = f"{field.name}[{element}] is {values[row, element]}"
                    raise self._row_error(row, f"{problem}, which is outside its discrete space")
            magnitudes = self._observation_magnitudes.get(field.name)
            if magnitudes and (absurd := magnitudes.find_absurd(values)):
                value = values[absurd.row, absurd.element]
                problem = f"{field.name}[{absurd.element}] is {value:g}, which is {absurd.problem}"
                if "finite" not in absurd.problem:
                    problem += (
                        ". If such values are meant, give the observation space finite bounds that hold them"
                    )
                raise self._row_error(absurd.row, problem)

    def _check_action_space(self, space: gym.Space, legal: np.ndarray | None) -> None:
        """Raises an InputError if an env's action space has changed, unless its mask, `legal`, says the same."""
        if action_spaces.fingerprint(space) == self._action_fingerprint:
            return
        offered = action_spaces.offered_actions(space, self.task.action)
        if legal is None or offered is None or (legal & ~offered).any():
            raise self._refusal(action_spaces.moving_space_problem(self._first_action_text, space))

    def _check_text(self, observation: Any) -> None:
        """Objects to text that varies. `observation` is one env's, or a batch."""
        for path, texts in list(self._texts.items()):
            try:
                value = functools.reduce(operator.getitem, path, observation)
            except (LookupError, TypeError):
                continue
            texts.update(np.ravel(value).tolist())
            if len(texts) > 1:
                del self._texts[path]
                self.object_to(space_reading.varying_text_problem(path))

    def _check_for_unread_mask(self, info: Any) -> None:
        """Objects if one env's info rules out an action, though the env is taken to have no mask."""
        self._object_to_unread_mask(
            masks.unread_mask_problem(
                info, self.task.action, place="the info of a later step", at_start=False
            )
        )

    def _object_to_unread_mask(self, problem: str | None) -> None:
        if problem:
            self._watch_for_unread_mask = False
            self.object_to(problem)

    def _finish_game(self, env: int, row: int, last_info: Any) -> None:
        """Completes a game's last row: its info metrics, and the return that the env itself states, if it does."""
        columns = self._columns
        length = int(columns["length"][row])
        try:
            columns["info"][row] = self.info_metrics.read(last_info, length)
        except ValueError as error:
            raise self._row_error(row, str(error).rstrip(".")) from None
        self.warn(*self.info_metrics.warnings())
        if not self._states_returns:
            return
        stated = stated_total(last_info, "r")
        if stated is not None and not math.isclose(stated, columns["score"][row], rel_tol=1e-4, abs_tol=1e-6):
            if self._ended_unstated[env] and stated_total(last_info, "l") != length:
                raise self._refusal(SCORES_OF_LIVES)
            columns["score"][row] = stated
        self._ended_unstated[env] = stated is None and columns["kind"][row] == TERMINAL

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

    def _row_error(self, row: int, problem: str) -> JobError:
        return self._env_error(
            int(self._columns["env"][row]), problem, step=int(self._columns["length"][row])
        )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self._recipe.key}: {self._recipe.name}: {reason}")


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


def _outermost_vector_env(env: Any) -> VectorEnv:
    return next(layer for layer in layers(env) if isinstance(layer, VectorEnv))


def _require_one_observation(fields: tuple[Field, ...], observation: Any) -> None:
    """Raises an InputError if a single env gives a batch. Any other misfit is reported with its step."""
    try:
        leaves = ObservationSpec(fields).flatten(observation)
    except (InputError, ValueError):
        return
    for field, leaf in zip(fields, leaves, strict=True):
        if leaf.ndim and leaf.shape[1:] == field.shape and len(leaf) > 1:
            raise InputError(
                f"{field.name} has shape {leaf.shape}, and its space says {field.shape}. {STEPS_MANY_AT_ONCE} "
                "Otherwise correct the space."
            )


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
