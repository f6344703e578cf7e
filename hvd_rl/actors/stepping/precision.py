"""Notices a float64 observation that varies only in digits which its float32 space drops."""

import numpy as np

_OBSERVATIONS = 256  # that are watched
_FEWEST_LEVELS = 16  # that float32 has to leave within an element's range
# A smaller value, or a smaller share of it, may be a constant with a solver's rounding errors.
_SMALLEST_SIZE = 10
_SMALLEST_SHARE = 1e-9


class Precision:
    """Watches the first values of one field, before they are stored as float32."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._count = 0
        self._low: np.ndarray | float = np.inf
        self._high: np.ndarray | float = -np.inf

    @property
    def is_watching(self) -> bool:
        return self._count < _OBSERVATIONS

    def watch(self, values: np.ndarray) -> str | None:
        """Takes [rows, elements]. After the last that it watches, it returns the problem if there is one."""
        low = self._low = np.minimum(self._low, values.min(axis=0))
        high = self._high = np.maximum(self._high, values.max(axis=0))
        self._count += len(values)
        if self.is_watching:
            return None
        size = np.abs(low)
        spread = high - low
        is_lost = spread < _FEWEST_LEVELS * np.finfo(np.float32).eps * size
        is_real = (size > _SMALLEST_SIZE) & (spread > _SMALLEST_SHARE * size)
        for element in np.flatnonzero(is_lost & is_real):
            return (
                f"{self._name}[{element}] varies by only {spread[element]:.3g} around {low[element]:.9g}, and "
                "that is lost in float32, which its space states. Give the space dtype=np.float64, or if such small "
                "differences mean nothing, return float32."
            )
        return None
