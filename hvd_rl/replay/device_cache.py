"""A copy of a replay buffer's observations on a GPU, so that a frame is uploaded once and stacks are gathered there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.replay.buffer import ReplayBuffer, rows_between

_MAX_UPLOAD_BYTES = 32 << 20
_MIN_UPLOAD_ROWS = 64


class DeviceCache:
    """Keeps each named column as a variable of [slots, bytes], since a GPU has no variables of some dtypes."""

    def __init__(self, buffer: ReplayBuffer, names: Sequence[str], device: str) -> None:
        self._buffer = buffer
        self._device = device
        self._host_arrays = [buffer.arrays[name] for name in names]
        self._uploaded_heads = np.zeros_like(buffer.heads)  # the position up to which each stream is copied
        with tf.device(device):
            self._variables = [
                tf.Variable(tf.zeros((len(array), array[0].nbytes), tf.uint8)) for array in self._host_arrays
            ]
        # Under XLA both work in place. TensorFlow's own scatter would, to be deterministic, go through the host.
        self._compiled_scatter = tf.function(self._scatter, autograph=False, jit_compile=True)
        self._compiled_gather = tf.function(self._gather, autograph=False, jit_compile=True)

    def catch_up(self, progress: Callable[[], None] = lambda: None) -> None:
        """Uploads the rows that the buffer has gained, and calls `progress` after each part.

        Rows never change once written, so the buffer's heads say which are new.
        """
        buffer = self._buffer
        first_new_positions = np.maximum(self._uploaded_heads, buffer.tails)
        new_slots = buffer.slots(*rows_between(first_new_positions, buffer.heads))
        row_bytes = sum(array[0].nbytes for array in self._host_arrays)
        max_rows = _power_of_two_at_most(max(_MAX_UPLOAD_BYTES // row_bytes, 1))
        for start in range(0, len(new_slots), max_rows):
            self._upload(new_slots[start : start + max_rows], max_rows)
            progress()
        self._uploaded_heads = buffer.heads.copy()

    def observations(self, frame_slots: np.ndarray | tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns what `ReplayBuffer.observations` does, as tensors on the device."""
        with tf.device(self._device):
            return self._compiled_gather(tf.convert_to_tensor(frame_slots))

    def _upload(self, slots: np.ndarray, max_rows: int) -> None:
        # XLA compiles once for each size, so sizes are powers of two. The padding writes the zero row over itself.
        size = min(max(_power_of_two_at_least(len(slots)), _MIN_UPLOAD_ROWS), max_rows)
        slots = np.pad(slots, (0, size - len(slots)))
        with tf.device(self._device):
            rows = [tf.constant(array[slots].reshape(size, -1).view(np.uint8)) for array in self._host_arrays]
            self._compiled_scatter(tf.constant(slots[:, None]), rows)

    def _scatter(self, slots: tf.Tensor, rows: list[tf.Tensor]) -> None:
        """Writes rows of [size, bytes] to slots of [size, 1], by adding their difference from what is there.

        Integer sums are the same in any order, so this needs no slow, deterministic kind of scatter.
        """
        for variable, new_bytes in zip(self._variables, rows, strict=True):
            difference = new_bytes - tf.gather(variable, slots[:, 0])
            variable.assign(tf.tensor_scatter_nd_add(variable, slots, difference))

    def _gather(self, slots: tf.Tensor) -> tuple[tf.Tensor, ...]:
        leaves = []
        for variable, array in zip(self._variables, self._host_arrays, strict=True):
            shape = [*slots.shape, *array.shape[1:]]
            if array.itemsize > 1:
                shape.append(array.itemsize)  # `tf.bitcast` joins this axis into one wider element
            data = tf.reshape(tf.gather(variable, slots), shape)
            leaves.append(data != 0 if array.dtype == bool else tf.bitcast(data, array.dtype))
        return tuple(leaves)


def _power_of_two_at_most(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _power_of_two_at_least(count: int) -> int:
    return 1 << (count - 1).bit_length()
