"""Finds where an env states its legal actions, and checks what it states."""

import copy
import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from hvd_rl.envs.vectors import find_mask_method
from hvd_rl.envs.wrappers import layers, methods_of
from hvd_rl.errors import InputError, suggestion
from hvd_rl.specs.spaces import ActionSpec

# Takes the env, its observation and its info, and returns the mask as the env states it.
MaskReader = Callable[[Any, Any, dict[str, Any]], Any]

_KEY = "action_mask"
_METHOD = "action_masks"
_MAPPING_TRIALS = 5
USUAL_MASK_NAMES = frozenset(
    [
        *(_KEY, _METHOD, "valid_action_mask", "legal_action_mask", "legal_actions_mask"),
        *("legal_actions", "valid_actions", "avail_actions", "available_actions", "legal_moves"),
    ]
)


class MaskSource:
    """Where an env states its legal actions, and in which form.

    If it is `optional`, an info without a mask allows every action. Under a name that does not say "mask", Discrete
    actions may also be listed.
    """

    def __init__(
        self, name: str, read: MaskReader, *, optional: bool = False, is_method: bool = False
    ) -> None:
        self.name = name
        self.is_method = is_method
        self.read = read
        self.may_list = "mask" not in name
        self._optional = optional
        self._gives_flags = False  # it has given a value that can be no list
        self._was_read_as_list = False

    def legal_actions(self, mask: Any, action: ActionSpec, *, ended: bool) -> np.ndarray:
        """Returns a flag for each output of the network. Raises a ValueError that says what is wrong with the mask.

        Once the episode has `ended`, the mask may be missing or allow nothing.
        """
        if mask is None:
            if ended or self._optional:
                return np.ones(action.count, bool)
            cure = f". If every action is then legal, set env.action_mask={_KEY}" if self.name == _KEY else ""
            raise ValueError(f"the action mask is missing, though reset gave one{cure}")
        if self.may_list and action.discrete:
            mask = self._as_flags(mask, action)
        if is_by_part(mask, action):
            mask = joined_part_masks(mask, action)
        try:
            values = _flatten(mask)
        except ValueError:  # it is ragged
            values = None
        if values is None or len(values) != action.count or not ((values == 0) | (values == 1)).all():
            raise ValueError(f"the action mask {mask} should be {action.count} values, each 0 or 1")
        legal = values != 0
        element_starts = np.cumsum([0, *action.counts[:-1]])  # each element needs a legal choice
        if not ended and not np.logical_or.reduceat(legal, element_starts).all():
            raise ValueError("the action mask allows no action, though the episode goes on")
        return legal

    def _as_flags(self, stated: Any, action: ActionSpec) -> Any:
        """Returns flags for a list of actions, and anything else as it is. Of two actions, [0, 1] may be either."""
        values = np.asarray(sorted(stated) if isinstance(stated, Set) else stated)
        if values.ndim != 1 or values.dtype.kind not in "iuf":
            return stated
        actions = np.arange(action.start, action.start + action.count)
        may_be_list = np.isin(values, actions).all() and len(set(values.tolist())) == len(values)
        may_be_flags = len(values) == action.count and np.isin(values, (0, 1)).all()
        if may_be_list and not (may_be_flags and (self._gives_flags or values.tolist() == [1, 0])):
            self._was_read_as_list = True
            return np.isin(actions, values)
        if may_be_flags and self._was_read_as_list:
            raise ValueError(
                f"{self.name} has been read as a list of actions, and is now {stated}. Give booleans"
            )
        self._gives_flags = True
        return stated


def is_by_part(mask: Any, action: ActionSpec) -> bool:
    """Returns whether the mask of a composite action is nested as the action is, and not one flat row of flags."""
    if not action.parts:
        return False
    if isinstance(mask, Mapping):
        return True
    is_tuple_action = isinstance(action.parts[0].path[0], int)
    return is_tuple_action and isinstance(mask, tuple) and not all(map(np.isscalar, mask))


def joined_part_masks(mask: Any, action: ActionSpec, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Returns the flags of all discrete parts side by side. A part that is absent or None has every choice.

    Raises a ValueError that says what is wrong with the mask.
    """
    _require_known_parts(mask, [part.path for part in action.parts])
    flags = []
    for part in action.parts:
        stated = mask
        for key in part.path:
            if stated is not None:
                stated = stated.get(key) if isinstance(stated, Mapping) else stated[key]
        if part.spec.continuous:
            continue
        shape = (*batch_shape, part.spec.count)
        if stated is None:
            stated = np.ones(shape, bool)
        values = np.asarray(stated) if batch_shape else _flatten(stated)
        if values.shape != shape:
            raise ValueError(
                f"the action mask for {part.name} has the shape {values.shape}, and needs {shape}"
            )
        flags.append(values)
    return np.concatenate(flags, axis=-1)


def _require_known_parts(mask: Any, paths: list[tuple[Any, ...]]) -> None:
    """Raises a ValueError unless the mask is nested as these paths are. A mistyped key would rule nothing out."""
    if mask is None or paths == [()]:
        return
    keys = list(dict.fromkeys(path[0] for path in paths))
    if isinstance(keys[0], int) and isinstance(mask, tuple | list) and len(mask) == len(keys):
        mask = dict(enumerate(mask))
    if not isinstance(mask, Mapping) or mask.keys() - keys:
        raise ValueError(f"the action mask {mask} is not nested as the action is, which has {keys} there")
    for key, inner in mask.items():
        _require_known_parts(inner, [path[1:] for path in paths if path[0] == key])


def find_mask_source(
    env: gym.Env | VectorEnv, observation: Any, info: dict[str, Any], name: str | None
) -> MaskSource | None:
    """Returns the first place that has a mask after a reset: the info, the observation or a method.

    `name` is the key or method that `env.action_mask` names. A usual one may come with later infos only.
    """
    key = name or _KEY
    method = name or _METHOD

    def from_info(env: object, observation: Any, info: dict[str, Any]) -> Any:
        return info.get(key)

    if key in info:
        return MaskSource(key, from_info, optional=name == _KEY)
    if isinstance(observation, Mapping) and key in observation:
        return MaskSource(key, lambda env, observation, info: observation[key])
    if reader := _method_reader(env, method):
        return MaskSource(method, reader, is_method=True)
    if name in USUAL_MASK_NAMES:
        return MaskSource(key, from_info, optional=True)
    if name:
        keys = [*info, *(observation if isinstance(observation, Mapping) else ()), *methods_of(env)]
        raise InputError(
            f"env.action_mask names {name}, which is neither a key of what reset gives nor a method of the env."
            f"{suggestion(name, [*map(str, keys), *USUAL_MASK_NAMES])}"
        )
    return None


def _method_reader(env: gym.Env | VectorEnv, name: str) -> MaskReader | None:
    if isinstance(env, VectorEnv):
        method = find_mask_method(env, name)
        return None if method is None else lambda env, observation, info: method()

    def from_env(env: gym.Env, observation: Any, info: dict[str, Any]) -> Any:
        attribute = env.get_wrapper_attr(name)
        return attribute() if callable(attribute) else attribute

    try:
        attribute = env.get_wrapper_attr(name)
    except AttributeError:
        return None
    return None if callable(attribute) and _needs_arguments(attribute, bound=True) else from_env


def _needs_arguments(method: Callable[..., Any], *, bound: bool) -> bool:
    if not (inspect.isfunction(method) or inspect.ismethod(method)):
        return False
    try:
        inspect.signature(method).bind(*([] if bound else [None]))
    except TypeError:
        return True
    return False


def unread_mask_problem(values: object, action: ActionSpec, *, place: str, at_start: bool) -> str | None:
    """Returns why an env is refused that is taken to have no mask, if one is among `values`.

    After the start, only a mask that rules out an action counts, since no other changes anything.
    """
    if not isinstance(values, Mapping):
        return None
    for name in sorted(USUAL_MASK_NAMES.intersection(values)):
        value = values[name]
        if not isinstance(value, Set | Mapping | list | tuple | range) and np.ndim(value) == 0:
            continue  # such as a count of the valid actions so far
        try:
            legal = MaskSource(name, lambda *_: None).legal_actions(value, action, ended=True)
            is_unread = at_start or not legal.all()
        except ValueError:
            is_unread = "mask" in name
        if is_unread:
            condition = "" if at_start else " If every action is legal wherever the info lacks it,"
            return _unread_mask_problem(f"{name} in {place}", name, condition)
    return None


def unread_method_problem(env: gym.Env | VectorEnv) -> str | None:
    """Returns why an env is refused that is taken to have no mask, if it has a method that gives one."""
    methods = methods_of(env)
    for name in sorted(USUAL_MASK_NAMES.intersection(methods)):
        if not _needs_arguments(methods[name], bound=False):
            return _unread_mask_problem(f"a method {name}", name)
    return None


def bypassed_mask_problem(env: gym.Env | VectorEnv, source: MaskSource) -> str | None:
    """Returns why an env is refused whose mask numbers the actions otherwise than a wrapper around it does."""
    for layer in layers(env):
        own_names = {name for kind in type(layer).__mro__ if not _is_gymnasiums(kind) for name in vars(kind)}
        may_state_mask = {source.name} if source.is_method else {"step", "reset", "observation"}
        if not isinstance(layer, gym.Wrapper) or may_state_mask & {*own_names, *vars(layer)}:
            return None
        if isinstance(layer, gym.wrappers.TransformObservation) and not source.is_method:
            return None
        if _renumbers_actions(layer):
            cure = (
                f"Give it a method {source.name}()" if source.is_method else f"Have it rewrite {source.name}"
            )
            return (
                f"its wrapper {type(layer).__name__} renumbers the actions, and the mask is for those of the env "
                f"inside, so illegal actions would be taken. {cure} for its own actions."
            )
    return None


def _is_gymnasiums(kind: type) -> bool:
    return kind.__module__.startswith("gymnasium.")


def _renumbers_actions(wrapper: gym.Wrapper) -> bool:
    """Returns whether the wrapper maps Discrete actions to others, alike each time. One that adds noise does not."""
    space = wrapper.action_space
    if not isinstance(wrapper, gym.ActionWrapper) or not isinstance(space, gym.spaces.Discrete):
        return False
    if _is_gymnasiums(type(wrapper)) and not isinstance(wrapper, gym.wrappers.TransformAction):
        return False
    actions = list(range(int(space.start), int(space.start + space.n)))
    try:
        trial = copy.copy(wrapper)
        mappings = {tuple(int(trial.action(action)) for action in actions) for _ in range(_MAPPING_TRIALS)}
    except (TypeError, ValueError, LookupError):  # it makes other things of them, or not of all in this state
        return False
    return len(mappings) == 1 and sorted(*mappings) == actions != list(*mappings)


def _unread_mask_problem(what: str, name: str, condition: str = "") -> str:
    verb = "set" if condition else "Set"
    return (
        f"it has {what}, but its first reset gave no action mask, so illegal actions would be taken.{condition} "
        f"{verb} env.action_mask={name} to obey it. If it is no mask, set env.action_mask=false."
    )


def _flatten(mask: Any) -> np.ndarray:
    """Returns one flat array. A MultiDiscrete mask may hold an array for each element, nested as the action is."""
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        mask = mask.tolist()
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    return np.ravel(mask)
