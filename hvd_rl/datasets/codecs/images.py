"""Decodes PNG and JPEG frames, and encodes PNG ones."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, UnidentifiedImageError

from hvd_rl.datasets.guards import Unreadable, require_memory

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels


def decode_frames(encoded: Sequence[bytes], shape: tuple[int, ...], dtype: str, name: str) -> np.ndarray:
    """Returns [frames, *shape], where `shape` is [height, width] or [height, width, channels]."""
    require_memory(name, (len(encoded), *shape), np.dtype(dtype).itemsize)
    frames = np.empty((len(encoded), *shape), dtype)
    mode = _MODES.get(shape[2] if len(shape) == 3 else 1)
    for step, data in enumerate(encoded):
        with _open(data, f"step {step}: {name}") as image:
            if image.size != (shape[1], shape[0]):
                raise Unreadable(f"step {step}: {name} is {image.height}x{image.width}, not {list(shape)}.")
            has_16_bits = image.mode.startswith("I")
            if (dtype == "uint8" and has_16_bits) or (dtype == "uint16" and not has_16_bits):
                raise Unreadable(f"step {step}: {name} has pixels of the kind {image.mode}, not {dtype}.")
            pixels = np.asarray(image.convert(mode) if dtype == "uint8" and image.mode != mode else image)
        if dtype == "float32":  # TFDS keeps a float image's bytes in the four channels of a PNG
            pixels = pixels.view("<f4")
        frames[step] = pixels.reshape(shape)
    return frames


def frame_shape(data: bytes, name: str) -> tuple[int, int, int]:
    """Returns an encoded frame's height, width and number of channels."""
    with _open(data, name) as image:
        return image.height, image.width, len(image.getbands())


def encode_png(frame: np.ndarray) -> bytes:
    """Returns the PNG of a frame that is uint8 [height, width, 1 or 3]."""
    stream = io.BytesIO()
    Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame).save(stream, "PNG", compress_level=3)
    return stream.getvalue()


def _open(data: bytes, name: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
    except UnidentifiedImageError:
        raise Unreadable(f"{name} is neither a PNG nor a JPEG image.") from None
