"""Keeps illegal actions out of every maximum, softmax and draw."""

from __future__ import annotations

from hvd_rl.cluster.tensorflow_import import tf

# Finite, so that multiplying it by a probability of 0 gives 0 and not NaN.
_NEVER = -1e30


def legal_only(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the scores [batch, actions] with the illegal ones far below any other. An empty mask allows all."""
    return tf.where(mask | ~tf.reduce_any(mask, axis=-1, keepdims=True), scores, _NEVER)


def best_action(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.argmax(legal_only(scores, mask), axis=-1, output_type=tf.int32)


def pick(weights: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
    """Returns the action at the fraction `draw` [batch] of the weights [batch, actions], never one of weight 0."""
    ends = tf.cumsum(weights, axis=-1)
    reached = (ends >= draw[:, None] * ends[:, -1:]) & (weights > 0)
    # The first that is reached has to score highest, since TensorFlow's argmax may take any of equal values.
    descending = tf.range(weights.shape[-1], 0, -1, dtype=tf.float32)
    return tf.argmax(tf.where(reached, descending + 1, tf.sign(weights)), axis=-1, output_type=tf.int32)


def of_action(values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """Returns `values[i, action[i]]` of values [batch, actions] or [batch, actions, atoms].

    It is a product, because a gather's gradient is slow on CPUs and unordered on GPUs.
    """
    chosen = tf.one_hot(action, values.shape[1], dtype=values.dtype)
    if values.shape.rank != 2:
        chosen = chosen[:, :, None]
    return tf.reduce_sum(values * chosen, axis=1)


def cross_entropy(scores: tf.Tensor, action: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns how far the soft maximum of the legal scores exceeds the action's, which counts as legal."""
    legal = mask | tf.one_hot(action, scores.shape[-1], on_value=True, off_value=False)
    return tf.reduce_logsumexp(legal_only(scores, legal), axis=-1) - of_action(scores, action)
