"""Tries out whether a loss gives the same results on a whole batch as on its parts. It changes no weight."""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.agents.agent import LossFunction, Networks
from hvd_rl.networks import keras_internals
from hvd_rl.networks.agent_protocol import named_batch
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.training_mode import TrainingMode, running_in
from hvd_rl.plugins.made_up_batch import made_up_columns
from hvd_rl.plugins.variable_reads import ReadRecorder

_BATCH_SIZE = 7
_FIRST_PART_SIZE = 3
_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}  # relative, by `agent.precision`

_SLOWER = "So every rank computes the whole batch, which is no faster than one rank."
_UNSEEDED = (
    f"two calls on the same batch differ, and the seed will not fix the weights. {_SLOWER} "
    "Draw random numbers with `key`, or with keras.random and a layer's SeedGenerator."
)
_MIXES_SAMPLES = (
    f"a sample's result depends on the rest of its batch. {_SLOWER} "
    "Keras' BatchNormalization and Dropout, and `networks.batch_mean` in a loss, need no such help."
)


class _Results(NamedTuple):
    """What one call of the loss gave."""

    per_sample: np.ndarray  # [losses, priorities and each metric; samples]
    penalty: float  # the sum of the regularisers
    state: list[np.ndarray]  # the weights that the call may have moved
    # Whether it drew from a SeedGenerator that no layer of the network or the loss holds. Such a one follows no key,
    # and no checkpoint has it. Outside the trial it would give other numbers at each call.
    drew_without_key: bool = False

    def arrays(self) -> list[np.ndarray]:
        return [*self.per_sample, np.asarray(self.penalty), *self.state]


class _FixedMeans(TrainingMode):
    """Leaves out the means over the job's batch, which are right at any split."""

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        return tf.fill(values.shape[1:], 0.5)


class SplitTrial:
    """Calls a loss on a made-up batch: whole, whole again, and in two parts."""

    def __init__(self, loss: LossFunction, networks: Networks, loss_layer: keras.layers.Layer | None) -> None:
        self._loss = loss
        self._networks = networks
        self._online_weights = list(networks.online.weights)
        if loss_layer:
            self._online_weights += loss_layer.weights
        self._trial_values = _without_zero_weights([*self._online_weights, *networks.target.weights])

    def obstacle(self) -> str | None:
        """Returns a warning that says why replicas cannot each compute a part of a batch, or None if they can."""
        try:
            with tf.device("/CPU:0"):
                whole = self._call(range(_BATCH_SIZE))
                again = self._call(range(_BATCH_SIZE))
                first = self._call(range(_FIRST_PART_SIZE))
                second = self._call(range(_FIRST_PART_SIZE, _BATCH_SIZE))
        except Exception:  # either the real batches suit it better, or the first update says what is wrong
            return None
        if whole.drew_without_key or not self._agree(whole, again):
            return _UNSEEDED
        first_share = _FIRST_PART_SIZE / _BATCH_SIZE
        per_sample = np.concatenate([first.per_sample, second.per_sample], 1)
        penalty = first_share * first.penalty + (1 - first_share) * second.penalty
        # Each replica keeps the state that its part leaves, so both have to be the whole batch's.
        if all(self._agree(whole, _Results(per_sample, penalty, part.state)) for part in (first, second)):
            return None
        return _MIXES_SAMPLES

    def _call(self, samples: range) -> _Results:
        online = self._networks.online
        whole_batch = named_batch(online.agent, made_up_columns(online, _BATCH_SIZE))
        batch = tf.nest.map_structure(lambda column: column[samples.start : samples.stop], whole_batch)
        key = Key(tf.zeros(2, tf.int64), samples, _BATCH_SIZE)
        mode = _FixedMeans(key, samples, _BATCH_SIZE, tf.fill([len(samples)], 1 / _BATCH_SIZE), None)
        networks = dataclasses.replace(self._networks, online=online.in_training(mode))
        with ReadRecorder(self._trial_values) as recorder, running_in(mode):
            result = self._loss(networks, batch, key)
            state = [np.asarray(weight.value) for weight in self._online_weights if not weight.trainable]
        return _Results(
            per_sample=np.array(tf.nest.flatten(result)),
            penalty=sum(float(term) for term in mode.penalties),
            state=state,
            drew_without_key=any(map(keras_internals.is_generator_state, recorder.variables_read)),
        )

    def _agree(self, expected: _Results, actual: _Results) -> bool:
        tolerance = _TOLERANCE[self._networks.settings.precision]
        for expected_array, actual_array in zip(expected.arrays(), actual.arrays(), strict=True):
            scale = np.nanmax(np.abs(expected_array), initial=0.01)
            if not np.allclose(expected_array, actual_array, rtol=0, atol=tolerance * scale, equal_nan=True):
                return False
        return True


def _without_zero_weights(weights: list[keras.Variable]) -> list[tuple[keras.Variable, np.ndarray]]:
    """Pairs each weight with its value, or with a random one where zeros might hide the branch behind it."""
    generator = np.random.default_rng(0)
    pairs = []
    for weight in {id(weight): weight for weight in weights}.values():
        value = np.asarray(weight.numpy())
        if weight.trainable and not value.any():
            value = generator.normal(0, 0.1, value.shape).astype(value.dtype)
        pairs.append((weight, value))
    return pairs
