"""Samples indices in proportion to their weights, for whole arrays of draws at once."""

import numpy as np

_WIDTH = 16  # children per node: a wide, shallow tree needs few NumPy calls


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first, each [nodes above, _WIDTH]
        while not self._levels or size > 1:
            size = -(-size // _WIDTH)
            self._levels.append(np.zeros((size, _WIDTH), np.float64 if self._levels else np.float32))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum(dtype=np.float64))

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        """Sums are recomputed, not adjusted, so they never drift and do not depend on history."""
        self.weights[indices] = weights
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            indices = np.unique(indices // _WIDTH)
            above.reshape(-1)[indices] = below[indices].sum(1, dtype=np.float64)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The index at each fraction of the total, which must be positive. Never one of weight 0."""
        rest = fractions.reshape(-1) * self.total
        nodes, each = np.zeros(len(rest), np.int64), np.arange(len(rest))
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(1, dtype=np.float64)
            rest = rest.clip(0, np.nextafter(ends[:, -1], 0))  # rounding must not carry a draw past the end
            child = (ends > rest[:, None]).argmax(1)
            rest -= ends[each, child] - children[each, child]
            nodes = nodes * _WIDTH + child
        return nodes.reshape(fractions.shape)
