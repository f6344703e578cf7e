"""A log's continuous actions and their bounds. A bound that the log does not state is infinite.

Bounds as an array have the shape [2, elements]: the lows, then the highs.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.spaces.action_range import MOST_ACTIONS
from hvd_rl.specs.spaces import ActionSpec

SUPPORTED = "An action is one whole number, or floats of any shape."
ROUNDING = 1e-3  # the share of its range by which a logged action may pass a bound
# Networks divide by an element's range, so one that never varied gets this share of its value on either side.
_LEAST_MARGIN = 1e-4
_MOST_BOUNDS_SHOWN = 8


def box_action(
    shape: Iterable[int], low: ArrayLike = -np.inf, high: ArrayLike = np.inf, dtype: str | None = None
) -> ActionSpec:
    """Returns the spec of a Box. Give a `dtype` only if a space states one: it marks the bounds as an env's."""
    shape = tuple(map(int, shape))
    if min(shape, default=1) < 1 or math.prod(shape) > MOST_ACTIONS:
        raise Unreadable(f"has actions of shape {list(shape)}; they may hold 1 to {MOST_ACTIONS:,} numbers.")
    lows = np.broadcast_to(np.asarray(low, float), shape).ravel()
    highs = np.broadcast_to(np.asarray(high, float), shape).ravel()
    if not (lows <= highs).all():
        raise Unreadable("its action space has a lower bound that is not below the upper one.")
    return ActionSpec(
        len(lows), shape=shape, low=tuple(lows.tolist()), high=tuple(highs.tolist()), dtype=dtype
    )


def unstated_action(
    shape: tuple[int, ...], dtype: DTypeLike, runs: Iterable[np.ndarray]
) -> ActionSpec | None:
    """Returns a Box for continuous actions and None for discrete ones, in a log that states no space.

    Many writers store a discrete action as a float, so one number is continuous only if it has a fraction.
    `shape` is that of one step's action. `runs` of logged actions are read only until that is settled.
    """
    single_number = all(size == 1 for size in shape)
    if np.dtype(dtype).kind == "f":
        continuous = not single_number or any(map(_has_fractions, runs))
        return box_action(shape) if continuous else None
    if not single_number:
        raise Unreadable(f"has compound actions: integers of shape {list(shape)} per step. {SUPPORTED}")
    return None


def _has_fractions(values: np.ndarray) -> bool:
    return bool((np.isfinite(values) & (values != np.floor(values))).any())


def same_elements(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Returns whether two shapes differ only by axes of length 1, or one is the other laid flat."""
    first_axes = [size for size in first if size != 1]
    second_axes = [size for size in second if size != 1]
    one_is_flat = min(len(first_axes), len(second_axes)) == 1
    return math.prod(first) == math.prod(second) and (first_axes == second_axes or one_is_flat)


def bounds_of(action: ActionSpec) -> np.ndarray:
    return np.array([action.low, action.high])


def states_bounds(action: ActionSpec) -> bool:
    """Returns whether any of the bounds is finite."""
    return bool(np.isfinite(bounds_of(action)).any())


def within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Returns whether the inner bounds pass the outer ones by no more than rounding."""
    inner_low, inner_high = inner
    outer_low, outer_high = outer
    width = np.nan_to_num(outer_high - outer_low, posinf=1)
    magnitude = np.abs(np.nan_to_num(outer, posinf=0, neginf=0))
    slack_below, slack_above = ROUNDING * width + 1e-6 * magnitude
    return bool(((inner_low >= outer_low - slack_below) & (inner_high <= outer_high + slack_above)).all())


def with_finite_bounds(action: ActionSpec, extent: np.ndarray) -> ActionSpec:
    """Returns the Box with the data's `extent` in place of the bounds that are infinite."""
    open_sides = action.open_sides
    if not open_sides.any():
        return action
    stated = bounds_of(action)
    bounds = np.where(open_sides, np.clip(extent, *stated), stated)
    low, high = bounds
    margin = _LEAST_MARGIN * np.where(low == 0, 1, np.abs(low)) * (low == high)
    low, high = (bounds + open_sides * [-margin, margin]).astype(np.float32).tolist()
    return replace(action, low=tuple(low), high=tuple(high), dtype=None)


def from_normalized(actions: np.ndarray, action: ActionSpec) -> np.ndarray:
    """Returns flat actions with -1 moved to each element's lower bound, and 1 to its upper one."""
    low, high = bounds_of(action)
    stretched: np.ndarray = (high + low) / 2 + actions * (high - low) / 2
    return stretched.astype(np.float32)


def bounds_text(low: Iterable[float], high: Iterable[float]) -> str:
    """Returns "[0, 1] x [2, 3]", or one interval if all elements have the same."""
    intervals = [f"[{lowest:.6g}, {highest:.6g}]" for lowest, highest in zip(low, high, strict=True)]
    if len(set(intervals)) == 1:
        return intervals[0]
    if len(intervals) > _MOST_BOUNDS_SHOWN:
        intervals = [*intervals[:_MOST_BOUNDS_SHOWN], "..."]
    return " x ".join(intervals)
