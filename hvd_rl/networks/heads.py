"""How an action's value is represented, and the temporal-difference loss that goes with each form."""

import math
from typing import NamedTuple

import tensorflow as tf

from hvd_rl.config.settings import AgentSettings
from hvd_rl.networks.dense import HeadDense, Stream
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.random_key import Key

_COSINES = 64


class Values(NamedTuple):
    """A network's outputs. Those that its agent lacks are None."""

    q: tf.Tensor = None  # [batch, actions]: expected returns
    atoms: tf.Tensor = None  # [batch, actions, atoms]: logits, quantiles, or just q
    fractions: tf.Tensor = None  # [batch or 1, atoms]: where the quantiles lie
    policy: tf.Tensor = None  # [batch, width]: logits, or means and log deviations of continuous actions
    state_value: tf.Tensor = None  # [batch]


class Target(NamedTuple):
    """reward + discount * (the next values, averaged under `policy` [batch, actions])."""

    reward: tf.Tensor
    discount: tf.Tensor
    values: Values
    policy: tf.Tensor


def huber(error: tf.Tensor, delta: float | None) -> tf.Tensor:
    if delta is None:
        return 0.5 * tf.square(error)
    within = tf.clip_by_value(error, -delta, delta)
    return within * (error - 0.5 * within)


def _expected(atoms: tf.Tensor, policy: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(atoms * policy[:, :, None], axis=1)


def _target_atoms(target: Target) -> tf.Tensor:
    following = _expected(target.values.atoms, target.policy)
    return tf.stop_gradient(target.reward[:, None] + target.discount[:, None] * following)


def scalar_td(values: Values, action: tf.Tensor, target: Target, settings: AgentSettings) -> tuple:
    """Each `*_td` returns losses and priorities, both [batch]."""
    error = (_target_atoms(target) - of_action(values.atoms, action))[:, 0]
    return huber(error, settings.huber_delta), tf.abs(error)


def categorical_td(values: Values, action: tf.Tensor, target: Target, settings: AgentSettings) -> tuple:
    """Cross-entropy to the target distribution, projected onto the support (Bellemare et al., 2017)."""
    support = _support(settings)
    moved = target.reward[:, None] + target.discount[:, None] * support
    moved = tf.clip_by_value(moved, settings.value_min, settings.value_max)
    spacing = (settings.value_max - settings.value_min) / (settings.atom_count - 1)
    shares = tf.nn.relu(1 - tf.abs(moved[:, :, None] - support) / spacing)  # [batch, from, to]
    mass = _expected(tf.nn.softmax(target.values.atoms), target.policy)
    projected = tf.stop_gradient(tf.reduce_sum(mass[:, :, None] * shares, axis=1))
    loss = -tf.reduce_sum(projected * tf.nn.log_softmax(of_action(values.atoms, action)), axis=-1)
    return loss, loss


def quantile_td(values: Values, action: tf.Tensor, target: Target, settings: AgentSettings) -> tuple:
    """Quantile regression, summed over quantiles and averaged over targets (Dabney et al., 2018)."""
    error = _target_atoms(target)[:, None, :] - of_action(values.atoms, action)[:, :, None]
    tilt = tf.abs(values.fractions[:, :, None] - tf.cast(error < 0, tf.float32))
    delta = settings.huber_delta
    size = tf.abs(error) if delta is None else huber(error, delta) / delta
    loss = tf.reduce_sum(tf.reduce_mean(tilt * size, axis=2), axis=1)
    return loss, loss


TD_LOSSES = {
    "scalar": scalar_td,
    "ensemble": scalar_td,
    "categorical": categorical_td,
    "quantile": quantile_td,
    "implicit": quantile_td,
}


def _support(settings: AgentSettings) -> tf.Tensor:
    return tf.linspace(float(settings.value_min), float(settings.value_max), settings.atom_count)


def _midpoints(count: int) -> tf.Tensor:
    return (tf.range(count, dtype=tf.float32)[None] + 0.5) / count


class QHead:
    def __init__(self, settings: AgentSettings, widths: list[int], actions: int) -> None:
        """`widths`: of the features, then of the head's own hidden layers."""
        self._settings, self._actions = settings, actions
        self._outputs = 1 if settings.head == "implicit" else settings.atom_count
        self._streams = [
            Stream([*widths, rows * self._outputs], layer_norm=settings.layer_norm, noisy=settings.noisy)
            for rows in ([actions, 1] if settings.dueling else [actions])
        ]
        self.weights = [weight for stream in self._streams for weight in stream.weights]
        if settings.head == "implicit":
            self._embedding = HeadDense(_COSINES, widths[0])
            self.weights += self._embedding.weights

    def __call__(self, features: tf.Tensor, key: Key | None) -> Values:
        settings = self._settings
        if settings.head == "implicit":
            return self._implicit(features, key)
        atoms = self._atoms(features, key)
        if settings.head == "categorical":
            return Values(tf.reduce_sum(tf.nn.softmax(atoms) * _support(settings), axis=-1), atoms)
        if settings.head == "ensemble" and key and key.learning:
            # REM (Agarwal et al., 2020): one random mixture per update, the same in both networks.
            mixture = key.unfolded().fold("mixture").uniform([settings.atom_count]) + 1e-6
            atoms = tf.reduce_sum(atoms * (mixture / tf.reduce_sum(mixture)), axis=-1, keepdims=True)
        fractions = _midpoints(settings.atom_count) if settings.head == "quantile" else None
        return Values(tf.reduce_mean(atoms, axis=-1), atoms, fractions)

    def _atoms(self, features: tf.Tensor, key: Key | None) -> tf.Tensor:
        atoms = self._streams[0](features, key and key.fold("actions"))
        atoms = tf.reshape(atoms, [-1, self._actions, self._outputs])
        if self._settings.dueling:
            state = self._streams[1](features, key and key.fold("state"))
            atoms += state[:, None, :] - tf.reduce_mean(atoms, axis=1, keepdims=True)
        return atoms

    def _implicit(self, features: tf.Tensor, key: Key | None) -> Values:
        """IQN (Dabney et al., 2018). It learns at random fractions, and acts on evenly spaced ones."""
        count, width = self._settings.atom_count, features.shape[-1]
        fractions = (
            key.fold("fractions").uniform_per_sample(count) if key and key.learning else _midpoints(count)
        )
        cosines = tf.cos(math.pi * tf.reshape(fractions, [-1, 1]) * tf.range(_COSINES, dtype=tf.float32))
        embedded = tf.reshape(tf.nn.relu(self._embedding.apply(cosines, None)), [-1, count, width])
        quantiles = self._atoms(tf.reshape(features[:, None, :] * embedded, [-1, width]), key)
        atoms = tf.transpose(tf.reshape(quantiles, [-1, count, self._actions]), [0, 2, 1])
        return Values(tf.reduce_mean(atoms, axis=-1), atoms, fractions)
