"""The heads of a policy and of a state's value."""

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Head, Stream
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key


class PolicyHead(Stream):
    """Gives the logits of discrete actions, or the means of continuous ones."""

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        return values._replace(policy=self(features, None))


class StateValueHead(Stream):
    """Gives V(s)."""

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        return values._replace(state_value=self(features, None)[:, 0])


class LogDeviation(Head):
    """Appends a Gaussian's log deviations to a policy head's means. They are the same in every state."""

    def __init__(self, count: int) -> None:
        self.value = keras.Variable(np.zeros(count, np.float32))
        self.named_weights = {"value": self.value}

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        log_deviations = tf.zeros_like(values.policy) + self.value
        return values._replace(policy=tf.concat([values.policy, log_deviations], -1))
