"""Makes an env whose observations have the form that a saved policy takes."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.envs.environments import make_env
from hvd_rl.envs.games import Game
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import covers_whole_space, observation_spec
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ObservationSpec


def make_stacked_env(recipe: EnvRecipe, spec: ObservationSpec, frame_stack: int) -> Any:
    """Returns the recipe's env, wrapped only if its observations are not yet those of `spec` and `frame_stack`."""
    env = make_env(recipe)
    if isinstance(env, Game):
        if frame_stack > 1:
            raise InputError(
                f"make_env cannot stack frames in a PettingZoo env. Make it yourself, and give the policy each agent's "
                f"last {frame_stack} observations, with zeros before its first."
            )
        return env.env
    space = env.observation_space
    already_fits = (
        frame_stack == 1
        and covers_whole_space(spec, space)
        and observation_spec(space).read_as(spec).fields == spec.fields
    )
    return env if already_fits else _StackedObservations(env, spec, frame_stack)


class _StackedObservations(gym.Wrapper):
    """Stacks the arrays that the policy sees, and drops the rest. As in training, an episode starts from zeros."""

    def __init__(self, env: gym.Env, spec: ObservationSpec, frame_stack: int) -> None:
        super().__init__(env)
        self._observation_spec = spec
        self._frames = [np.zeros((frame_stack, *field.shape), field.dtype) for field in spec.fields]
        boxes = [
            _widest_box(field.stacked_shape(frame_stack), np.dtype(field.dtype)) for field in spec.fields
        ]
        self.observation_space = _as_space(spec.nest(boxes))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for frames in self._frames:
            frames[:] = 0
        observation, info = self.env.reset(seed=seed, options=options)
        return self._push(observation), _with_observed_mask(info, observation)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation), reward, terminated, truncated, _with_observed_mask(info, observation)

    def _push(self, observation: Any) -> Any:
        """Adds the observation as the newest frame, and returns a copy of the stack."""
        spec = self._observation_spec
        stacks = []
        for field, frames, leaf in zip(spec.fields, self._frames, spec.flatten(observation), strict=True):
            frames[:-1] = frames[1:]
            frames[-1] = leaf.reshape(field.shape)
            batch_of_one = field.join_frames(frames[None])
            stacks.append(np.array(batch_of_one[0]))
        return spec.nest(stacks)


def _with_observed_mask(info: dict[str, Any], observation: Any) -> dict[str, Any]:
    """Returns the info with the observation's mask, which the caller has to obey though it is stacked or dropped."""
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return {"action_mask": observation["action_mask"], **info}
    return info


def _widest_box(shape: tuple[int, ...], dtype: np.dtype) -> gym.spaces.Box:
    if dtype.kind in "iu":
        return gym.spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    if dtype.kind == "b":
        return gym.spaces.Box(0, 1, shape, dtype.type)
    return gym.spaces.Box(-np.inf, np.inf, shape, dtype.type)


def _as_space(nested: dict | tuple | gym.Space) -> gym.Space:
    """Returns dicts and tuples of spaces as Dict and Tuple spaces."""
    if isinstance(nested, dict):
        return gym.spaces.Dict({key: _as_space(child) for key, child in nested.items()})
    if isinstance(nested, tuple):
        return gym.spaces.Tuple(map(_as_space, nested))
    return nested
