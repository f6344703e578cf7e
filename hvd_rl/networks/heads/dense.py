"""The dense layers of heads, which may be noisy."""

import itertools
import math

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

    def build(self, input_shape: tuple[None, int]) -> None:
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
        """Returns the layer's output. Without a key there is no noise."""
        if not self._noisy or key is None:
            return tf.matmul(inputs, self.kernel) + self.bias
        noise = key.noise(sum(self.kernel.shape))
        if noise.shape.rank == 2:
            return self._with_noise_by_env(inputs, noise)
        input_noise, output_noise = self._factors(noise)
        kernel = self.kernel + self.kernel_spread * (input_noise[:, None] * output_noise)
        return tf.matmul(inputs, kernel) + self.bias + self.bias_spread * output_noise

    def _with_noise_by_env(self, inputs: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Returns the same sum as `apply`, rearranged so that no env needs a kernel of its own."""
        rows_per_env = inputs.shape[0] // noise.shape[0]  # IQN has several
        input_noise, output_noise = self._factors(tf.repeat(noise, rows_per_env, axis=0))
        spread = tf.matmul(inputs * input_noise, self.kernel_spread) + self.bias_spread
        return self.apply(inputs, None) + spread * output_noise

    def _factors(self, noise: tf.Tensor) -> list[tf.Tensor]:
        """Returns the noise of the inputs and that of the outputs."""
        return tf.split(tf.sign(noise) * tf.sqrt(tf.abs(noise)), list(self.kernel.shape), axis=-1)


class Stream(Head):
    """Hidden layers and a linear output. `widths` begins with that of the input, and ends with the output's."""

    def __init__(
        self,
        widths: list[int],
        *,
        layer_norm: bool = False,
        noisy: bool = False,
        output_gain: float | None = None,
        norm_last: bool = False,
    ) -> None:
        """An `output_gain` asks for the tanh and the orthogonal initialisation of PPO.

        With `norm_last`, LayerNorm comes after each activation, and not before it.
        """
        self._norm_last = norm_last
        hidden_widths = widths[1:-1]
        hidden_gain = math.sqrt(2) if output_gain else None
        self._activation = tf.tanh if output_gain else tf.nn.relu
        self._hidden = [
            HeadDense(inputs, units, noisy=noisy, gain=hidden_gain)
            for inputs, units in itertools.pairwise(widths[:-1])
        ]
        self.output = HeadDense(widths[-2], widths[-1], noisy=noisy, gain=output_gain)
        self._norms = [_built_layer_normalization(width) for width in hidden_widths] if layer_norm else []
        self.named_weights = {}
        for index, dense in enumerate([*self._hidden, self.output]):
            self.named_weights |= under(f"dense_{index}", dense.named_weights)
        for index, norm in enumerate(self._norms):
            name = f"last_normalization_{index}" if norm_last else f"layer_normalization_{index}"
            self.named_weights |= under(name, {"gamma": norm.gamma, "beta": norm.beta})

    @property
    def output_names(self) -> list[str]:
        """The names of the last layer's weights: its kernel, its bias, and any of its noise."""
        return list(under(f"dense_{len(self._hidden)}", self.output.named_weights))

    def scale_outputs(self, factor: float) -> None:
        for weight in self.output.weights:
            weight.assign(weight * factor)

    def start_near_zero(self, hidden_bias: float, output_bound: float) -> None:
        """Changes the initial weights, so that the last layer's are uniform within `output_bound`."""
        for dense in self._hidden:
            dense.bias.assign(tf.fill(dense.bias.shape, hidden_bias))
        self.scale_outputs(output_bound * math.sqrt(self.output.kernel.shape[0]))

    def hidden(self, values: tf.Tensor, key: Key | None) -> tf.Tensor:
        """Returns what the last layer starts from."""
        for index, dense in enumerate(self._hidden):
            values = dense.apply(values, folded(key, str(index)))
            if not self._norms:
                values = self._activation(values)
            elif self._norm_last:
                values = self._norms[index](self._activation(values))
            else:
                values = self._activation(self._norms[index](values))
        return values

    def __call__(self, values: tf.Tensor, key: Key | None) -> tf.Tensor:
        return self.output.apply(self.hidden(values, key), folded(key, str(len(self._hidden))))


def folded(key: Key | None, name: str) -> Key | None:
    return None if key is None else key.fold(name)


def _built_layer_normalization(width: int) -> keras.layers.Layer:
    layer = layer_normalization("float32")
    layer.build((None, width))
    return layer
