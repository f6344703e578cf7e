"""A convolution with spectral normalisation (Miyato et al., 2018), in the form of PyTorch's parametrisation.

Keras' own layer overwrites the kernel with the normalised one. This one keeps the kernel, and divides it at each call,
so the gradient also flows through the divisor.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.training_mode import active_mode

_TINY = 1e-30
_UNITS = 2.0**40  # of the largest term of a sum, which leaves an int64 room for four million terms


class SpectralConv(keras.layers.Conv2D):
    """Divides its kernel, as a matrix of [inputs of a patch, filters], by an estimate of its largest singular value.

    The estimate comes from two stored singular vectors. They take one step of power iteration in each update.
    """

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        left, _, right = np.linalg.svd(self.kernel.numpy().reshape(-1, self.filters), full_matrices=False)
        self.input_vector = self._add_vector("input_vector", left[:, 0])
        self.filter_vector = self._add_vector("filter_vector", right[0])

    def _add_vector(self, name: str, values: np.ndarray) -> keras.Variable:
        vector = self.add_weight(
            name=name, shape=values.shape, initializer="zeros", trainable=False, autocast=False
        )
        vector.assign(values)
        return vector

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        mode = active_mode()
        if training and mode and mode.claim_update(self):
            self.iterate()
        return super().call(inputs)

    def iterate(self) -> None:
        """Moves both vectors towards the kernel's first singular vectors."""
        matrix = tf.stop_gradient(self._as_matrix(self.kernel))
        filter_vector = _unit_vector(_order_free_sum(matrix * self.input_vector[:, None], axis=0))
        self.filter_vector.assign(filter_vector)
        self.input_vector.assign(_unit_vector(_order_free_sum(matrix * filter_vector, axis=1)))

    def convolution_op(self, inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
        singular_value = tf.reduce_sum(
            self._as_matrix(kernel) * self.input_vector[:, None] * self.filter_vector
        )
        return super().convolution_op(inputs, kernel / tf.cast(singular_value, inputs.dtype))

    def _as_matrix(self, kernel: Any) -> tf.Tensor:
        return tf.reshape(tf.cast(tf.convert_to_tensor(kernel), tf.float32), [-1, self.filters])


def _unit_vector(vector: tf.Tensor) -> tf.Tensor:
    return vector * tf.math.rsqrt(_order_free_sum(tf.square(vector), axis=0) + _TINY)


def _order_free_sum(terms: tf.Tensor, axis: int) -> tf.Tensor:
    """Sums integers. No allreduce evens the vectors out, so two GPUs have to round alike whatever their kernels."""
    largest = tf.maximum(tf.reduce_max(tf.abs(terms)), _TINY)
    total = tf.reduce_sum(tf.cast(terms / largest * _UNITS, tf.int64), axis)
    return tf.cast(total, tf.float32) / _UNITS * largest
