"""The priorities of one shard's transitions (Schaul et al., 2016)."""

import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.sum_tree import SumTree
from hvd_rl.specs.rows import Rows

_FLOOR = 1e-6  # keeps a transition with no error within reach


class Priorities:
    """A slot's weight is its priority to the power alpha, or 0 if it holds no usable transition."""

    def __init__(self, buffer: ReplayBuffer, exponent: float) -> None:
        self._buffer, self._exponent = buffer, exponent
        self.tree = SumTree(len(buffer.arrays["kind"]))
        self.highest = 1.0  # the weight of a new transition: the highest that any rank has seen
        self.deferred: Rows = {
            "deferred_slots": np.zeros(0, np.int64),
            "deferred_errors": np.zeros(0, np.float32),
        }

    def admit(self, slots: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Call with the slots that were just written."""
        is_step = self._buffer.arrays["kind"][slots] != 0
        self.tree.set(slots, np.where(is_step, self.highest if weights is None else weights, 0))
        self.tree.set(self._buffer.cut_off_slots(), 0)

    def update(self, slots: np.ndarray, errors: np.ndarray, *, defer: bool = False) -> None:
        """Call before anything is written, so that no slot has changed hands since it was drawn."""
        slots, errors = (
            np.append(old, new) for old, new in zip(self.deferred.values(), (slots, errors), strict=True)
        )
        self.deferred = {
            name: new if defer else new[:0] for name, new in zip(self.deferred, (slots, errors), strict=True)
        }
        if defer:
            return
        weights = (np.abs(errors, dtype=np.float64).ravel() + _FLOOR) ** self._exponent
        latest_slots, latest = np.unique(slots.ravel()[::-1], return_index=True)
        self.tree.set(latest_slots, weights[::-1][latest])
        self.highest = float(weights.max(initial=self.highest))
