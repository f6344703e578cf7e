"""Finds where an env states its legal actions, and checks what it states."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.specs.spaces import ActionSpec

MaskReader = Callable[[gym.Env, Any, dict[str, Any]], Any]  # (env, observation, info)

# What envs call their legal actions.
_NAMES = frozenset(["action_mask", "action_masks", "valid_action_mask", "legal_actions", "valid_actions"])


def mask_reader(env: gym.Env, observation: Any, info: dict[str, Any]) -> MaskReader | None:
    """Looks at what a reset returned, for each of the three usual ways to state legal actions."""
    if "action_mask" in info:
        return lambda env, observation, info: info.get("action_mask")
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return lambda env, observation, info: observation["action_mask"]
    try:
        env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    return _ask_env


def _ask_env(env: gym.Env, observation: Any, info: dict[str, Any]) -> Any:
    masks = env.get_wrapper_attr("action_masks")
    return masks() if callable(masks) else masks


def unread_mask(place: str, keys: Iterable[Any]) -> str | None:
    """A warning, if an env that is taken to have no masks seems to state one among these keys."""
    if _NAMES.isdisjoint(keys):
        return None
    return (
        f"The env has {min(_NAMES.intersection(keys))} in {place}, but its first reset gave no action mask, so "
        'illegal actions are taken. Give info["action_mask"] from reset and from step, or set '
        "env.action_mask=false."
    )


def legal_actions(mask: Any, action: ActionSpec, *, ended: bool) -> np.ndarray:
    """One flag for each output of the network. Raises a ValueError that says what is wrong with the mask."""
    if mask is None and ended:
        return np.ones(action.count, bool)
    if mask is None:
        raise ValueError("the action mask is missing, though reset gave one")
    try:
        legal = _flat(mask)
    except ValueError:
        legal = np.zeros(0)
    if len(legal) != action.count or not ((legal == 0) | (legal == 1)).all():
        raise ValueError(f"the action mask {mask} should be {action.count} values, each 0 or 1")
    groups = np.cumsum([0, *action.counts[:-1]])
    if not ended and not np.logical_or.reduceat(legal != 0, groups).all():
        raise ValueError("the action mask allows no action, though the episode goes on")
    return legal != 0


def _flat(mask: Any) -> np.ndarray:
    """A MultiDiscrete mask may hold one array for each element, of unequal lengths and nested as the action is."""
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        mask = mask.tolist()
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flat(part) for part in mask])
    return np.ravel(mask)
