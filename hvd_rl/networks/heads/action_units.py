"""Converts between a Box's units and those of actors and critics, in which its bounds are -1 and 1."""

import math

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Head
from hvd_rl.specs.spaces import ActionSpec


class ActionUnits(Head):
    """A head of constants. Along an unbounded side they only set the scale, and actions may go further."""

    def __init__(self, spec: ActionSpec) -> None:
        self._bounds = spec.finite_bounds
        self._is_open = spec.open_sides  # [2, elements]: whether there is no lower, and no upper bound
        low, high = self._bounds
        bounded_reach = np.where(low < high, 1, 0)  # an element that cannot vary stays at its centre
        reach_down, reach_up = np.where(self._is_open, np.finfo(np.float32).max, bounded_reach).astype(
            np.float32
        )
        self._low = -reach_down
        self._high = reach_up
        self._centre = keras.Variable(np.zeros(spec.count, np.float32), trainable=False)
        self._radius = keras.Variable(np.zeros(spec.count, np.float32), trainable=False)
        self.named_weights = {"centre": self._centre, "radius": self._radius}
        self._span(low, high)

    def _span(self, low: np.ndarray, high: np.ndarray) -> None:
        """Makes these values of the env's stand for -1 and 1."""
        self._centre.assign((low + high) / 2)
        self._radius.assign(np.where(low < high, (high - low) / 2, 1))

    def fit(self, lowest: np.ndarray, highest: np.ndarray) -> None:
        """Takes the scale of unbounded sides from the extremes of logged actions."""
        self._span(*np.where(self._is_open, [lowest, highest], self._bounds))

    def from_env(self, action: tf.Tensor) -> tf.Tensor:
        return self.clip((action - self._centre) / self._radius)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        return self.clip(action) * self._radius + self._centre

    def clip(self, action: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(action, self._low), self._high)

    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        """Returns an action for any number: by tanh between two bounds, and by softplus beside one."""
        if not self._is_open.any():
            return self.clip(tf.tanh(raw))
        squashed = self._by_bounds(
            both=tf.tanh(raw), lower=tf.nn.softplus(raw) - 1, upper=1 - tf.nn.softplus(-raw), neither=raw
        )
        return self.clip(squashed)

    def log_slope(self, raw: tf.Tensor) -> tf.Tensor:
        """Returns by how much `squash` lowers a log-density, [batch]. It stays finite where tanh rounds to 1."""
        log_slopes = 2 * (math.log(2) - raw - tf.nn.softplus(-2 * raw))
        if self._is_open.any():
            log_slopes = self._by_bounds(
                both=log_slopes,
                lower=-tf.nn.softplus(-raw),
                upper=-tf.nn.softplus(raw),
                neither=tf.zeros_like(raw),
            )
        return tf.reduce_sum(log_slopes, axis=-1)

    def _by_bounds(
        self, both: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor, neither: tf.Tensor
    ) -> tf.Tensor:
        """Returns, for each element, the argument that is named for the bounds that it has."""
        no_lower, no_upper = self._is_open
        return tf.where(no_lower, tf.where(no_upper, neither, upper), tf.where(no_upper, lower, both))
