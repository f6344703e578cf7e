"""What a Gymnasium vector env can do, and how to read one env's part of what it returns."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from hvd_rl.errors import InputError

# The values of Gymnasium's AutoresetMode, which its release 1.0 lacks.
NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"


def vector_layers(env: VectorEnv) -> list[Any]:
    """From the outermost wrapper to the env itself."""
    return [env, *vector_layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def stated_mode(env: VectorEnv) -> str | None:
    """The attribute comes first, since SyncVectorEnv's metadata is that of its envs' class, which others share."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return getattr(mode, "value", mode)


def autoreset_mode(env: VectorEnv) -> str:
    mode = stated_mode(env) or NEXT_STEP
    if mode not in (NEXT_STEP, SAME_STEP, DISABLED):
        raise InputError(f"its autoreset_mode is {mode!r}, and should be a gymnasium.vector.AutoresetMode.")
    return mode


def is_from(package: str, env: Any) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(env.unwrapped).__mro__)


def obeys_reset_mask(env: VectorEnv) -> bool:
    """Whether an ended env is known to be reset alone on request, and then not again by the next step.

    Trying it out would prove nothing: an env that ignores the mask may show the same observations after a reset.
    """
    *wrappers, inner = vector_layers(env)
    if is_from("envpool", env):
        return not wrappers  # they expect a row for every env
    known = isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or is_from("ale_py", env)
    stateless = (
        getattr(layer, "passes_reset_mask", False)
        or type(layer) is gym.wrappers.vector.RecordEpisodeStatistics
        or type(layer).step.__module__ == type(layer).reset.__module__ == VectorWrapper.__module__
        for layer in wrappers
    )
    return known and hasattr(inner, "autoreset_mode") and all(stateless)


class _KeptOptions(dict):
    """SyncVectorEnv pops the mask, after which a wrapper above it would take all its envs for reset."""

    def pop(self, key: Any, *default: Any) -> Any:
        return self.get(key, *default)


def reset_some(env: VectorEnv, mask: np.ndarray) -> Any:
    return env.reset(options=(_KeptOptions if isinstance(env, VectorWrapper) else dict)(reset_mask=mask))


def reset_all(env: VectorEnv, seeds: list[int]) -> Any:
    """The API promises only that one seed is taken. Where each env can have its own, it starts as it would alone."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return env.reset(seed=seeds)  # type: ignore[arg-type]
    return env.reset(seed=np.array(seeds) if is_from("ale_py", env) else seeds[0])  # type: ignore[arg-type]


def mask_method(env: VectorEnv) -> Any:
    """A function that gives every env's legal actions, if the vector env or each of its envs has `action_masks`."""
    for layer in vector_layers(env):
        if hasattr(layer, "action_masks"):
            return layer.action_masks if callable(layer.action_masks) else lambda: layer.action_masks  # noqa: B023
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(
        inner.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: inner.call("action_masks")
    return None


def info_of(info: Mapping[str, Any], env: int, count: int) -> dict[str, Any]:
    """One env's own. `_key` says which envs have `key`."""
    own = {}
    for key, value in info.items():
        if str(key).startswith("_") and str(key)[1:] in info:
            continue
        if (given := info.get(f"_{key}")) is not None and not given[env]:
            continue
        if isinstance(value, Mapping):
            own[key] = info_of(value, env, count)
        else:
            batched = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            own[key] = value[env] if batched and len(value) == count else value
    return own


def observation_of(space: gym.Space, observations: Any, env: int) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: observation_of(child, observations[key], env) for key, child in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(observation_of(*pair, env) for pair in zip(space, observations, strict=True))
    return observations[env]


def final_observation(space: gym.Space, info: Mapping[str, Any], env: int) -> Any:
    """Under same-step autoreset. It comes in an array of objects, or batched as the observations are."""
    if (finals := info.get("final_obs")) is None:
        raise ValueError('the env states same-step autoreset, but its info has no "final_obs"')
    return observation_of(space, finals, env) if isinstance(finals, Mapping | tuple) else finals[env]


class OneOfVector(gym.Env):
    """A vector env of one, as a single env: for episodes that are seeded, cut short and left idle on their own."""

    def __init__(self, vector: VectorEnv) -> None:
        self.vector, self._same_step = vector, autoreset_mode(vector) == SAME_STEP
        self.observation_space, self.action_space = (
            vector.single_observation_space,
            vector.single_action_space,
        )
        self.metadata, self.render_mode = vector.metadata, vector.render_mode
        self._start: Any = None  # of the episode that the vector env has begun by itself
        self._masks = mask_method(vector)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        start, self._start = self._start, None
        if start and seed is None and not options:
            return start
        return self._own(*self.vector.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        observations, reward, terminated, truncated, infos = self.vector.step(
            np.array([action], self.action_space.dtype)
        )
        observation, info = self._own(observations, infos)
        if self._same_step and (terminated[0] or truncated[0]):
            self._start = observation, info
            observation, info = (
                final_observation(self.observation_space, infos, 0),
                info.get("final_info", {}),
            )
        return observation, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def _own(self, observations: Any, infos: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation, info = observation_of(self.observation_space, observations, 0), info_of(infos, 0, 1)
        return observation, {"action_mask": self._masks()[0], **info} if self._masks else info

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()
