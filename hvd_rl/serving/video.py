"""A video of the first episode that `evaluate` plays."""

import dataclasses
import tempfile
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from hvd_rl.atomic import require_new, staged
from hvd_rl.config.settings import EnvSettings
from hvd_rl.envs import camera
from hvd_rl.errors import InputError, ReportedError, import_extra
from hvd_rl.serving.playing import score
from hvd_rl.serving.saved_run import SavedRun

_CODECS = {".mp4": ("h264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "pal8")}
_FACTORY = f"{camera.__name__}:{camera.filmed_env.__name__}"
_SMALLEST_SIDE = 320
_FASTEST_GIF = 50  # browsers slow a faster one down to 10 frames a second


def film(run: SavedRun, out: Path) -> dict[str, Any]:
    """Returns the file's name, its number of frames and the episode's return."""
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
    """Evaluation itself plays the episode, so its seed, masks and step limit are those of the first score."""
    recipe, config = run.recipe(), run.config
    inner: dict[str, Any] = dataclasses.asdict(recipe) | {
        "info_metrics": [],
        "ignore_keys": list(recipe.ignore_keys),
    }
    env = EnvSettings(
        factory=_FACTORY,
        kwargs={"recipe": inner, "reel": str(reel)},
        frame_stack=run.policy.frame_stack,
        action_mask=recipe.action_mask,
        ignore_keys=list(recipe.ignore_keys),
    )
    evaluation = config.evaluation.model_copy(update={"episodes": 1, "env_kwargs": {}})
    agent_code = {key: digest for key, digest in run.policy.code.items() if key.startswith("agent.")}
    filming = config.model_copy(update={"env": env, "evaluation": evaluation})
    try:
        return score(dataclasses.replace(run, config=filming, policy=run.policy._replace(code=agent_code)))
    except ReportedError as error:
        text = str(error).replace(f"env.factory: {_FACTORY}", f"{recipe.key}: {recipe.name}")
        raise type(error)(text.replace(_FACTORY, recipe.name)) from None


def _encode(av: ModuleType, reel: Path, file: Path, suffix: str) -> int:
    codec, pixels = _CODECS[suffix]
    rate, first = next(camera.read_reel(reel))
    zoom = -(-_SMALLEST_SIDE // min(first.shape[:2]))
    height, width = (
        side * zoom + side * zoom % 2 for side in first.shape[:2]
    )  # video codecs need even sides
    rate = min(rate, _FASTEST_GIF) if codec == "gif" else rate
    count = 0
    with file.open("wb") as target, av.open(target, "w", suffix[1:]) as container:
        stream = container.add_stream(codec, Fraction(rate).limit_denominator(1001))
        stream.width, stream.height, stream.pix_fmt = width, height, pixels
        for _, array in camera.read_reel(reel):
            image = Image.fromarray(array).resize((width, height), Image.Resampling.NEAREST)
            frame = _with_palette(av, image) if codec == "gif" else av.VideoFrame.from_image(image)
            frame.pts, count = count, count + 1
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return count


def _with_palette(av: ModuleType, image: Image.Image) -> Any:
    """FFmpeg's own palette is a fixed one, which shifts every colour."""
    indexed = image.quantize(255, Image.Quantize.FASTOCTREE)
    colours = np.reshape(indexed.getpalette() or [], (-1, 3))
    palette = np.zeros(
        (256, 4), np.uint8
    )  # alpha first; a transparent entry lets unchanged pixels be left out
    palette[: len(colours), 0], palette[: len(colours), 1:] = 255, colours
    return av.VideoFrame.from_ndarray((np.asarray(indexed), palette), format="pal8")
