"""Catches a value that is finite but absurd, as from a solver that has diverged, before it is stored.

One such value in the replay buffer, or in the statistics that scale all others, spoils every later update.
"""

from typing import NamedTuple

import numpy as np

from hvd_rl.specs.rows import FLOAT32_MAX

_ORDINARY = 1e11  # no value up to this size is doubted
_GREATEST_JUMP = 1e8  # beyond it, as a multiple of the largest size that the same element has had
# The squares of larger ones, or of their sums over an episode, overflow a float32.
LARGEST_REWARD = 1e15
LARGEST_OBSERVATION = 4e18
_NO_BOUND = 1e30


class Absurdity(NamedTuple):
    row: int
    element: int
    problem: str  # completes "... is 1e30, which is"


class Magnitudes:
    """Judges the values of one column by those before them. Whatever lies within finite `bounds` is sound."""

    def __init__(self, elements: int, largest: float, bounds: np.ndarray | None = None) -> None:
        self._largest = largest
        self._largest_seen = np.zeros(elements)
        self._vouched_for = np.full(elements, _ORDINARY)
        if bounds is not None:
            sizes = np.abs(bounds.astype(float)).max(axis=0)
            are_real = (sizes < _NO_BOUND) & ~np.isin(sizes, (2.0**63, 2.0**64))
            self._vouched_for[are_real] = np.maximum(sizes[are_real], _ORDINARY)

    def find_absurd(self, values: np.ndarray) -> Absurdity | None:
        """Takes [rows, elements], and returns the first value that cannot be meant."""
        floats = values if values.dtype.kind == "f" else values.astype(float)
        sizes = np.abs(floats, order="F" if len(values) > values.shape[1] else "C")  # quickest to reduce
        largest_now = sizes.max(axis=0)
        if not float(largest_now.max()) <= _ORDINARY:  # also true of NaN
            seen = self._largest_seen
            limits = np.where(seen > 0, np.minimum(seen * _GREATEST_JUMP, self._largest), self._largest)
            absurd = np.argwhere(~(sizes <= np.maximum(limits, self._vouched_for)))
            if len(absurd):
                row, element = absurd[0].tolist()
                return Absurdity(row, element, self._problem(float(sizes[row, element]), seen[element]))
        np.maximum(self._largest_seen, largest_now, out=self._largest_seen)
        return None

    def _problem(self, size: float, largest_seen: float) -> str:
        if not size <= FLOAT32_MAX:
            return "not finite as a float32"
        if size > self._largest:
            return "too large to learn from"
        return f"absurd after values of at most {largest_seen:.3g} in size"
