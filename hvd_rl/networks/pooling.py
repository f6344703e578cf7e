"""Max pooling whose gradient a GPU computes with the same bits on every run.

A GPU's own gradient of max pooling adds in any order, so XLA refuses it under `cluster.deterministic`. These layers
take the maximum of slices instead. As in the usual pooling, the first of several equal values gets the gradient.
"""

import functools
import math

import keras
import tensorflow as tf

_IMAGE_AXES = (2, 1)  # the width first, so that ties go to the first value in reading order


def pools_by_slices() -> bool:
    """Returns whether training may run on a GPU. On a CPU, TensorFlow's own pooling is quicker, and repeats."""
    return bool(tf.config.get_visible_devices("GPU"))


class MaxPool(keras.layers.MaxPooling2D):
    """Max pooling with "same" padding."""

    def __init__(self, size: int, stride: int) -> None:
        super().__init__(size, stride, padding="same")

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and pools_by_slices()):
            return super().call(inputs)
        for axis in _IMAGE_AXES:
            inputs = _pooled_along(inputs, axis, self.pool_size[0], self.strides[0])
        return inputs


def _pooled_along(images: tf.Tensor, axis: int, size: int, stride: int) -> tf.Tensor:
    length = images.shape[axis]
    last_start = (math.ceil(length / stride) - 1) * stride
    missing = max(last_start + size - length, 0)
    padding = [[0, 0]] * images.shape.rank
    padding[axis] = [missing // 2, missing - missing // 2]
    padded = tf.pad(images, padding, constant_values=images.dtype.min)
    earlier_axes = (slice(None),) * axis
    shifted = [padded[(*earlier_axes, slice(shift, shift + last_start + 1, stride))] for shift in range(size)]
    return functools.reduce(tf.maximum, shifted)


class AdaptiveMaxPool(keras.layers.Layer):
    """Pools an image of any size to `side` x `side`, with the windows of PyTorch's AdaptiveMaxPool2d."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        for axis in _IMAGE_AXES:
            lines = tf.unstack(inputs, axis=axis)
            windows = [
                lines[index * len(lines) // self._side : math.ceil((index + 1) * len(lines) / self._side)]
                for index in range(self._side)
            ]
            inputs = tf.stack([functools.reduce(tf.maximum, window) for window in windows], axis)
        return inputs
