"""A gradient's norm with the same bits in whichever order a kernel adds.

Without determinism, XLA picks a GPU's kernels by timing them. Two GPUs may then add the same floats in other orders.
"""

from collections.abc import Sequence

import tensorflow as tf

_SMALLEST_SCALE = 1e-30  # whose reciprocal is still a float32


def order_free_norm(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the global norm of finite gradients. Its only reductions are a maximum and a sum of integers."""
    flat = tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)
    scale = tf.maximum(tf.reduce_max(tf.abs(flat)), _SMALLEST_SCALE)
    # The largest square becomes this many units, which is as many as leave the sum inside an int64.
    units = 2.0 ** (62 - flat.shape[0].bit_length())
    squares = tf.cast(tf.round(tf.square(flat * (1 / scale)) * units), tf.int64)
    return scale * tf.sqrt(tf.cast(tf.reduce_sum(squares), flat.dtype) / units)
