"""The range of returns that a categorical head represents, where that is fitted to the returns."""

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.td_losses import rescaled

_EMPTY = 1e-12  # an end that no return has moved yet lies this far from 0
_ROOM = 2.0  # an end moves to this multiple of the return that passed it, so that it seldom has to


class ReturnRange:
    """Two ends around 0, which only move outwards. That changes the size of all Q-values, but not their order.

    The methods take returns in the unit of a batch's rewards, as [lowest, highest]. `bounds` are those that no
    episode can pass.
    """

    def __init__(self, settings: QHeadSettings) -> None:
        self._settings = settings
        self.atom_count = settings.atom_count
        low = min(settings.value_min or 0, -_EMPTY)
        high = max(settings.value_max or 0, _EMPTY)
        self.ends = keras.Variable(np.array([low, high], np.float32), trainable=False)

    def support(self) -> tf.Tensor:
        """Returns the values that the atoms stand for."""
        low, high = self.ends[0], self.ends[1]
        return low + (high - low) * np.linspace(0, 1, self.atom_count, dtype=np.float32)

    def cover(self, returns: np.ndarray, bounds: np.ndarray) -> None:
        """Moves each end that these returns pass."""
        ends = self.ends.numpy()
        is_passed = _lies_beyond(self._on_atoms(returns), ends)
        if is_passed.any():
            roomy = np.clip(_ROOM * returns, *bounds)
            self.ends.assign(np.where(is_passed, self._on_atoms(roomy), ends))

    def double(self, *, down: bool, up: bool, bounds: np.ndarray) -> None:
        """Moves these ends outwards by the range's width, and stops at a bound that lies on the way."""
        if not (down or up):
            return
        ends = self.ends.numpy()
        moved = ends + (ends[1] - ends[0]) * np.array([-float(down), float(up)], np.float32)
        bounds = self._on_atoms(bounds.clip(-1e30, 1e30))
        is_on_the_way = _lies_beyond(bounds, ends) & _lies_beyond(moved, bounds)
        self.ends.assign(np.where(is_on_the_way, bounds, moved))

    def rescale(self, factor: float) -> None:
        """Makes the atoms stand for the same returns in another unit."""
        if not self._settings.value_rescaling:
            self.ends.assign(self.ends.numpy() * np.float32(factor))

    def _on_atoms(self, returns: np.ndarray) -> np.ndarray:
        return np.asarray(rescaled(returns.astype(np.float32), self._settings))


def _lies_beyond(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns whether the first value is below the lower end, and the second above the upper, by more than rounding."""
    margin = 1e-5 * (ends[1] - ends[0])
    return np.array([values[0] < ends[0] - margin, values[1] > ends[1] + margin])
