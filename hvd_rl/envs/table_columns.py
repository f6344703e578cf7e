"""Lets a policy that learned from a table act in an env whose Dict observation has that table's columns."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import Feature

_FLAGS = {"yes": 1, "true": 1, "no": 0, "false": 0}


def as_table_rows(env: gym.Env, recipe: EnvRecipe) -> gym.Env:
    """Returns an env that gives the policy's vector. One without a Dict observation is taken to give it already."""
    if not isinstance(env.observation_space, spaces.Dict):
        return env
    features = [Feature(**feature) for feature in recipe.table_features]
    for feature in features:
        _require_fitting_space(feature, env.observation_space)
    return _TableRows(env, features, recipe.mask_name or "action_mask")


def _require_fitting_space(feature: Feature, observation: spaces.Dict) -> None:
    space = observation.spaces.get(feature.name)
    if space is None:
        raise InputError(
            f"the policy learned from a table with the column `{feature.name}`, and the observation has only the keys "
            f"{', '.join(map(str, observation))}."
        )
    if isinstance(space, spaces.Text):
        return
    if not feature.categories:
        if np.prod(space.shape or ()) != 1:
            raise InputError(
                f"`{feature.name}` is one number in the policy's table, and {space} in the observation."
            )
    elif not (isinstance(space, spaces.Discrete) and space.n == len(feature.categories)):
        raise InputError(
            f"`{feature.name}` is {space}, and the policy's table has the categories {', '.join(feature.categories)}. "
            f"Give the text itself in a Text space, or its place in that list in Discrete({len(feature.categories)})."
        )


class _TableRows(gym.Wrapper):
    """Encodes each observation as a row of the table was. A mask in it moves to the info, and other keys go."""

    def __init__(self, env: gym.Env, features: list[Feature], mask_key: str) -> None:
        super().__init__(env)
        self._features = features
        self._mask_key = mask_key
        width = sum(feature.width for feature in features)
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._vector(observation), self._with_mask(info, observation)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._vector(observation), reward, terminated, truncated, self._with_mask(info, observation)

    def _with_mask(self, info: dict[str, Any], observation: dict[str, Any]) -> dict[str, Any]:
        return (
            {self._mask_key: observation[self._mask_key], **info} if self._mask_key in observation else info
        )

    def _vector(self, observation: dict[str, Any]) -> np.ndarray:
        parts = [self._elements(feature, observation[feature.name]) for feature in self._features]
        return np.concatenate(parts, dtype=np.float32)

    def _elements(self, feature: Feature, value: Any) -> np.ndarray:
        if not feature.categories:
            return np.ravel(float(_FLAGS.get(value.casefold(), value)) if isinstance(value, str) else value)
        if not isinstance(value, str):
            return np.arange(feature.width) == value - self.env.observation_space[feature.name].start  # type: ignore[index]
        if value not in feature.categories:
            raise InputError(
                f"`{feature.name}` is {value!r}, and the policy knows {', '.join(feature.categories)}."
            )
        return np.array(feature.categories) == value
