"""Makes a video of the first episode that `evaluate` plays."""

import dataclasses
import math
import tempfile
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hvd_rl.atomic import require_new, staged
from hvd_rl.config.env_settings import EnvSettings
from hvd_rl.envs import camera
from hvd_rl.errors import InputError, ReportedError, import_extra
from hvd_rl.serving.playing import score
from hvd_rl.serving.saved_run import SavedRun


class _Codec(NamedTuple):
    name: str
    pixel_format: str


_CODECS = {
    ".mp4": _Codec("h264", "yuv420p"),
    ".webm": _Codec("libvpx-vp9", "yuv420p"),
    ".gif": _Codec("gif", "pal8"),
}
_FACTORY = f"{camera.__name__}:{camera.filmed_env.__name__}"
_SMALLEST_SIDE = 320
_FASTEST_GIF = 50  # browsers slow a faster one down to 10 frames a second


def film(run: SavedRun, out: Path) -> dict[str, Any]:
    """Writes the video to `out`. Returns the file's name, its number of frames and the episode's return."""
    suffix = out.suffix.lower()
    if suffix not in _CODECS:
        raise InputError(f"--video: {out} should end in one of {', '.join(_CODECS)}.")
    require_new(out)
    av = import_extra("av", "video", "--video")
    with staged(out) as draft, tempfile.TemporaryDirectory(prefix="hvd_rl-video-") as folder:
        draft.touch()
        reel = Path(folder, "reel")
        played = _play(run, reel)
        frames = _encode(av, reel, draft, suffix)
    return {"file": str(out), "frames": frames, "return": played["eval_return"]}


def _play(run: SavedRun, reel: Path) -> dict[str, Any]:
    """Scores one episode in a wrapper of the env that saves its frames to `reel`.

    Evaluation itself plays the episode, so its seed, masks and step limit are those of the first score.
    """
    recipe = run.recipe()
    config = run.config
    wrapped_recipe: dict[str, Any] = dataclasses.asdict(recipe) | {
        "info_metrics": [],
        "ignore_keys": list(recipe.ignore_keys),
    }
    env = EnvSettings(
        factory=_FACTORY,
        kwargs={"recipe": wrapped_recipe, "reel": str(reel)},
        frame_stack=run.policy.frame_stack,
        action_mask=recipe.action_mask,
        ignore_keys=list(recipe.ignore_keys),
    )
    evaluation = config.evaluation.model_copy(update={"episodes": 1, "env_kwargs": {}})
    agent_code = {key: digest for key, digest in run.policy.code.items() if key.startswith("agent.")}
    filming = config.model_copy(update={"env": env, "evaluation": evaluation})
    policy = run.policy._replace(code=agent_code, snapshots={})
    try:
        return score(dataclasses.replace(run, config=filming, policy=policy))
    except ReportedError as error:
        # Messages have to name the user's env, and not the wrapper.
        text = str(error).replace(f"env.factory: {_FACTORY}", f"{recipe.key}: {recipe.name}")
        raise type(error)(text.replace(_FACTORY, recipe.name)) from None


def _encode(av: ModuleType, reel: Path, file: Path, suffix: str) -> int:
    """Writes the reel's frames to a video file, and returns their number."""
    codec = _CODECS[suffix]
    rate, first_frame = next(camera.read_reel(reel))
    if codec.name == "gif":
        rate = min(rate, _FASTEST_GIF)
    height, width = _video_sides(*first_frame.shape[:2])
    count = 0
    with file.open("wb") as target, av.open(target, "w", suffix.removeprefix(".")) as container:
        stream = container.add_stream(codec.name, Fraction(rate).limit_denominator(1001))
        stream.width = width
        stream.height = height
        stream.pix_fmt = codec.pixel_format
        for _, pixels in camera.read_reel(reel):
            image = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
            frame = _frame_with_palette(av, image) if codec.name == "gif" else av.VideoFrame.from_image(image)
            frame.pts = count
            count += 1
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return count


def _video_sides(height: int, width: int) -> tuple[int, int]:
    """Returns the sides enlarged by a whole factor, and then rounded up to the even numbers that codecs need."""
    zoom = math.ceil(_SMALLEST_SIDE / min(height, width))
    height *= zoom
    width *= zoom
    return height + height % 2, width + width % 2


def _frame_with_palette(av: ModuleType, image: Image.Image) -> Any:
    """Returns a frame with a palette of its own. FFmpeg's is a fixed one, which shifts every colour."""
    # The 256th entry stays transparent, which lets the encoder leave out unchanged pixels.
    indexed = image.quantize(255, Image.Quantize.FASTOCTREE)
    colours = np.reshape(indexed.getpalette() or [], (-1, 3))
    palette = np.zeros((256, 4), np.uint8)  # alpha, red, green, blue
    palette[: len(colours), 0] = 255
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((np.asarray(indexed), palette), format="pal8")
