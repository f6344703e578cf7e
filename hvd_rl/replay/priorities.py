"""Prioritized replay (Schaul et al., 2016): the priorities of a rank's transitions, and a tree to draw by them."""

import itertools
import math

import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, Rows

_MIN_PRIORITY = 1e-6  # keeps a transition with no error within reach
_CHILDREN = 16  # of each node: a wide, shallow tree needs few NumPy calls


class SumTree:
    """Finds indices in proportion to their weights, for whole arrays of draws at once."""

    def __init__(self, size: int) -> None:
        # Each level is [parents, _CHILDREN]. The leaves come first, and the children of the root last.
        parents = math.ceil(size / _CHILDREN)
        leaves = np.zeros((parents, _CHILDREN), np.float32)
        self._levels: list[np.ndarray] = [leaves]
        while parents > 1:
            parents = math.ceil(parents / _CHILDREN)
            self._levels.append(np.zeros((parents, _CHILDREN), np.float64))
        self.weights = leaves.reshape(-1)  # a view, by index

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum(dtype=np.float64))

    def totals_around(self, index: int) -> tuple[float, float]:
        """Returns the sum of the weights before the index, and that of the others."""
        before = 0.0
        for level in self._levels:
            index, child = divmod(index, _CHILDREN)
            before += level[index, :child].sum(dtype=np.float64)
        return before, self.total - before

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        """Sets weights. The sums above are recomputed, not adjusted, so they never drift or depend on history."""
        self.weights[indices] = weights
        nodes = indices
        for level, level_above in itertools.pairwise(self._levels):
            nodes = np.unique(nodes // _CHILDREN)
            level_above.reshape(-1)[nodes] = level[nodes].sum(axis=1, dtype=np.float64)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Returns the index at each fraction of the total, which must be positive. No index of weight 0 is found."""
        remaining = fractions.reshape(-1) * self.total  # [draws]: how far into its node each draw lies
        draws = np.arange(len(remaining))
        nodes = np.zeros(len(remaining), np.int64)
        for level in reversed(self._levels):
            child_weights = level[nodes]  # [draws, _CHILDREN]
            child_ends = child_weights.cumsum(axis=1, dtype=np.float64)
            # Rounding must not carry a draw past the end of the last child.
            remaining = remaining.clip(0, np.nextafter(child_ends[:, -1], 0))
            chosen = (child_ends > remaining[:, None]).argmax(axis=1)
            remaining -= child_ends[draws, chosen] - child_weights[draws, chosen]
            nodes = nodes * _CHILDREN + chosen
        return nodes.reshape(fractions.shape)


class Priorities:
    """Gives each slot a weight: its priority to the power of `exponent`, or 0 if it holds no usable transition."""

    def __init__(self, buffer: ReplayBuffer, exponent: float) -> None:
        self._buffer = buffer
        self._exponent = exponent
        self.tree = SumTree(len(buffer.arrays["kind"]))
        self.highest = 1.0  # the weight of a new transition: the highest that any rank has seen
        # The errors that `update` has held back. Checkpoints save them under these names.
        self.deferred: Rows = {
            "deferred_slots": np.zeros(0, np.int64),
            "deferred_errors": np.zeros(0, np.float32),
        }

    def admit(self, slots: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Weighs the slots that were just written, by default with the highest weight so far.

        The oldest steps, whose frames the new rows have overwritten, lose their weight.
        """
        is_step = self._buffer.arrays["kind"][slots] != NO_STEP
        step_weights = self.highest if weights is None else weights
        self.tree.set(slots, np.where(is_step, step_weights, 0))
        self.tree.set(self._buffer.cut_off_slots(), 0)

    def update(self, slots: np.ndarray, errors: np.ndarray, *, defer: bool = False) -> None:
        """Sets priorities from the errors of drawn slots, or with `defer` keeps them for the next call.

        Call it before more rows are written, so that each slot still holds the transition that was drawn.
        """
        slots = np.append(self.deferred["deferred_slots"], slots)  # which also flattens them
        errors = np.append(self.deferred["deferred_errors"], errors)
        if defer:
            self.deferred = {"deferred_slots": slots, "deferred_errors": errors}
            return
        self.deferred = {"deferred_slots": slots[:0], "deferred_errors": errors[:0]}
        weights = (np.abs(errors, dtype=np.float64) + _MIN_PRIORITY) ** self._exponent
        # A slot that was drawn several times takes its last error, which is its first in reverse.
        unique_slots, reversed_indices = np.unique(slots[::-1], return_index=True)
        self.tree.set(unique_slots, weights[::-1][reversed_indices])
        self.highest = float(weights.max(initial=self.highest))
