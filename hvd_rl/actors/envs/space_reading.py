"""Turns an env's Gymnasium spaces into specs, and finds where it states its legal actions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec

MaskReader = Callable[[gym.Env, Any, dict[str, Any]], Any]  # (env, observation, info)


def observation_spec(space: gym.Space) -> ObservationSpec:
    return ObservationSpec(tuple(_fields(space, ())))


def _fields(space: gym.Space, path: tuple[str | int, ...]) -> Iterator[Field]:
    if isinstance(space, spaces.Dict) and len(space) and all(isinstance(key, str) for key in space):
        for key in sorted(space):
            yield from _fields(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple) and len(space):
        for position, child in enumerate(space):
            yield from _fields(child, (*path, position))
    elif isinstance(space, spaces.Discrete):
        yield Field(path, (), "int64", (int(space.n),), (int(space.start),))
    elif isinstance(space, spaces.MultiDiscrete):
        yield Field(path, _shape(space), "int64", _flat(space.nvec), _flat(space.start))
    elif isinstance(space, spaces.MultiBinary):
        yield Field(path, _shape(space), "int8")
    elif isinstance(space, spaces.Box) and space.low.size:
        high = max(int(space.high.max()), 1) if space.dtype == np.uint8 else 255
        yield Field(path, _shape(space), str(space.dtype), high=high)
    else:
        raise InputError(
            f"the env's {Field(path, (), '').name} is {space}. Observations may be Box, Discrete, "
            "MultiDiscrete and MultiBinary, alone or in a Tuple or a Dict with text keys."
        )


def action_spec(space: gym.Space) -> ActionSpec:
    if isinstance(space, spaces.Discrete):
        return ActionSpec(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        counts = _flat(space.nvec)
        return ActionSpec(sum(counts), shape=_shape(space), counts=counts, starts=_flat(space.start))
    if isinstance(space, spaces.Box) and space.low.size and space.low.dtype.kind == "f":
        return ActionSpec(space.low.size, shape=_shape(space), low=_flat(space.low), high=_flat(space.high))
    raise InputError(f"the env's actions are {space}. They may be Discrete, MultiDiscrete or a float Box.")


def mask_reader(env: gym.Env, observation: Any, info: dict[str, Any]) -> MaskReader | None:
    """Looks at what a reset returned, for each of the three usual ways to state legal actions."""
    if isinstance(env.action_space, spaces.Box):
        return None
    if "action_mask" in info:
        return lambda env, observation, info: info.get("action_mask")
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return lambda env, observation, info: observation["action_mask"]
    try:
        env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    return lambda env, observation, info: env.get_wrapper_attr("action_masks")()


def _shape(space: gym.Space) -> tuple[int, ...]:
    return tuple(int(size) for size in space.shape or ())


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())
