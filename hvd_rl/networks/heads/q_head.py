"""The head of Q-learning, in each of its representations of a value."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.heads.dense import Head, HeadDense, Stream
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import atom_support, unscaled
from hvd_rl.networks.weights import under

_COSINES = 64


def _midpoints(count: int) -> tf.Tensor:
    return (tf.range(count, dtype=tf.float32)[None] + 0.5) / count


class QHead(Head):
    def __init__(self, settings: QHeadSettings, widths: list[int], actions: int, policies: int = 1) -> None:
        """`widths`: of the features, then of the head's own hidden layers.

        It can hold the values of several `policies`. The network's outputs are then those of `choice`.
        """
        self._settings, self._actions, self.policies = settings, actions, policies
        self._outputs = 1 if settings.head == "implicit" else settings.atom_count
        self._streams = [
            Stream(
                [*widths, policies * rows * self._outputs],
                layer_norm=settings.layer_norm,
                noisy=settings.noisy,
            )
            for rows in ([actions, 1] if settings.dueling else [actions])
        ]
        self.named_weights = dict(self._streams[0].named_weights)
        if settings.dueling:
            self.named_weights |= under("state", self._streams[1].named_weights)
        if settings.head == "implicit":
            self._embedding = HeadDense(_COSINES, widths[0])
            self.named_weights |= under("embedding", self._embedding.named_weights)
        # The rewards' deviation, and the offset and spread that turn the layers' outputs into values.
        self.units = None
        if settings.scale_rewards and settings.head != "categorical":
            self.units = keras.Variable(np.array([1, 0, 1], np.float32), trainable=False)
            self.named_weights["units"] = self.units
        if policies > 1:
            self.choice = keras.Variable(np.zeros((), np.float32), trainable=False)
            self.named_weights["choice"] = self.choice

    @property
    def reward_unit(self) -> Any:
        return 1.0 if self.units is None else self.units[0]

    @property
    def output_names(self) -> list[str]:
        """The names of the weights of each stream's last layer."""
        names = list(self._streams[0].output_names)
        if self._settings.dueling:
            names += [f"state/{name}" for name in self._streams[1].output_names]
        return names

    @property
    def shared_bias_name(self) -> str:
        """The name of a bias that adds to every Q-value."""
        bias = self._streams[-1].output_names[1]
        return f"state/{bias}" if self._settings.dueling else bias

    def chosen(self, values: tf.Tensor) -> tf.Tensor:
        """Of [batch * policies, ...], the rows of `choice`."""
        if self.policies == 1:
            return values
        values = tf.reshape(values, [-1, self.policies, *values.shape[1:]])
        flags = tf.cast(tf.range(self.policies, dtype=tf.float32) == self.choice, values.dtype)
        return tf.reduce_sum(values * tf.reshape(flags, [-1] + [1] * (values.shape.rank - 2)), axis=1)

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        q, atoms, fractions, *_ = self(features, key)
        return values._replace(q=self.chosen(q), atoms=self.chosen(atoms), fractions=fractions)

    def __call__(self, features: tf.Tensor, key: Key | None) -> Values:
        """Each sample has a row of `q` and `atoms` for each policy."""
        settings = self._settings
        if settings.head == "implicit":
            return self._implicit(features, key)
        atoms = self._atoms(features, key)
        if settings.head == "categorical":
            support = unscaled(atom_support(settings), settings)
            return Values(tf.reduce_sum(tf.nn.softmax(atoms) * support, axis=-1), atoms)
        if settings.head == "ensemble" and key and key.learning:
            # REM (Agarwal et al., 2020): one random mixture per update, the same in both networks.
            mixture = key.unfolded().fold("mixture").uniform([settings.atom_count]) + 1e-6
            atoms = tf.reduce_sum(atoms * (mixture / tf.reduce_sum(mixture)), axis=-1, keepdims=True)
        fractions = _midpoints(settings.atom_count) if settings.head == "quantile" else None
        return Values(tf.reduce_mean(unscaled(atoms, settings), axis=-1), atoms, fractions)

    def _atoms(self, features: tf.Tensor, key: Key | None) -> tf.Tensor:
        atoms = self._streams[0](features, key and key.fold("actions"))
        atoms = tf.reshape(atoms, [-1, self._actions, self._outputs])
        if self._settings.dueling:
            state = self._streams[1](features, key and key.fold("state"))
            atoms += tf.reshape(state, [-1, 1, self._outputs]) - tf.reduce_mean(atoms, axis=1, keepdims=True)
        return atoms if self.units is None else atoms * self.units[2] + self.units[1]

    def _implicit(self, features: tf.Tensor, key: Key | None) -> Values:
        """IQN (Dabney et al., 2018). It learns at random fractions, and acts on evenly spaced ones."""
        count, width = self._settings.atom_count, features.shape[-1]
        fractions = (
            key.fold("fractions").uniform_per_sample(count) if key and key.learning else _midpoints(count)
        )
        cosines = tf.cos(math.pi * tf.reshape(fractions, [-1, 1]) * tf.range(_COSINES, dtype=tf.float32))
        embedded = tf.reshape(tf.nn.relu(self._embedding.apply(cosines, None)), [-1, count, width])
        quantiles = self._atoms(tf.reshape(features[:, None, :] * embedded, [-1, width]), key)
        atoms = tf.transpose(tf.reshape(quantiles, [-1, count, self.policies * self._actions]), [0, 2, 1])
        atoms = tf.reshape(atoms, [-1, self._actions, count])
        return Values(tf.reduce_mean(unscaled(atoms, self._settings), axis=-1), atoms, fractions)
