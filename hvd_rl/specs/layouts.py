"""Which axes of an array are an image's frames, channels, height and width. Only its shape can tell."""

from typing import Literal

# "none" is no image. "CH(FW)" is only ever stored: channels first, with stacked frames side by side.
Layout = Literal["none", "HW", "HWC", "CHW", "FHWC", "FCHW", "CH(FW)"]

SMALLEST_IMAGE = 3  # pixels a side; no convolution fits a smaller one
_COLOURS = 4  # an end axis up to this long is seldom a side
_USUAL_FRAMES = 16


def layout_of(shape: tuple[int, ...]) -> Layout:
    if len(shape) == 4:
        first = _channels_lead(*shape[1:])
        side = min(shape[2:] if first else shape[1:3])
        if side >= SMALLEST_IMAGE and shape[0] <= max(side, _USUAL_FRAMES):
            return "FCHW" if first else "FHWC"
    if len(shape) == 3:
        return "CHW" if _channels_lead(*shape) else "HWC"
    return "HW" if len(shape) == 2 else "none"


def _channels_lead(first: int, middle: int, last: int) -> bool:
    """An image's sides are alike, and its channels are fewer. In doubt they come last."""
    if min(middle, last) < SMALLEST_IMAGE:
        return False
    if middle == last:
        return first < last or (first > last > _COLOURS)
    nearer_square = middle**2 > first * last
    few = first <= _COLOURS or 2 * first <= middle or nearer_square
    return last > _COLOURS and first < min(middle, last) and few


def is_ambiguous(shape: tuple[int, ...]) -> bool:
    """Whether the channels might as well be at the other end."""
    layout = layout_of(shape)
    if layout in ("none", "HW"):
        return False
    first, middle, last = shape[-3:]
    channels, side = (first, last) if layout.endswith("CHW") else (last, first)
    if min(shape[-3:]) < SMALLEST_IMAGE or 2 * channels <= min(side, middle):
        return False
    square = side == middle != channels
    return not (square and (channels < side or layout.endswith("HWC")))
