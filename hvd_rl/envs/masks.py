"""Finds where an env states its legal actions, and checks what it states."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from hvd_rl.envs.vectors import find_mask_method
from hvd_rl.specs.spaces import ActionSpec

# Takes the env, its observation and its info, and returns the mask as the env states it.
MaskReader = Callable[[Any, Any, dict[str, Any]], Any]

_USUAL_MASK_NAMES = frozenset(
    ["action_mask", "action_masks", "valid_action_mask", "legal_actions", "valid_actions"]
)


def find_mask_reader(env: gym.Env | VectorEnv, observation: Any, info: dict[str, Any]) -> MaskReader | None:
    """Returns a reader for the first place that has a mask after a reset: the info, the observation or a method."""
    if "action_mask" in info:
        return _mask_from_info
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return _mask_from_observation
    if isinstance(env, VectorEnv):
        method = find_mask_method(env)
        if method is None:
            return None
        return lambda env, observation, info: method()
    try:
        env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    return _mask_from_env


def _mask_from_info(env: object, observation: Any, info: dict[str, Any]) -> Any:
    return info.get("action_mask")


def _mask_from_observation(env: object, observation: Any, info: dict[str, Any]) -> Any:
    return observation["action_mask"]


def _mask_from_env(env: gym.Env, observation: Any, info: dict[str, Any]) -> Any:
    action_masks = env.get_wrapper_attr("action_masks")
    return action_masks() if callable(action_masks) else action_masks


def unread_mask_warning(place: str, keys: Iterable[object]) -> str | None:
    """Returns a warning for an env that is taken to have no mask, if one of these keys sounds like a mask."""
    if _USUAL_MASK_NAMES.isdisjoint(keys):
        return None
    name = min(_USUAL_MASK_NAMES.intersection(keys))
    return (
        f"The env has {name} in {place}, but its first reset gave no action mask, so illegal actions are taken. "
        'Give info["action_mask"] from reset and from step, or set env.action_mask=false.'
    )


def legal_actions(mask: Any, action: ActionSpec, *, ended: bool) -> np.ndarray:
    """Returns a flag for each output of the network. Raises a ValueError that says what is wrong with the mask.

    Once the episode has `ended`, the mask may be missing or allow nothing.
    """
    if mask is None:
        if ended:
            return np.ones(action.count, bool)
        raise ValueError("the action mask is missing, though reset gave one")
    try:
        values = _flatten(mask)
    except ValueError:  # it is ragged
        values = None
    if values is None or len(values) != action.count or not ((values == 0) | (values == 1)).all():
        raise ValueError(f"the action mask {mask} should be {action.count} values, each 0 or 1")
    legal = values != 0
    element_starts = np.cumsum(
        [0, *action.counts[:-1]]
    )  # each element of a MultiDiscrete needs a legal choice
    if not ended and not np.logical_or.reduceat(legal, element_starts).all():
        raise ValueError("the action mask allows no action, though the episode goes on")
    return legal


def _flatten(mask: Any) -> np.ndarray:
    """Returns one flat array. A MultiDiscrete mask may hold an array for each element, nested as the action is."""
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        mask = mask.tolist()
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    return np.ravel(mask)
