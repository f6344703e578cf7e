"""The layers that Keras lacks: observation scaling inside the model, and noisy dense layers."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.random_key import Key
from hvd_rl.specs.spaces import Field

_MAX_DEVIATIONS = 10.0


def uniform_start(fan_in: int) -> dict[str, Any]:
    """PyTorch's initialisation, with which most of the published settings were tuned."""
    bound = 1 / math.sqrt(fan_in)
    names = ("kernel_initializer", "bias_initializer")
    return {name: keras.initializers.RandomUniform(-bound, bound) for name in names}


class Encode(keras.layers.Layer):
    """One field to floats: bytes scaled to [0, 1], discrete values one-hot, other numbers as they are."""

    def __init__(self, field: Field, frame_stack: int) -> None:
        super().__init__(dtype="float32", autocast=False)
        self._field, self._frame_stack = field, frame_stack

    def call(self, values: tf.Tensor) -> tf.Tensor:
        field = self._field
        if not field.counts:
            floats = tf.cast(values, tf.float32)
            floats = floats * (1 / field.high) if field.dtype == "uint8" else floats
            return floats if floats.shape.rank > 1 else floats[:, None]
        counts, starts = (
            field.join_frames(
                np.broadcast_to(np.reshape(per, field.shape), (1, self._frame_stack, *field.shape))
            )
            for per in (field.counts, field.starts)
        )
        # Which element and which value of it each output stands for.
        elements = np.repeat(np.arange(counts.size), counts.ravel())
        own = np.concatenate([np.arange(n) + s for n, s in zip(counts.ravel(), starts.ravel(), strict=True)])
        flat = tf.reshape(tf.cast(values, tf.int64), [-1, counts.size])
        return tf.cast(tf.gather(flat, elements, axis=1) == own, tf.float32)


class Standardize(keras.layers.Layer):
    """Shifts and scales by statistics that are weights, so they are saved, shared and exported with the rest."""

    def __init__(self, field: Field, frame_stack: int) -> None:
        super().__init__(dtype="float32")
        self.field, self._frame_stack = field, frame_stack
        shape = field.stacked_shape(frame_stack) or (1,)
        self.shift = self.add_weight(shape=shape, initializer="zeros", trainable=False)
        self.scale = self.add_weight(shape=shape, initializer="ones", trainable=False)
        # Until there are statistics, nothing is clipped.
        unlimited = keras.initializers.Constant(np.finfo(np.float32).max)
        self.limit = self.add_weight(shape=(), initializer=unlimited, trainable=False)
        self.built = True

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value((values - self.shift) * self.scale, -self.limit, self.limit)

    def set_statistics(self, mean: np.ndarray, deviation: np.ndarray) -> None:
        """Both have the shape of one frame. A feature that never varied is only shifted."""
        self.limit.assign(_MAX_DEVIATIONS)
        if self.field.dtype == "uint8":  # which Encode has scaled
            mean, deviation = mean / self.field.high, deviation / self.field.high
            if len(self.field.shape) > 1:  # one scale for all pixels, so that a thing looks the same anywhere
                deviation = np.full_like(deviation, np.sqrt(np.mean(deviation**2)))
        varies = deviation > 1e-7 * np.abs(mean) + 1e-30
        for weight, values in [(self.shift, mean), (self.scale, 1 / np.where(varies, deviation, 1))]:
            frames = np.broadcast_to(values, (1, self._frame_stack, *self.field.shape))
            weight.assign(self.field.join_frames(frames).reshape(weight.shape).astype(np.float32))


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
        shifted = [inputs[:, i : i + height, j : j + width] for i in range(size) for j in range(size)]
        patches = tf.reshape(tf.concat(shifted, -1), [-1, size * size * inputs.shape[-1]])
        return tf.reshape(patches @ tf.reshape(kernel, [-1, self.filters]), [-1, height, width, self.filters])


class HeadDense(keras.layers.Dense):
    """A dense layer with factorised Gaussian noise as an option (Fortunato et al., 2018)."""

    def __init__(self, inputs: int, units: int, *, noisy: bool = False, gain: float | None = None) -> None:
        start = {"kernel_initializer": keras.initializers.Orthogonal(gain)} if gain else uniform_start(inputs)
        super().__init__(units, dtype="float32", **start)
        self._noisy = noisy
        self.build((None, inputs))

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self._noisy:
            spread = keras.initializers.Constant(0.5 / math.sqrt(input_shape[-1]))
            self.kernel_spread = self.add_weight(shape=self.kernel.shape, initializer=spread)
            self.bias_spread = self.add_weight(shape=self.bias.shape, initializer=spread)

    def apply(self, inputs: tf.Tensor, key: Key | None) -> tf.Tensor:
        """Without a key there is no noise."""
        if not self._noisy or key is None:
            return tf.matmul(inputs, self.kernel) + self.bias
        noise = key.normal([sum(self.kernel.shape)])
        before, after = tf.split(tf.sign(noise) * tf.sqrt(tf.abs(noise)), list(self.kernel.shape))
        kernel = self.kernel + self.kernel_spread * (before[:, None] * after)
        return tf.matmul(inputs, kernel) + self.bias + self.bias_spread * after


class Stream:
    """Hidden layers and a linear output. `output_gain` asks for the tanh and orthogonal start of PPO."""

    def __init__(
        self,
        widths: list[int],
        *,
        layer_norm: bool = False,
        noisy: bool = False,
        output_gain: float | None = None,
    ) -> None:
        gains = [output_gain and math.sqrt(2)] * (len(widths) - 2) + [output_gain]
        self._activation = tf.tanh if output_gain else tf.nn.relu
        self._dense = [
            HeadDense(inputs, units, noisy=noisy, gain=gain)
            for inputs, units, gain in zip(widths, widths[1:], gains, strict=False)
        ]
        self._norms = [layer_normalization("float32") for _ in widths[1:-1]] if layer_norm else []
        for norm, width in zip(self._norms, widths[1:], strict=False):
            norm.build((None, width))
        self.weights = [weight for layer in self._dense + self._norms for weight in layer.weights]

    def __call__(self, values: tf.Tensor, key: Key | None) -> tf.Tensor:
        for index, dense in enumerate(self._dense):
            values = dense.apply(values, key and key.fold(str(index)))
            if dense is not self._dense[-1]:
                values = self._activation(self._norms[index](values) if self._norms else values)
        return values


def layer_normalization(dtype: str | None = None) -> keras.layers.Layer:
    return keras.layers.LayerNormalization(epsilon=1e-5, dtype=dtype)
