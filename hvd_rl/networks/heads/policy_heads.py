"""The heads of a policy and of a state's value."""

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Head, Stream
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.spaces import ActionSpec


class PolicyHead(Stream):
    """Gives the logits of discrete actions, the means of continuous ones, or both in that order."""

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        return values._replace(policy=self(features, None))


class StateValueHead(Stream):
    """Gives V(s)."""

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        return values._replace(state_value=self(features, None)[:, 0])

    def rescale_values(self, factor: float) -> None:
        self.scale_outputs(factor)


class LogDeviation(Head):
    """Appends a Gaussian's log deviations to a policy head's means. They are the same in every state."""

    def __init__(self, count: int) -> None:
        self.value = keras.Variable(np.zeros(count, np.float32))
        self.named_weights = {"value": self.value}

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        log_deviations = tf.zeros_like(values.policy[:, :1]) + self.value
        return values._replace(policy=tf.concat([values.policy, log_deviations], -1))


class BoxScale(Head):
    """Moves a Gaussian into a Box's units. A mean of -1 or 1 then lies on a bound."""

    def __init__(self, spec: ActionSpec) -> None:
        low, high = spec.finite_bounds
        self._centre = ((low + high) / 2).astype(np.float32)
        self._radius = np.where(low < high, (high - low) / 2, 1).astype(np.float32)
        self.named_weights = {}

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        size = len(self._radius)
        mean, log_deviation = tf.split(values.policy[:, -2 * size :], 2, axis=-1)
        parameters = [mean * self._radius + self._centre, log_deviation + np.log(self._radius)]
        if values.policy.shape[-1] > 2 * size:
            parameters.insert(0, values.policy[:, : -2 * size])  # a mixed action's logits
        return values._replace(policy=tf.concat(parameters, -1))


def policy_width(action: ActionSpec) -> int:
    """Returns the number of a `PolicyHead`'s outputs."""
    return action.count + (action.box.count if action.mixed and action.box else 0)
