"""Twin critics. An actor follows the lower of their estimates, so that it does not seek out their errors."""

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Head, Stream
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.weights import under


class Critics(Head):
    """Two critics of Box actions in `ActionUnits`. They learn the values of rewards times `reward_scale`."""

    def __init__(self, widths: list[int], *, layer_norm: bool, norm_last: bool = False) -> None:
        self.streams = [Stream(widths, layer_norm=layer_norm, norm_last=norm_last) for _ in range(2)]
        self.reward_scale = keras.Variable(np.float32(1), trainable=False)
        self.named_weights = {
            **under("first", self.streams[0].named_weights),
            **under("second", self.streams[1].named_weights),
            "reward_scale": self.reward_scale,
        }

    def __call__(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        """Returns both estimates, each [batch]. One that is not used is not computed, since graphs are pruned."""
        inputs = tf.concat([features, action], axis=-1)
        return [stream(inputs, None)[:, 0] for stream in self.streams]

    def rescale_values(self, factor: float) -> None:
        for stream in self.streams:
            stream.scale_outputs(factor)

    def lower(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.minimum(*self(features, action))

    def lower_held_fixed(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns `lower` with a gradient that reaches only the action, so one loss can train actor and critics."""
        fixed = tf.stop_gradient(action)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(fixed)
            value = self.lower(features, fixed)
        slope = tf.stop_gradient(tape.gradient(value, fixed))
        return tf.stop_gradient(value) + tf.reduce_sum(slope * (action - fixed), axis=-1)

    def slope(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns the first critic's derivative by the action, through which no gradient flows."""
        fixed = tf.stop_gradient(action)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(fixed)
            value, _ = self(features, fixed)
        return tf.stop_gradient(tape.gradient(value, fixed))


class DiscreteCritics(Critics):
    """Two critics with one output for each Discrete action."""

    def __call__(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        return [of_action(stream(features, None), action) for stream in self.streams]

    def add_to(self, values: Values, features: tf.Tensor, key: Key | None) -> Values:
        q = tf.minimum(*(stream(features, None) for stream in self.streams)) / self.reward_scale
        return values._replace(q=q, atoms=q[:, :, None])


class Scalar(Head):
    """A head of one number."""

    def __init__(self, start: float, *, trainable: bool) -> None:
        self.value = keras.Variable(np.float32(start), trainable=trainable)
        self.named_weights = {"value": self.value}
