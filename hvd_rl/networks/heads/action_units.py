"""Between a Box's own units and those of actors and critics, in which its bounds are -1 and 1."""

import math

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Head
from hvd_rl.specs.spaces import ActionSpec


class ActionUnits(Head):
    """A head of constants. Along an unbounded side they only set the scale, and actions may go further."""

    def __init__(self, spec: ActionSpec) -> None:
        self._bounds, self._open = spec.finite_bounds, spec.open_sides
        varies = self._bounds[0] < self._bounds[1]
        self._low, self._high = np.where(self._open, np.finfo(np.float32).max, varies).astype(np.float32)
        self._low = -self._low
        self._centre = keras.Variable(np.zeros(spec.count, np.float32), trainable=False)
        self._radius = keras.Variable(np.zeros(spec.count, np.float32), trainable=False)
        self.named_weights = {"centre": self._centre, "radius": self._radius}
        self._span(*self._bounds)

    def _span(self, low: np.ndarray, high: np.ndarray) -> None:
        self._centre.assign((low + high) / 2)
        self._radius.assign(np.where(low < high, (high - low) / 2, 1))

    def fit(self, lowest: np.ndarray, highest: np.ndarray) -> None:
        """Takes the scale of unbounded sides from the extremes of logged actions."""
        self._span(*np.where(self._open, [lowest, highest], self._bounds))

    def from_env(self, action: tf.Tensor) -> tf.Tensor:
        return self.clip((action - self._centre) / self._radius)

    def to_env(self, action: tf.Tensor) -> tf.Tensor:
        return self.clip(action) * self._radius + self._centre

    def clip(self, action: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(action, self._low), self._high)

    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        """Any number to an action: tanh between two bounds, and softplus beside one."""
        if not self._open.any():
            return self.clip(tf.tanh(raw))
        return self.clip(self._by_sides(tf.tanh(raw), tf.nn.softplus(raw) - 1, 1 - tf.nn.softplus(-raw), raw))

    def log_slope(self, raw: tf.Tensor) -> tf.Tensor:
        """[batch]: by how much `squash` lowers a log-density. It stays finite where tanh rounds to 1."""
        each = 2 * (math.log(2) - raw - tf.nn.softplus(-2 * raw))
        if self._open.any():
            each = self._by_sides(each, -tf.nn.softplus(-raw), -tf.nn.softplus(raw), tf.zeros_like(raw))
        return tf.reduce_sum(each, axis=-1)

    def _by_sides(self, both: tf.Tensor, low: tf.Tensor, high: tf.Tensor, neither: tf.Tensor) -> tf.Tensor:
        """For each element, the value that is named for the bounds that it has."""
        no_low, no_high = self._open
        return tf.where(no_low, tf.where(no_high, neither, high), tf.where(no_high, low, both))
