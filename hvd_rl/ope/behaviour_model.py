"""A model of the behaviour policy: what the log tends to do in each state, and what it has all but never tried.

It is a small MLP whose training is a pure function of its tensors, so that a process compiles it once for all
fits. A Keras optimizer works on variables, and would compile again for each, which takes longer than the fit.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from hvd_rl.networks.compiling import compiled
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.ope.state_basis import with_bins

MAX_UPDATES = 2000

_HIDDEN_UNITS = (64, 64)
_BATCH_SIZE = 128
_CHUNK_UPDATES = 50  # between two looks at the validation steps
_PATIENCE_CHUNKS = 5
_VALIDATION_SHARE = 0.15
_MAX_VALIDATION_STEPS = 4000
_LEARNING_RATE = 5e-3
_AVERAGING_STEP = 0.03
_MIN_LOG_DEVIATION = -5.0
_ILLEGAL_LOGIT = -1e4
# A Discrete action is untried where the behaviour policy gives it less than this share of a uniform probability.
_UNTRIED_PROBABILITY = 0.02
# A Box's action is untried where it lies more than this many deviations from the behaviour policy's mean.
_UNTRIED_DEVIATIONS = 3.0

_Weights = list[tf.Tensor]  # each layer's kernel and bias


class Behaviour(NamedTuple):
    """The behaviour policy at each step of a log. Both arrays are [steps, width]."""

    mean: np.ndarray  # of the logged action, which for Discrete ones is their probabilities
    deviation: np.ndarray | None  # of a Box's action

    def at(self, steps: np.ndarray) -> "Behaviour":
        return Behaviour(self.mean[steps], None if self.deviation is None else self.deviation[steps])

    def untried_share(self, policy: np.ndarray, logged: np.ndarray) -> float:
        """Returns the share of a policy's actions that the behaviour policy all but never takes."""
        if self.deviation is None:
            limit = _UNTRIED_PROBABILITY / self.mean.shape[1]
            doubted = policy * (self.mean < limit)
            # The model may be too sure, which shows in how often the log took those very actions.
            return (
                float(doubted.sum() / len(policy))
                if np.sum(doubted * logged) <= limit * doubted.sum()
                else 0.0
            )
        distance = np.sqrt(np.mean(np.square((policy - self.mean) / self.deviation), axis=1))
        return float(np.mean(distance > _UNTRIED_DEVIATIONS))

    def divergence(self, first: np.ndarray, second: np.ndarray) -> float:
        """Returns the mean KL divergence of two policies' Box actions, if each had the behaviour policy's noise."""
        return float(0.5 * np.mean(np.sum(np.square((first - second) / self.deviation), axis=1)))


def fit_behaviour(steps: LoggedSteps, max_updates: int = MAX_UPDATES) -> Behaviour:
    """Fits the model until it stops improving on a share of the steps that it does not learn from."""
    generator = np.random.default_rng(0)
    inputs = with_bins(steps.features)[steps.state]
    offsets = np.zeros_like(steps.action) if steps.mask is None else np.where(steps.mask, 0, _ILLEGAL_LOGIT)
    columns = [np.asarray(column, np.float32) for column in (inputs, offsets, steps.action)]
    shuffled = generator.permutation(len(inputs))
    validation = shuffled[: min(math.ceil(_VALIDATION_SHARE * len(inputs)), _MAX_VALIDATION_STEPS)]
    training = shuffled[len(validation) :] if len(inputs) > 1 else shuffled
    width = steps.action.shape[1]

    with tf.device("/CPU:0"):  # The network is tiny, and an estimate should not depend on the device.
        weights = _initial_weights(generator, inputs.shape[1], width if steps.discrete else 2 * width)
        zeros = [tf.zeros_like(weight) for weight in weights]
        state = _TrainingState(weights, average=weights, first_moment=zeros, second_moment=zeros)
        best = weights
        losses: list[float] = []
        for chunk in range(math.ceil(max_updates / _CHUNK_UPDATES)):
            rows = generator.choice(training, (_CHUNK_UPDATES, _BATCH_SIZE))
            batches = [tf.constant(column[rows]) for column in columns]
            state = _compiled_chunk(steps.discrete)(state, batches, tf.constant(chunk, tf.float32))
            losses.append(
                float(_loss(steps.discrete, state.average, *(column[validation] for column in columns)))
            )
            if np.argmin(losses) == chunk:
                best = state.average
            elif chunk - np.argmin(losses) >= _PATIENCE_CHUNKS:
                break
        outputs = _forward(best, columns[0]).numpy()
    if steps.discrete:
        return Behaviour(special.softmax(outputs + columns[1], axis=1), None)
    return Behaviour(outputs[:, :width], np.exp(outputs[:, width:].clip(_MIN_LOG_DEVIATION)))


def _initial_weights(generator: np.random.Generator, inputs: int, outputs: int) -> _Weights:
    """Returns random weights with an output layer of zeros."""
    weights = []
    for fan_in, fan_out in itertools.pairwise([inputs, *_HIDDEN_UNITS]):
        weights += [generator.uniform(-1, 1, shape) / fan_in**0.5 for shape in ((fan_in, fan_out), fan_out)]
    weights += [np.zeros((_HIDDEN_UNITS[-1], outputs)), np.zeros(outputs)]
    return [tf.constant(weight, tf.float32) for weight in weights]


def _forward(weights: _Weights, inputs: tf.Tensor) -> tf.Tensor:
    hidden = inputs
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        hidden = tf.nn.relu(tf.matmul(hidden, kernel) + bias)
    return tf.matmul(hidden, weights[-2]) + weights[-1]


def _loss(
    discrete: bool, weights: _Weights, inputs: tf.Tensor, logit_offsets: tf.Tensor, action: tf.Tensor
) -> tf.Tensor:
    """Returns the negative log-likelihood of the logged actions."""
    outputs = _forward(weights, inputs)
    if discrete:
        return -tf.reduce_mean(tf.reduce_sum(action * tf.nn.log_softmax(outputs + logit_offsets), axis=1))
    mean, log_deviation = tf.split(outputs, 2, axis=1)
    log_deviation = tf.maximum(log_deviation, _MIN_LOG_DEVIATION)
    return tf.reduce_mean(log_deviation + 0.5 * tf.square((action - mean) * tf.exp(-log_deviation)))


class _TrainingState(NamedTuple):
    weights: _Weights
    average: _Weights  # trails the weights, and so lacks their jitter
    first_moment: _Weights
    second_moment: _Weights


@functools.cache
def _compiled_chunk(discrete: bool) -> tf.types.experimental.Callable:
    """Returns a function that takes Adam's steps on a chunk of batches."""

    def run_chunk(state: _TrainingState, batches: list[tf.Tensor], chunk: tf.Tensor) -> _TrainingState:
        def update(index: tf.Tensor, state: _TrainingState) -> tuple[tf.Tensor, _TrainingState]:
            with tf.GradientTape() as tape:
                tape.watch(state.weights)
                loss = _loss(discrete, state.weights, *(column[index] for column in batches))
            count = chunk * _CHUNK_UPDATES + tf.cast(index + 1, tf.float32)
            return index + 1, _adam_step(state, tape.gradient(loss, state.weights), count)

        _, state = tf.while_loop(lambda index, _: index < _CHUNK_UPDATES, update, (0, state))
        return state

    return compiled(run_chunk, xla=True)


def _adam_step(state: _TrainingState, gradients: _Weights, count: tf.Tensor) -> _TrainingState:
    """Returns the state after update number `count`, which counts from 1."""
    first_moment = _moved_towards(state.first_moment, gradients, 0.1)
    second_moment = _moved_towards(state.second_moment, [tf.square(gradient) for gradient in gradients], 0.01)
    rate = _LEARNING_RATE * tf.sqrt(1 - 0.99**count) / (1 - 0.9**count)
    weights = [
        weight - rate * first / (tf.sqrt(second) + 1e-8)
        for weight, first, second in zip(state.weights, first_moment, second_moment, strict=True)
    ]
    average = _moved_towards(state.average, weights, _AVERAGING_STEP)
    return _TrainingState(weights, average, first_moment, second_moment)


def _moved_towards(averages: _Weights, latest: _Weights, share: float) -> _Weights:
    return [old + share * (new - old) for old, new in zip(averages, latest, strict=True)]
