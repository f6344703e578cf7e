"""The layers that Keras lacks: observation scaling inside the model, and a quick small convolution."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.specs.spaces import Feature, Field

MAX_DEVIATIONS = 10.0  # a standardised value is clipped to this


def uniform_start(fan_in: int) -> dict[str, Any]:
    """Returns a layer's options for PyTorch's initialisation, with which most published settings were tuned."""
    bound = 1 / math.sqrt(fan_in)
    names = ("kernel_initializer", "bias_initializer")
    return {name: keras.initializers.RandomUniform(-bound, bound) for name in names}


def is_picture(field: Field) -> bool:
    return field.dtype == "uint8" and len(field.shape) > 1


def is_wide(field: Field) -> bool:
    """Returns whether the field can hold differences that float32 drops, as a position in metres on the globe does."""
    return field.dtype in ("float64", "int32", "uint32", "int64", "uint64")


def varies(mean: np.ndarray, deviation: np.ndarray, *, in_float64: bool) -> np.ndarray:
    """Returns where values with these statistics differ by more than rounding."""
    return deviation > (1e-10 if in_float64 else 1e-7) * np.abs(mean) + 1e-30


class Encode(keras.layers.Layer):
    """Turns one field into floats: bytes scaled to [0, 1], discrete values one-hot, other numbers as they are."""

    def __init__(self, field: Field, frame_stack: int, *, float64: bool = False) -> None:
        super().__init__(dtype="float32", autocast=False)
        self._float_dtype = tf.float64 if float64 else tf.float32
        self._field = field
        self._frame_stack = frame_stack

    def call(self, values: tf.Tensor) -> tf.Tensor:
        if self._field.counts:
            return self._one_hot(values)
        floats = tf.cast(values, self._float_dtype)
        if self._field.dtype == "uint8":
            floats = floats * (1 / self._field.high)
        return floats if floats.shape.rank > 1 else floats[:, None]

    def _one_hot(self, values: tf.Tensor) -> tf.Tensor:
        counts = self._for_stacked_elements(self._field.counts)
        starts = self._for_stacked_elements(self._field.starts)
        # Each output stands for one element, and for one value of it.
        output_elements = np.repeat(np.arange(counts.size), counts)
        output_values = np.concatenate(
            [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]
        )
        flat = tf.reshape(tf.cast(values, tf.int64), [-1, counts.size])
        return tf.cast(tf.gather(flat, output_elements, axis=1) == output_values, tf.float32)

    def _for_stacked_elements(self, numbers: Sequence[int]) -> np.ndarray:
        """Repeats a number for each element of a frame, to give one for each element of the flattened stack."""
        shape = self._field.shape
        frames = np.broadcast_to(np.reshape(numbers, shape), (1, self._frame_stack, *shape))
        return self._field.join_frames(frames).ravel()


class Standardize(keras.layers.Layer):
    """Shifts and scales by statistics that are weights, so they are saved, shared and exported with the rest."""

    def __init__(self, field: Field, frame_stack: int, *, exact: bool = False) -> None:
        """If it is `exact`, it also takes float64, and subtracts the mean before it rounds to float32."""
        super().__init__(dtype="float32", autocast=False)
        self.field = field
        self._frame_stack = frame_stack
        shape = field.stacked_shape(frame_stack) or (1,)
        self.shift = self.add_weight(name="shift", shape=shape, initializer="zeros", trainable=False)
        self.scale = self.add_weight(name="scale", shape=shape, initializer="ones", trainable=False)
        # Until there are statistics, nothing is clipped.
        unlimited = keras.initializers.Constant(np.finfo(np.float32).max)
        self.limit = self.add_weight(name="limit", shape=(), initializer=unlimited, trainable=False)
        self.remainder = None  # what the mean has beyond `shift`, which is a float32
        if exact:
            self.remainder = self.add_weight(
                name="remainder", shape=shape, initializer="zeros", trainable=False
            )
        self.built = True

    def call(self, values: tf.Tensor) -> tf.Tensor:
        if values.dtype == tf.float64:
            centred = tf.cast(values - tf.cast(self.shift, tf.float64), tf.float32) - self.remainder
        else:
            centred = values - self.shift
        return tf.clip_by_value(centred * self.scale, -self.limit, self.limit)

    def set_statistics(self, mean: np.ndarray, deviation: np.ndarray) -> None:
        """Sets the weights from statistics that have one frame's shape. A feature that never varied is only shifted."""
        self.limit.assign(MAX_DEVIATIONS)
        if self.field.dtype == "uint8":  # which Encode has scaled
            mean = mean / self.field.high
            deviation = deviation / self.field.high
            if is_picture(self.field):  # one scale for all pixels, so that a thing looks the same anywhere
                deviation = np.full_like(deviation, np.sqrt(np.mean(deviation**2)))
        in_float64 = self.remainder is not None and is_wide(self.field)
        statistics = [
            (self.shift, mean),
            (self.scale, 1 / np.where(varies(mean, deviation, in_float64=in_float64), deviation, 1)),
        ]
        if self.remainder is not None:
            statistics.append((self.remainder, mean - np.asarray(mean, np.float32)))
        for weight, values in statistics:
            frames = np.broadcast_to(values, (1, self._frame_stack, *self.field.shape))
            weight.assign(self.field.join_frames(frames).reshape(weight.shape).astype(np.float32))


class FillMissing(keras.layers.Layer):
    """Puts 0, which is the mean once standardised, for each NaN of a table's row.

    A flag for each nullable feature follows the row, since that a value is missing often says something.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__(dtype="float32", autocast=False)
        first_columns = np.cumsum([0, *(feature.width for feature in features)])[:-1]
        self._nullable_columns = first_columns[[feature.nullable for feature in features]]

    def call(self, raw: tf.Tensor, scaled: tf.Tensor) -> tf.Tensor:
        # From the raw values, because clipping need not keep a NaN.
        missing = tf.math.is_nan(tf.reshape(tf.cast(raw, tf.float32), [-1, *scaled.shape[1:]]))
        filled = tf.where(missing, 0.0, scaled)
        if not len(self._nullable_columns):
            return filled
        return tf.concat(
            [filled, tf.gather(tf.cast(missing, tf.float32), self._nullable_columns, axis=1)], axis=1
        )


class PatchConv(keras.layers.Conv2D):
    """A convolution as one matrix product, which XLA runs faster on small grids.

    It has no padding, and its size has to be a multiple of its stride.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
        stride = self.strides[0]
        size = self.kernel_size[0] // stride
        if stride > 1:  # each block of stride x stride pixels becomes one pixel
            height, width = (side - side % stride for side in inputs.shape[1:3])
            inputs = tf.nn.space_to_depth(inputs[:, :height, :width], stride)
            kernel = tf.transpose(tf.reshape(kernel, [size, stride, size, -1]), [0, 2, 1, 3])
        height, width = (side - size + 1 for side in inputs.shape[1:3])
        shifted = [
            inputs[:, top : top + height, left : left + width] for top in range(size) for left in range(size)
        ]
        patches = tf.reshape(tf.concat(shifted, -1), [-1, size * size * inputs.shape[-1]])
        return tf.reshape(patches @ tf.reshape(kernel, [-1, self.filters]), [-1, height, width, self.filters])


class LayerNormalization(keras.layers.LayerNormalization):
    """Normalises over the last axis. XLA fuses this form better than Keras', which costs as much as a dense layer."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        values = tf.cast(inputs, tf.float32)
        centred = values - tf.reduce_mean(values, -1, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + self.epsilon)
        return tf.cast(centred * scale * self.gamma + self.beta, self.compute_dtype)


def layer_normalization(dtype: str | None = None) -> keras.layers.Layer:
    return LayerNormalization(epsilon=1e-5, dtype=dtype)
