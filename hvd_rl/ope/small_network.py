"""The small MLP of fitted Q evaluation and its AdamW, as pure functions of their tensors.

A verdict is 20 fits from scratch, side by side in threads, and pure functions compile once for all of them. Keras'
optimizers work only on variables under TensorFlow, so each thread would need its own and would compile again, which
costs as much as four fits.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.networks.compiling import compiled

_HIDDEN_UNITS = (64, 64)
_BATCH_SIZE = 128
_CHUNK_UPDATES = 250  # in one compiled call
_LEARNING_RATE = 5e-3
_WEIGHT_DECAY = 0.01
_BETA_1 = 0.9
_BETA_2 = 0.998
_TARGET_STEP = 0.5


class Layer(NamedTuple):
    kernel: tf.Tensor
    bias: tf.Tensor


Weights = list[Layer]
# A scalar, from the weights, the target's weights and a batch. A batch is a named tuple of columns.
Loss = Callable[[Weights, Weights, Any], tf.Tensor]


def initial_weights(generator: np.random.Generator, inputs: int, outputs: int) -> Weights:
    """Returns random weights with an output layer of zeros."""
    weights = []
    for fan_in, fan_out in itertools.pairwise([inputs, *_HIDDEN_UNITS, outputs]):
        kernel = generator.uniform(-1, 1, (fan_in, fan_out)) / fan_in**0.5
        bias = generator.uniform(-1, 1, fan_out) / fan_in**0.5
        weights.append(Layer(tf.constant(kernel, tf.float32), tf.constant(bias, tf.float32)))
    weights[-1] = tf.nest.map_structure(tf.zeros_like, weights[-1])
    return weights


def forward(weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
    """Returns the network's outputs. RMS normalisation bounds them, also far from the data."""
    *hidden_layers, output_layer = weights
    hidden = inputs
    for layer in hidden_layers:
        hidden = hidden @ layer.kernel + layer.bias
        hidden = tf.nn.relu(hidden * tf.math.rsqrt(tf.reduce_mean(hidden * hidden, -1, keepdims=True) + 1e-5))
    return hidden @ output_layer.kernel + output_layer.bias


class _TrainingState(NamedTuple):
    weights: Weights
    target: Weights
    first_moment: Weights
    second_moment: Weights


class Regression:
    """Minimises one loss with AdamW, at a rate that falls to 0, while a target network trails the weights.

    It keeps nothing but its compiled loop, so any number of threads can fit with it at once.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._run_chunk = compiled(self._chunk, xla=True)

    def fit(
        self,
        weights: Weights,
        rows: np.ndarray,
        batches_at: Callable[[np.ndarray], Any],
        updates: int,
        generator: np.random.Generator,
    ) -> Weights:
        """Returns the weights after shuffled passes over `rows`. `updates` is rounded up to whole chunks.

        `batches_at` takes some of those rows, as [updates, batch], and returns the loss's columns at them.
        """
        chunks = max(1, math.ceil(updates / _CHUNK_UPDATES))
        samples = chunks * _CHUNK_UPDATES * _BATCH_SIZE
        passes = generator.permuted(np.tile(rows, (math.ceil(samples / len(rows)), 1)), axis=1)
        rows_by_chunk = passes.ravel()[-samples:].reshape(chunks, _CHUNK_UPDATES, _BATCH_SIZE)

        zeros = tf.nest.map_structure(tf.zeros_like, weights)
        state = _TrainingState(weights, target=weights, first_moment=zeros, second_moment=zeros)
        total_updates = _float32(chunks * _CHUNK_UPDATES)
        for chunk, chunk_rows in enumerate(rows_by_chunk):
            batches = tf.nest.map_structure(_float32, batches_at(chunk_rows))
            state = self._run_chunk(state, batches, _float32(chunk * _CHUNK_UPDATES), total_updates)
        return state.weights

    def _chunk(
        self, state: _TrainingState, batches: Any, updates_done: tf.Tensor, total_updates: tf.Tensor
    ) -> _TrainingState:
        def update(index: tf.Tensor, state: _TrainingState) -> tuple[tf.Tensor, _TrainingState]:
            count = updates_done + tf.cast(index, tf.float32) + 1
            batch = tf.nest.map_structure(lambda column: column[index], batches)
            with tf.GradientTape() as tape:
                tape.watch(state.weights)
                loss = self._loss(state.weights, state.target, batch)
            gradients = tape.gradient(loss, state.weights)
            learning_rate = _LEARNING_RATE * (1 - count / total_updates)
            return index + 1, _adamw_step(state, gradients, learning_rate, count)

        _, state = tf.while_loop(lambda index, _: index < _CHUNK_UPDATES, update, (0, state))
        return state


def _adamw_step(
    state: _TrainingState, gradients: Weights, learning_rate: tf.Tensor, count: tf.Tensor
) -> _TrainingState:
    """Returns the state after update number `count`, which counts from 1."""
    first_moment = _moved_towards(state.first_moment, gradients, 1 - _BETA_1)
    squares = tf.nest.map_structure(lambda gradient: gradient * gradient, gradients)
    second_moment = _moved_towards(state.second_moment, squares, 1 - _BETA_2)
    bias_correction = tf.sqrt(1 - _BETA_2**count) / (1 - _BETA_1**count)

    def stepped(weight: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        direction = bias_correction * first / (tf.sqrt(second) + 1e-8)
        return weight - learning_rate * (direction + _WEIGHT_DECAY * weight)

    weights = tf.nest.map_structure(stepped, state.weights, first_moment, second_moment)
    target = _moved_towards(state.target, weights, _TARGET_STEP)
    return _TrainingState(weights, target, first_moment, second_moment)


def _moved_towards(averages: Weights, latest: Weights, share: float) -> Weights:
    return tf.nest.map_structure(lambda old, new: old + share * (new - old), averages, latest)


def _float32(values: np.ndarray | int) -> tf.Tensor:
    return tf.constant(np.asarray(values, np.float32))
