"""Films an env inside its actor process, into a *reel*: a file of compressed frames, each after a small header."""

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

from hvd_rl.envs.action_spaces import usable_action_space
from hvd_rl.envs.atari import AtariGame
from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import observation_spec
from hvd_rl.errors import InputError, missing_extra
from hvd_rl.specs.spaces import Field

_HEADER = struct.Struct("<fIII")  # frames per second, height, width, compressed bytes
_DEFAULT_FPS = 15
_ATARI_FPS = 60
_ATARI_FULL_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160, "keep_rows": None}
_SMALLEST_FILMED_SIDE = 8


def filmed_env(recipe: dict[str, Any], reel: str, env_index: int) -> gym.Env:
    """An env factory: returns the recipe's env, which writes the frames of its latest episode to the file `reel`."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    env_recipe = EnvRecipe(**recipe)
    try:
        with warnings.catch_warnings():  # its argument `action` needs Python 3.11
            warnings.simplefilter("ignore")
            env = make_env(_with_kwargs(env_recipe, {"render_mode": "rgb_array"}), env_index)
    except InputError:  # the env takes no `render_mode`; any other cause is raised again by this call
        env = make_env(env_recipe, env_index)
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    return _Camera(env, env_recipe, Path(reel))


def read_reel(reel: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Yields the frames per second with each frame, which is uint8 [height, width, 3]."""
    with reel.open("rb") as file:
        while header := file.read(_HEADER.size):
            fps, height, width, size = _HEADER.unpack(header)
            pixels = np.frombuffer(zlib.decompress(file.read(size)), np.uint8)
            yield fps, pixels.reshape(height, width, 3)


def _with_kwargs(recipe: EnvRecipe, kwargs: dict[str, Any]) -> EnvRecipe:
    return dataclasses.replace(recipe, kwargs=recipe.kwargs | kwargs)


class _Camera(gym.Wrapper):
    """Writes a frame for each reset and step. A seeded reset begins the reel anew."""

    def __init__(self, env: gym.Env, recipe: EnvRecipe, reel: Path) -> None:
        super().__init__(env)
        if recipe.action_bounds:
            self.action_space = usable_action_space(env, recipe.action_bounds)
        self._reel = reel
        self._has_begun = False
        self._subject = f"--video: {recipe.name}"  # of error messages
        self._fps = env.metadata.get("render_fps") or _DEFAULT_FPS
        self._observation_spec = observation_spec(env.observation_space, recipe.ignore_keys)
        # An Atari game gives only its small grey frames, so a twin in colour takes the same seed and actions.
        self._colour_twin = None
        if isinstance(env.unwrapped, AtariGame):
            self._colour_twin = make_env(_with_kwargs(recipe, _ATARI_FULL_SCREEN))
            self._fps = _ATARI_FPS / recipe.kwargs.get("frameskip", 4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = super().reset(seed=seed, options=options)
        if self._colour_twin:
            picture, _ = self._colour_twin.reset(seed=seed)
        else:
            picture = self._picture(observation=result[0])
        if seed is not None or not self._has_begun:  # any other reset follows the end of a life
            self._write_frame(picture, file_mode="wb")
        self._has_begun = True
        return result

    def step(self, action: Any) -> Any:
        result = super().step(action)
        if self._colour_twin:
            picture, *_ = self._colour_twin.step(action)
        else:
            picture = self._picture(observation=result[0])
        self._write_frame(picture, file_mode="ab")
        return result

    def _picture(self, observation: Any) -> Any:
        """Returns what the env renders, or else the first image in its observation."""
        if self.render_mode == "rgb_array":
            try:
                return self.render()
            except gym.error.DependencyNotInstalled as error:
                if "pygame" in str(error):
                    raise InputError(missing_extra("pygame", "video", self._subject)) from None
                raise InputError(f"{self._subject}: {error}") from None
        spec = self._observation_spec
        for field, leaf in zip(spec.fields, spec.flatten(observation), strict=True):
            if field.dtype == "uint8" and min(field.image_sides, default=0) >= _SMALLEST_FILMED_SIDE:
                return _newest_picture(field, leaf.reshape(field.shape)) / field.high
        raise InputError(
            f'{self._subject} has nothing to film. It needs the render mode "rgb_array", or an image to observe.'
        )

    def _write_frame(self, picture: Any, file_mode: str) -> None:
        image = np.asarray(picture)
        if not _is_image(image):
            raise InputError(
                f"{self._subject}: render gave {image.dtype}{list(image.shape)}, which is no image."
            )
        frame = _as_rgb_bytes(image)
        height, width, _ = frame.shape
        compressed = zlib.compress(frame.tobytes(), level=1)
        with self._reel.open(file_mode) as file:
            file.write(_HEADER.pack(self._fps, height, width, len(compressed)) + compressed)


def _as_rgb_bytes(image: np.ndarray) -> np.ndarray:
    """Returns a grey, RGB or RGBA image as uint8 [height, width, 3]. Floats up to 1 are scaled to 255."""
    if image.dtype.kind in "fb" and image.max() <= 1:
        image = np.rint(image * 255.0)
    without_alpha = np.atleast_3d(np.clip(image, 0, 255).astype(np.uint8))[:, :, :3]
    height, width, _ = without_alpha.shape
    return np.broadcast_to(without_alpha, (height, width, 3))


def _newest_picture(field: Field, image: np.ndarray) -> np.ndarray:
    """Returns the last frame of an observed image, with any channels last."""
    if field.layout.startswith("F"):
        image = image[-1]
    if field.layout.endswith("CHW"):  # four planes are a stack of grey frames far more often than RGBA
        return np.moveaxis(image, 0, -1) if len(image) == 3 else image[-1]
    return image if _is_image(image) else image[..., -1]


def _is_image(array: np.ndarray) -> bool:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    return has_image_shape and array.size > 0 and array.dtype.kind in "biuf"
