"""An env whose observations have the form that a saved policy takes."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import has_only, observation_spec
from hvd_rl.specs.spaces import ObservationSpec


def make_stacked_env(recipe: EnvRecipe, spec: ObservationSpec, frame_stack: int) -> gym.Env:
    env = make_env(recipe)
    space = env.observation_space
    as_it_is = (
        frame_stack == 1
        and has_only(space, spec)
        and observation_spec(space).read_as(spec).fields == spec.fields
    )
    return env if as_it_is else _Stacked(env, spec, frame_stack)


class _Stacked(gym.Wrapper):
    """Has only the arrays that the policy sees. Frames before the episode's first are zero, as in training."""

    def __init__(self, env: gym.Env, spec: ObservationSpec, frame_stack: int) -> None:
        super().__init__(env)
        self._observations = spec
        self._frames = [np.zeros((1, frame_stack, *field.shape), field.dtype) for field in spec.fields]
        boxes = [
            _widest_box(field.stacked_shape(frame_stack), np.dtype(field.dtype)) for field in spec.fields
        ]
        self.observation_space = _as_space(spec.nest(boxes))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for frames in self._frames:
            frames[:] = 0
        observation, info = self.env.reset(seed=seed, options=options)
        return self._stacked(observation), _with_mask(info, observation)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._stacked(observation), reward, terminated, truncated, _with_mask(info, observation)

    def _stacked(self, observation: Any) -> Any:
        spec, stacked = self._observations, []
        for field, frames, leaf in zip(spec.fields, self._frames, spec.flatten(observation), strict=True):
            frames[0, :-1], frames[0, -1] = frames[0, 1:], leaf.reshape(field.shape)
            stacked.append(np.array(field.join_frames(frames)[0]))
        return spec.nest(stacked)


def _with_mask(info: dict[str, Any], observation: Any) -> dict[str, Any]:
    """A mask in the observation may have been stacked or left out, and the caller still has to obey it."""
    own = isinstance(observation, Mapping) and "action_mask" in observation
    return {"action_mask": observation["action_mask"], **info} if own else info


def _widest_box(shape: tuple[int, ...], dtype: np.dtype) -> gym.spaces.Box:
    if dtype.kind in "iu":
        return gym.spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return gym.spaces.Box(low, high, shape, dtype.type)


def _as_space(nested: Any) -> gym.Space:
    if isinstance(nested, dict):
        return gym.spaces.Dict({key: _as_space(child) for key, child in nested.items()})
    return gym.spaces.Tuple(map(_as_space, nested)) if isinstance(nested, tuple) else nested
