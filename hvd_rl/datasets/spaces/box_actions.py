"""Tells a log's continuous actions from discrete ones. A bound that the log does not state is infinite."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.spaces.action_range import MOST_ACTIONS
from hvd_rl.specs.spaces import ActionSpec

SUPPORTED = "An action is one whole number, or floats of any shape."


def box_action(
    shape: Iterable[int], low: Any = -np.inf, high: Any = np.inf, dtype: str | None = None
) -> ActionSpec:
    shape = tuple(map(int, shape))
    if min(shape, default=1) < 1 or math.prod(shape) > MOST_ACTIONS:
        raise Unreadable(f"has actions of shape {list(shape)}; they may hold 1 to {MOST_ACTIONS:,} numbers.")
    low, high = (np.broadcast_to(np.asarray(bound, float), shape).ravel() for bound in (low, high))
    if not (low <= high).all():
        raise Unreadable("its action space has a lower bound that is not below the upper one.")
    return ActionSpec(len(low), shape=shape, low=tuple(low.tolist()), high=tuple(high.tolist()), dtype=dtype)


def unstated_action(shape: tuple[int, ...], dtype: Any, runs: Iterable[np.ndarray]) -> ActionSpec | None:
    """A Box, or None for discrete actions. `shape` is one step's, and `runs` are read only as far as needed.

    Many writers store a discrete action as a float, so one number is continuous only if it has a fraction.
    """
    single = all(size == 1 for size in shape)
    if np.dtype(dtype).kind == "f":
        continuous = not single or any((np.isfinite(run) & (run != np.floor(run))).any() for run in runs)
        return box_action(shape) if continuous else None
    if not single:
        raise Unreadable(f"has compound actions: integers of shape {list(shape)} per step. {SUPPORTED}")
    return None


def same_elements(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes differ only by axes of length 1, or one is the other laid flat."""
    axes = [[size for size in shape if size != 1] for shape in (first, second)]
    return math.prod(first) == math.prod(second) and (axes[0] == axes[1] or min(map(len, axes)) == 1)


def states_bounds(action: ActionSpec) -> bool:
    return bool(np.isfinite([action.low, action.high]).any())


def from_normalized(actions: np.ndarray, action: ActionSpec) -> np.ndarray:
    """Flat actions, with -1 moved to each element's lower bound and 1 to its upper one."""
    low, high = np.array([action.low, action.high])
    scaled: np.ndarray = (high + low) / 2 + actions * (high - low) / 2
    return scaled.astype(np.float32)


def bounds_text(low: Any, high: Any) -> str:
    pairs = [f"[{a:.6g}, {b:.6g}]" for a, b in zip(low, high, strict=True)]
    return pairs[0] if len(set(pairs)) == 1 else " x ".join(pairs[:8]) + " x ..." * (len(pairs) > 8)
