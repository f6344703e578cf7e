"""Tells what a Box's logged numbers are: amounts in the env's units, [-1, 1] for the whole range, or choices."""

from collections.abc import Mapping

import numpy as np

from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.spaces.action_range import MOST_LEVELS, ask_for_labels
from hvd_rl.datasets.spaces.box_actions import ROUNDING, bounds_text, within

# Actions are held back by a limit if this many lie just inside it and none beyond. A policy's thin tail is no
# such wall, so the wider band also needs a share of all actions. A band is a share of the range.
_LEAST_AT_LIMIT = 8
_SHARE_BY_BAND = {0.1: 0.05, 0.01: 0.0}
_STEPS_PER_LEVEL = 10  # With fewer, any quantity has few different values.


def normalized_bounds(elements: int) -> np.ndarray:
    """Returns the bounds of normalized actions, as [2, elements]."""
    return np.array([[-1.0], [1.0]]).repeat(elements, axis=1)


def are_normalized(actions: np.ndarray, bounds: np.ndarray) -> bool | None:
    """Returns whether actions [steps, elements] are normalized, or None if they fit either reading."""
    normalized = normalized_bounds(bounds.shape[1])
    if not len(actions) or not np.isfinite(bounds).all() or np.allclose(bounds, normalized):
        return False
    extent = np.array([actions.min(axis=0), actions.max(axis=0)])
    if not within(extent, normalized):
        return False
    if not within(extent, bounds):
        return True
    if _are_held_back(actions, normalized, bounds) == _are_held_back(actions, bounds, normalized):
        return None
    return _are_held_back(actions, normalized, bounds)


def _are_held_back(actions: np.ndarray, limits: np.ndarray, other_limits: np.ndarray) -> bool:
    """Returns whether the actions crowd against those of the `limits` that the `other_limits` would let them pass."""
    low, high = limits
    other_low, other_high = other_limits
    for band, least_share in _SHARE_BY_BAND.items():
        width = band * (high - low)
        at_low = (actions <= low + width) & (other_low < low - width)
        at_high = (actions >= high - width) & (other_high > high + width)
        if (at_low | at_high).any(axis=1).sum() >= max(_LEAST_AT_LIMIT, least_share * actions.size):
            return True
    return False


def units_doubt(extent: np.ndarray, stated: np.ndarray, bounds: np.ndarray, format_name: str) -> str | None:
    """Returns the question to ask if actions may not be in the units of these bounds. `stated` are the log's own."""
    normalized = normalized_bounds(bounds.shape[1])
    if not np.isfinite(bounds).all():  # [-1, 1] cannot stand for those
        return None
    if "RLlib" in format_name:  # It normalizes by default, whatever space it states, and does not clip.
        fills_bounds = (np.abs(extent - bounds) <= 0.02 * (bounds[1] - bounds[0])).all()
        in_doubt = not (np.allclose(bounds, normalized) or fills_bounds)
    elif np.isfinite(stated).all() and np.allclose(stated, bounds):
        in_doubt = False
    else:
        is_wider = (np.abs(bounds) > 1 + ROUNDING).any()
        in_doubt = within(extent, normalized) and bool(is_wider or np.allclose(stated, normalized))
    if not in_doubt:
        return None
    return (
        f"its actions span {bounds_text(*extent)}, and the bounds are {bounds_text(*bounds)}. If [-1, 1] stands for "
        "the whole range, as in most of RLlib's logs, set dataset.actions_normalized=true. If they are in the "
        "env's own units, set dataset.actions_normalized=false."
    )


def choices_doubt(level_counts: Mapping[float, int]) -> str | None:
    """Returns the question to ask if a quantity has so few values that none between them may exist."""
    steps = sum(level_counts.values())
    if not 1 < len(level_counts) <= MOST_LEVELS or steps < _STEPS_PER_LEVEL * len(level_counts):
        return None
    values = listing(f"{value:g}" for value in sorted(level_counts))
    return (
        f"its {steps:,} actions are only {values}. If those are all the choices, {ask_for_labels(level_counts)} "
        "with the preset offline. If any amount between them can be taken, set dataset.continuous_actions=true "
        "with the preset offline-continuous."
    )


def indices_doubt(level_counts: Mapping[float, int], bounds: np.ndarray) -> str | None:
    """Returns the question to ask if whole numbers look like the numbers of choices, and not like amounts."""
    count = len(level_counts)
    low, high = bounds.ravel()
    count_from_zero = 1 < count <= MOST_LEVELS and sorted(level_counts) == list(range(count))
    if not count_from_zero or (low >= 0 and high <= count):
        return None
    return (
        f"its actions are 0 to {count - 1}, which look like numbered choices, and the bounds are "
        f"{bounds_text(*bounds)}. If they are amounts in the env's units, set dataset.actions_normalized=false."
    )
