"""Infers from an array's shape which of its axes are an image's frames (F), channels (C), height (H) and width (W)."""

from typing import Literal

# "none" is not an image. "CH(FW)" is never inferred, only stored: channels first, with stacked frames side by side.
Layout = Literal["none", "HW", "HWC", "CHW", "FHWC", "FCHW", "CH(FW)"]

SMALLEST_IMAGE = 3  # pixels a side; no convolution fits a smaller one
_MAX_COLOURS = 4  # a first or last axis up to this long is seldom a side
_MAX_USUAL_FRAMES = 16


def layout_of(shape: tuple[int, ...]) -> Layout:
    """Returns the likeliest layout of an array of this shape."""
    if len(shape) == 2:
        return "HW"
    if len(shape) == 3:
        return "CHW" if _channels_come_first(*shape) else "HWC"
    if len(shape) == 4:
        frames, *image = shape
        channels_first = _channels_come_first(*image)
        shorter_side = min(image[1:] if channels_first else image[:2])
        if shorter_side >= SMALLEST_IMAGE and frames <= max(shorter_side, _MAX_USUAL_FRAMES):
            return "FCHW" if channels_first else "FHWC"
    return "none"


def _channels_come_first(first: int, middle: int, last: int) -> bool:
    """Judges three axes by the rule that an image's sides are alike and its channels fewer. In doubt they come last."""
    if min(middle, last) < SMALLEST_IMAGE:
        return False
    if middle == last:
        return first < last or first > last > _MAX_COLOURS
    if last <= _MAX_COLOURS or first >= min(middle, last):
        return False
    last_two_are_squarer = middle**2 > first * last  # than the first two
    return first <= _MAX_COLOURS or 2 * first <= middle or last_two_are_squarer


def is_ambiguous(shape: tuple[int, ...]) -> bool:
    """Returns whether an image's channels might as well be at the other end than `layout_of` puts them."""
    layout = layout_of(shape)
    if layout in ("none", "HW"):
        return False
    first, middle, last = shape[-3:]
    if min(first, middle, last) < SMALLEST_IMAGE:
        return False
    channels_first = layout.endswith("CHW")
    channels = first if channels_first else last
    outer_side = last if channels_first else first
    if 2 * channels <= min(outer_side, middle):
        return False
    if outer_side == middle != channels:  # a square, which is in doubt only if it is led by many channels
        return channels_first and channels > outer_side
    return True
