"""Finds features whose variation is lost in float32, such as a northing of 5,412,345 m that varies by 0.2 m."""

import math

import numpy as np

_FEW_VALUES = 16
_SCREENED_ROWS = 500


def lost_in_float32(values: np.ndarray) -> str | None:
    """Returns what is lost and how to keep it, to follow the feature's name; or None if float32 will do."""
    if len(np.unique(_as_float32(values[:_SCREENED_ROWS]))) > _FEW_VALUES + 3:  # NaN and infinities aside
        return None
    values = values[np.isfinite(values)].astype(float)
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    magnitude = max(-low, high)
    if not 10 < magnitude < 1e38 or high - low <= 1e-9 * magnitude:
        return None
    digits = -math.ceil(math.log10(high - low))
    offset = round((low + high) / 2, digits)
    # Neither float64's own rounding errors count, nor what an offset would not bring back.
    grain = 1e-11 * magnitude
    distinct = len(np.unique(_as_float32(np.round((values - offset) / grain))))
    if distinct < 8 or high - low > 1e-3 * magnitude:
        return None
    left = len(np.unique(_as_float32(values)))
    if left > _FEW_VALUES or distinct < 3 * left:
        return None
    return (
        f"varies only from {low:.12g} to {high:.12g}, and the network's float32 leaves {left} of its "
        f"{distinct:,} values. Subtract {offset:.{max(digits, 0)}f} from it, in the log and wherever the policy acts"
    )


def _as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
