"""Films an env inside its actor process. Like the actor, it needs only NumPy and Gymnasium."""

import dataclasses
import os
import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.envs.atari import AtariGame
from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import observation_spec
from hvd_rl.errors import InputError, missing_extra
from hvd_rl.specs.spaces import Field

_HEADER = struct.Struct("<fIII")  # frames per second, height, width, compressed bytes
_DEFAULT_RATE = 15
_ATARI_RATE = 60
_ATARI_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160, "keep_rows": None}
_SMALLEST_IMAGE = 8


def filmed_env(recipe: dict[str, Any], reel: str, env_index: int) -> gym.Env:
    """An env factory. The file `reel` receives the frames of the latest episode."""
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    plain = EnvRecipe(**recipe)
    try:
        with warnings.catch_warnings(action="ignore"):
            env = make_env(_with(plain, {"render_mode": "rgb_array"}), env_index)
    except InputError:  # it takes no such argument; any other cause is raised again
        env = make_env(plain, env_index)
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    return _Camera(env, plain, Path(reel))


def read_reel(reel: Path) -> Iterator[tuple[float, np.ndarray]]:
    """The frame rate, and each frame as uint8 [height, width, 3]."""
    with reel.open("rb") as file:
        while header := file.read(_HEADER.size):
            rate, height, width, size = _HEADER.unpack(header)
            yield rate, np.frombuffer(zlib.decompress(file.read(size)), np.uint8).reshape(height, width, 3)


def _with(recipe: EnvRecipe, kwargs: dict[str, Any]) -> EnvRecipe:
    return dataclasses.replace(recipe, kwargs=recipe.kwargs | kwargs)


class _Camera(gym.Wrapper):
    def __init__(self, env: gym.Env, recipe: EnvRecipe, reel: Path) -> None:
        super().__init__(env)
        self._reel, self._name = reel, f"--video: {recipe.name}"
        self._rate = env.metadata.get("render_fps") or _DEFAULT_RATE
        self._seen = observation_spec(env.observation_space, recipe.ignore_keys)
        # An Atari game gives only its small grey frames, so a twin in colour takes the same seed and actions.
        self._twin = None
        if isinstance(env.unwrapped, AtariGame):
            self._twin = make_env(_with(recipe, _ATARI_SCREEN))
            self._rate = _ATARI_RATE / recipe.kwargs.get("frameskip", 4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = super().reset(seed=seed, options=options)
        self._keep(self._twin.reset(seed=seed)[0] if self._twin else self._picture(result[0]), "wb")
        return result

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self._keep(self._twin.step(action)[0] if self._twin else self._picture(result[0]), "ab")
        return result

    def _picture(self, observation: Any) -> Any:
        if self.render_mode == "rgb_array":
            try:
                return self.render()
            except gym.error.DependencyNotInstalled as error:
                needs = missing_extra("pygame", "video", self._name)
                raise InputError(needs if "pygame" in str(error) else f"{self._name}: {error}") from None
        for field, leaf in zip(self._seen.fields, self._seen.flatten(observation), strict=True):
            if field.dtype == "uint8" and min(field.image_sides, default=0) >= _SMALLEST_IMAGE:
                return _newest_picture(field, leaf.reshape(field.shape)) / field.high
        raise InputError(
            f'{self._name} has nothing to film. It needs the render mode "rgb_array", or an image to observe.'
        )

    def _keep(self, picture: Any, mode: str) -> None:
        frame = np.asarray(picture)
        if not _is_image(frame):
            raise InputError(
                f"{self._name}: render gave {frame.dtype}{list(frame.shape)}, which is no image."
            )
        if frame.dtype.kind in "fb" and frame.max() <= 1:
            frame = np.rint(frame * 255.0)
        frame = np.atleast_3d(np.clip(frame, 0, 255).astype(np.uint8))[:, :, :3]
        data = zlib.compress(np.broadcast_to(frame, (*frame.shape[:2], 3)).tobytes(), 1)
        with self._reel.open(mode) as file:
            file.write(_HEADER.pack(self._rate, *frame.shape[:2], len(data)) + data)


def _newest_picture(field: Field, image: np.ndarray) -> np.ndarray:
    image = image[-1] if field.layout.startswith("F") else image
    if field.layout.endswith("CHW"):  # four planes are a stack of grey frames far more often than RGBA
        return np.moveaxis(image, 0, -1) if len(image) == 3 else image[-1]
    return image if _is_image(image) else image[..., -1]


def _is_image(array: np.ndarray) -> bool:
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    return shaped and array.size > 0 and array.dtype.kind in "biuf"
