"""The dense layers of heads, which may be noisy."""

import math
from typing import Any

import keras
import tensorflow as tf

from hvd_rl.networks.layers import layer_normalization, uniform_start
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.weights import under


class Head:
    """A head that is no Keras layer. It lists its weights by name, in the order in which they are saved."""

    named_weights: dict[str, keras.Variable]

    @property
    def weights(self) -> list[keras.Variable]:
        return list(self.named_weights.values())


class HeadDense(keras.layers.Dense):
    """A dense layer with factorised Gaussian noise as an option (Fortunato et al., 2018)."""

    def __init__(self, inputs: int, units: int, *, noisy: bool = False, gain: float | None = None) -> None:
        start = {"kernel_initializer": keras.initializers.Orthogonal(gain)} if gain else uniform_start(inputs)
        super().__init__(units, dtype="float32", **start)
        self._noisy = noisy
        self.build((None, inputs))

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self._noisy:
            spread = keras.initializers.Constant(0.5 / math.sqrt(input_shape[-1]))
            self.kernel_spread = self.add_weight(
                name="kernel_spread", shape=self.kernel.shape, initializer=spread
            )
            self.bias_spread = self.add_weight(name="bias_spread", shape=self.bias.shape, initializer=spread)

    @property
    def named_weights(self) -> dict[str, keras.Variable]:
        return {weight.name: weight for weight in self.weights}

    def apply(self, inputs: tf.Tensor, key: Key | None) -> tf.Tensor:
        """Without a key there is no noise."""
        if not self._noisy or key is None:
            return tf.matmul(inputs, self.kernel) + self.bias
        noise = key.noise(sum(self.kernel.shape))
        if noise.shape.rank == 2:  # IQN has several rows for each env
            noise = tf.repeat(noise, inputs.shape[0] // noise.shape[0], axis=0)
        before, after = tf.split(tf.sign(noise) * tf.sqrt(tf.abs(noise)), list(self.kernel.shape), axis=-1)
        if noise.shape.rank == 2:  # the same sum, with no kernel for each env
            spread = tf.matmul(inputs * before, self.kernel_spread) + self.bias_spread
            return self.apply(inputs, None) + spread * after
        kernel = self.kernel + self.kernel_spread * (before[:, None] * after)
        return tf.matmul(inputs, kernel) + self.bias + self.bias_spread * after


class Stream(Head):
    """Hidden layers and a linear output. `output_gain` asks for the tanh and orthogonal start of PPO."""

    def __init__(
        self,
        widths: list[int],
        *,
        layer_norm: bool = False,
        noisy: bool = False,
        output_gain: float | None = None,
    ) -> None:
        gains = [output_gain and math.sqrt(2)] * (len(widths) - 2) + [output_gain]
        self._activation = tf.tanh if output_gain else tf.nn.relu
        self._dense = [
            HeadDense(inputs, units, noisy=noisy, gain=gain)
            for inputs, units, gain in zip(widths, widths[1:], gains, strict=False)
        ]
        self._norms = [layer_normalization("float32") for _ in widths[1:-1]] if layer_norm else []
        for norm, width in zip(self._norms, widths[1:], strict=False):
            norm.build((None, width))
        self.named_weights = {}
        for index, dense in enumerate(self._dense):
            self.named_weights |= under(f"dense_{index}", dense.named_weights)
        for index, norm in enumerate(self._norms):
            self.named_weights |= under(
                f"layer_normalization_{index}", {"gamma": norm.gamma, "beta": norm.beta}
            )

    @property
    def output_names(self) -> list[str]:
        """The names of the last layer's weights: its kernel, its bias, and any of its noise."""
        return list(under(f"dense_{len(self._dense) - 1}", self._dense[-1].named_weights))

    def __call__(self, values: tf.Tensor, key: Key | None) -> tf.Tensor:
        for index, dense in enumerate(self._dense):
            values = dense.apply(values, key and key.fold(str(index)))
            if dense is not self._dense[-1]:
                values = self._activation(self._norms[index](values) if self._norms else values)
        return values
