"""A copy of a store's observations on a GPU. A frame crosses once, and stacks are gathered there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.replay.buffer import ReplayBuffer, rows_between

_MAX_UPLOAD_BYTES = 32 << 20
_MIN_UPLOAD_ROWS = 64


class DeviceCache:
    """Rows are kept as bytes, since a GPU has no variables of some types."""

    def __init__(self, buffer: ReplayBuffer, names: Sequence[str], device: str) -> None:
        self._buffer, self._device = buffer, device
        self._arrays = [buffer.arrays[name] for name in names]
        self._heads = np.zeros_like(buffer.heads)  # up to which each stream has been copied
        with tf.device(device):
            self._copies = [tf.Variable(tf.zeros((len(a), a[0].nbytes), tf.uint8)) for a in self._arrays]
        # Under XLA both work in place. TensorFlow's own scatter would, to be deterministic, go through the host.
        self._write = tf.function(self._scatter, autograph=False, jit_compile=True)
        self._read = tf.function(self._gather, autograph=False, jit_compile=True)

    def catch_up(self, progress: Callable[[], None] = lambda: None) -> None:
        """Copies the rows that the store has gained. Rows never change, so its heads say which they are."""
        buffer = self._buffer
        slots = buffer.slots(*rows_between(np.maximum(self._heads, buffer.tails), buffer.heads))
        most = 1 << max(_MAX_UPLOAD_BYTES // sum(a[0].nbytes for a in self._arrays), 1).bit_length() - 1
        for start in range(0, len(slots), most):
            part = slots[start : start + most]
            # Each size is compiled, so there are few. The padding writes the zero row over itself.
            size = min(max(1 << (len(part) - 1).bit_length(), _MIN_UPLOAD_ROWS), most)
            part = np.pad(part, (0, size - len(part)))
            with tf.device(self._device):
                rows = [tf.constant(a[part].reshape(size, -1).view(np.uint8)) for a in self._arrays]
                self._write(tf.constant(part[:, None]), rows)
            progress()
        self._heads = buffer.heads.copy()

    def observations(self, frame_slots: Any) -> tuple[tf.Tensor, ...]:
        """As `ReplayBuffer.observations`, on the device."""
        with tf.device(self._device):
            return self._read(tf.convert_to_tensor(frame_slots))

    def _scatter(self, slots: tf.Tensor, rows: list[tf.Tensor]) -> None:
        for copy, new in zip(self._copies, rows, strict=True):
            # Integer sums are the same in any order, so this needs no slow, deterministic kind of scatter.
            copy.assign(tf.tensor_scatter_nd_add(copy, slots, new - tf.gather(copy, slots[:, 0])))

    def _gather(self, slots: tf.Tensor) -> tuple[tf.Tensor, ...]:
        leaves = []
        for copy, array in zip(self._copies, self._arrays, strict=True):
            shape = (*slots.shape, *array.shape[1:], *[array.itemsize] * (array.itemsize > 1))
            data = tf.reshape(tf.gather(copy, slots), shape)
            leaves.append(data != 0 if array.dtype == bool else tf.bitcast(data, array.dtype))
        return tuple(leaves)
