"""The bounds of an env's Box actions, and whether its action space stays the same."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from hvd_rl.envs.space_reading import innermost_spaces
from hvd_rl.envs.wrappers import Layer, layers
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec

_LEAST_STAND_IN = 1e15  # from here on, a bound is taken to be written for infinity
_INTEGER_LIMITS = (2**31 - 1, 2**31, 2**32 - 1, 2**32)
_MUJOCO_UNLIMITED = 1e10  # dm_control gives an actuator without limits this much on either side


def stated_action_space(env: Layer) -> Any:
    """Returns the space of one env's actions, or None if it has none."""
    return getattr(env, "single_action_space" if isinstance(env, VectorEnv) else "action_space", None)


def usable_action_space(env: Layer, bounds: Sequence[Any] | None) -> gym.Space:
    """Returns the space that actions are chosen from. `bounds` is `env.action_bounds`.

    ClipAction states no bounds, but all that it does is to enforce those of the env inside it.
    """
    space = stated_action_space(env)
    for wrapper, inner in itertools.pairwise(layers(env)):
        if type(wrapper).__name__ == "ClipAction" and stated_action_space(wrapper) is space:
            space = stated_action_space(inner)
    return _narrowed(space, *bounds) if bounds else space


def _narrowed(space: gym.Space, low: Any, high: Any) -> gym.Space:
    """Returns the space with its Boxes cut to `low` and `high`, each a number or a flat list for all of them."""
    size = sum(leaf.low.size for _, leaf in innermost_spaces(space) if isinstance(leaf, spaces.Box))
    if not size:
        raise InputError(f"env.action_bounds is for Box actions, and the env has {space}. Leave it out.")
    if not {np.size(low), np.size(high)} <= {1, size}:
        raise InputError(
            f"env.action_bounds: each side has to be one number, or one for each of the action's {size} elements."
        )
    unused_bounds = zip(np.broadcast_to(low, size), np.broadcast_to(high, size), strict=True)

    def narrowed(part: gym.Space) -> gym.Space:
        if isinstance(part, spaces.Dict):
            return spaces.Dict([(key, narrowed(child)) for key, child in part.items()])
        if isinstance(part, spaces.Tuple):
            return spaces.Tuple(map(narrowed, part))
        if isinstance(part, spaces.Box):
            return _narrowed_box(part, *np.transpose(list(itertools.islice(unused_bounds, part.low.size))))
        return part

    return narrowed(space)


def _narrowed_box(space: spaces.Box, low: np.ndarray, high: np.ndarray) -> spaces.Box:
    with np.errstate(over="ignore"):
        low = np.maximum(space.low.ravel(), low).astype(space.low.dtype)
        high = np.minimum(space.high.ravel(), high).astype(space.low.dtype)
    is_fixed = (space.low == space.high).ravel()
    if not ((low < high) | (is_fixed & (low == high))).all() or not np.isfinite([low, high]).all():
        raise InputError(
            f"env.action_bounds leaves no finite range of the env's actions, which are {space}. Give [low, high] "
            "with low below high, in the env's own units."
        )
    return spaces.Box(low.reshape(space.shape), high.reshape(space.shape), dtype=space.low.dtype.type)


def lacks_bounds(action: ActionSpec) -> bool:
    """Returns whether a Box has a bound that is infinite, or is a number that only stands for infinity."""
    if action.parts:
        return any(lacks_bounds(part.spec) for part in action.parts)
    if not action.continuous:
        return False
    sizes = np.abs([action.low, action.high])
    largest_of_dtype = float(np.finfo(action.env_dtype).max)
    stands_in = (sizes >= min(_LEAST_STAND_IN, largest_of_dtype)) | np.isin(sizes, _INTEGER_LIMITS)
    return bool(stands_in.any() or (sizes == _MUJOCO_UNLIMITED).all(axis=0).any())


def fingerprint(space: gym.Space) -> Hashable:
    """Returns a value that changes with the space, even if that is edited in place. It takes a microsecond."""
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.Box):
        return np.asarray(space.low).tobytes(), np.asarray(space.high).tobytes()
    if isinstance(space, spaces.MultiDiscrete):
        return np.asarray(space.nvec).tobytes(), np.asarray(space.start).tobytes()
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return tuple(map(fingerprint, space.values() if isinstance(space, spaces.Dict) else space))
    return getattr(space, "shape", None)


def offered_actions(space: gym.Space, action: ActionSpec) -> np.ndarray | None:
    """Returns which of the Discrete `action`s the space still has, or None unless it has only such."""
    if not (action.discrete and isinstance(space, spaces.Discrete)):
        return None
    values = np.arange(action.start, action.start + action.count)
    offered = (values >= space.start) & (values < space.start + space.n)
    return offered if offered.sum() == space.n else None


def moving_space_problem(first: object, now: object) -> str:
    """Returns why an env whose action space changes is refused."""
    cure = (
        "Keep fixed bounds, and let the env clip or stretch each action to what is possible at that step."
        if isinstance(now, spaces.Box)
        else 'Keep the largest space, and give the legal actions in info["action_mask"] from reset and step.'
    )
    return f"its action space has changed from {first} to {now}, and a policy has only one. {cure}"
