"""The head of Q-learning, in each of its representations of a value."""

import math

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.heads.dense import Head, HeadDense, Stream, folded
from hvd_rl.networks.heads.return_range import ReturnRange
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import SPARE_BINS, unscaled
from hvd_rl.networks.weights import under

_COSINES = 64  # in IQN's embedding of a fraction
_REWARD_DEVIATION, _OFFSET, _SPREAD = range(3)  # the places in `QHead.units`


def _midpoints(count: int) -> tf.Tensor:
    """Returns evenly spaced fractions, [1, count]."""
    return (tf.range(count, dtype=tf.float32)[None] + 0.5) / count


class QHead(Head):
    """Gives each action's Q-value, and the atoms that `agent.head` represents it by.

    It can hold the values of several `policies`. The network's outputs are then those of the one in `choice`.
    """

    def __init__(self, settings: QHeadSettings, widths: list[int], actions: int, policies: int = 1) -> None:
        """`widths` has that of the features, and then those of the head's hidden layers."""
        self._settings = settings
        self._actions = actions
        self.policies = policies
        self.outputs_per_action = 1 if settings.head == "implicit" else settings.atom_count

        def new_stream(rows: int) -> Stream:
            outputs = policies * rows * self.outputs_per_action
            return Stream([*widths, outputs], layer_norm=settings.layer_norm, noisy=settings.noisy)

        self._action_stream = new_stream(actions)
        self._state_stream = new_stream(1) if settings.dueling else None
        self.named_weights = dict(self._action_stream.named_weights)
        if self._state_stream:
            self.named_weights |= under("state", self._state_stream.named_weights)
        if settings.head == "implicit":
            self._embedding = HeadDense(_COSINES, widths[0])
            self.named_weights |= under("embedding", self._embedding.named_weights)
        # The rewards' deviation, and the offset and spread that turn the layers' outputs into values.
        self.units = None
        if settings.scale_rewards and not settings.has_bins:
            self.units = keras.Variable(np.array([1, 0, 1], np.float32), trainable=False)
            self.named_weights["units"] = self.units
        self.return_range = ReturnRange(settings) if settings.fits_range else None
        if self.return_range:
            self.named_weights["range"] = self.return_range.ends
        if policies > 1:
            self.choice = keras.Variable(np.zeros((), np.float32), trainable=False)
            self.named_weights["choice"] = self.choice

    @property
    def reward_deviation(self) -> float | tf.Tensor:
        return 1.0 if self.units is None else self.units[_REWARD_DEVIATION]

    @property
    def output_names(self) -> list[str]:
        """The names of the weights of each stream's last layer."""
        names = list(self._action_stream.output_names)
        if self._state_stream:
            names += [f"state/{name}" for name in self._state_stream.output_names]
        return names

    @property
    def shared_bias_name(self) -> str:
        """The name of a bias that adds to every Q-value: the state stream's, if there is one."""
        biases = [name for name in self.output_names if name.endswith("/bias")]
        return biases[-1]

    def rescale_values(self, factor: float) -> None:
        """With bins, the `ReturnRange` does this. Rescaled values are not linear, and are learned anew."""
        if self.units is not None:
            self.units.assign(self.units * factor)
        elif not self._settings.has_bins and not self._settings.value_rescaling:
            self._action_stream.scale_outputs(factor)
            if self._state_stream:
                self._state_stream.scale_outputs(factor)

    def chosen(self, values: tf.Tensor) -> tf.Tensor:
        """Returns those rows of [batch * policies, ...] that belong to the policy in `choice`."""
        if self.policies == 1:
            return values
        values = tf.reshape(values, [-1, self.policies, *values.shape[1:]])
        is_chosen = tf.cast(tf.range(self.policies, dtype=tf.float32) == self.choice, values.dtype)
        return tf.reduce_sum(values * tf.reshape(is_chosen, [-1] + [1] * (values.shape.rank - 2)), axis=1)

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        outputs = self(features, key)
        return values._replace(
            q=self.chosen(outputs.q),
            atoms=self.chosen(outputs.atoms),
            fractions=outputs.fractions,
            support=outputs.support,
        )

    def __call__(self, features: tf.Tensor, key: Key | None) -> Values:
        """Returns `q`, `atoms` and `fractions`. The first two have a row for each policy of each sample."""
        settings = self._settings
        if settings.head == "implicit":
            return self._implicit(features, key)
        atoms = self._atoms(features, key)
        if settings.head == "categorical":
            support = self._support()
            q = tf.reduce_sum(tf.nn.softmax(atoms) * unscaled(support, settings), axis=-1)
            return Values(q, atoms, support=support)
        if settings.head == "hl_gauss":
            centres = self._bin_centres()
            q = unscaled(tf.reduce_sum(tf.nn.softmax(atoms) * centres, axis=-1), settings)
            return Values(q, atoms, support=centres)
        if settings.head == "ensemble" and key and key.learning:
            # REM (Agarwal et al., 2020): one random mixture per update, the same in both networks.
            mixture = key.unfolded().fold("mixture").uniform([settings.atom_count]) + 1e-6
            atoms = tf.reduce_sum(atoms * (mixture / tf.reduce_sum(mixture)), axis=-1, keepdims=True)
        fractions = _midpoints(settings.atom_count) if settings.head == "quantile" else None
        return Values(tf.reduce_mean(unscaled(atoms, settings), axis=-1), atoms, fractions)

    def _support(self) -> tf.Tensor:
        if self.return_range:
            return self.return_range.support()
        return tf.linspace(self._settings.value_min, self._settings.value_max, self._settings.atom_count)

    def _bin_centres(self) -> tf.Tensor:
        """Returns even steps through the range, and on through the spare bins beyond it."""
        support = self._support()
        count = self._settings.atom_count
        fractions = (np.arange(count, dtype=np.float32) - SPARE_BINS) / (count - 1 - 2 * SPARE_BINS)
        return support[0] + (support[-1] - support[0]) * fractions

    def _atoms(self, features: tf.Tensor, key: Key | None) -> tf.Tensor:
        """Returns the streams' outputs as [rows * policies, actions, outputs]."""
        atoms = self._action_stream(features, folded(key, "actions"))
        atoms = tf.reshape(atoms, [-1, self._actions, self.outputs_per_action])
        if self._state_stream:
            state = self._state_stream(features, folded(key, "state"))
            atoms += tf.reshape(state, [-1, 1, self.outputs_per_action]) - tf.reduce_mean(
                atoms, axis=1, keepdims=True
            )
        if self.units is None:
            return atoms
        return atoms * self.units[_SPREAD] + self.units[_OFFSET]

    def _implicit(self, features: tf.Tensor, key: Key | None) -> Values:
        """Returns IQN's values (Dabney et al., 2018). It learns at random fractions, and acts on evenly spaced ones."""
        count = self._settings.atom_count
        width = features.shape[-1]
        if key is not None and key.learning:
            fractions = key.fold("fractions").uniform_per_sample(count)
        else:
            fractions = _midpoints(count)
        cosines = tf.cos(math.pi * tf.reshape(fractions, [-1, 1]) * tf.range(_COSINES, dtype=tf.float32))
        embedded = tf.reshape(tf.nn.relu(self._embedding.apply(cosines, None)), [-1, count, width])
        quantiles = self._atoms(tf.reshape(features[:, None, :] * embedded, [-1, width]), key)
        atoms = tf.transpose(tf.reshape(quantiles, [-1, count, self.policies * self._actions]), [0, 2, 1])
        atoms = tf.reshape(atoms, [-1, self._actions, count])
        return Values(tf.reduce_mean(unscaled(atoms, self._settings), axis=-1), atoms, fractions)
