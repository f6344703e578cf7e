"""Further last layers for streams, so that several policies and their critics can share all the other layers."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Head, HeadDense, Stream
from hvd_rl.networks.weights import under


class OtherOutputs(Head):
    """Has `count` more last layers for each named stream, side by side in one. They start as copies of its own."""

    def __init__(self, streams: Mapping[str, Stream], count: int) -> None:
        self._streams = streams
        self._count = count
        self.layers = {}
        self.named_weights = {}
        for name, stream in streams.items():
            inputs, outputs = stream.output.kernel.shape
            self.layers[name] = HeadDense(inputs, count * outputs)
            self.named_weights |= under(name, self.layers[name].named_weights)
        self.copy_streams()

    def copy_streams(self) -> None:
        for name, layer in self.layers.items():
            for weight, original in zip(layer.weights, self._streams[name].output.weights, strict=True):
                weight.assign(np.tile(original.numpy(), self._count))

    def __call__(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        """Returns [batch, 1 + count, outputs]: the stream's own outputs, and then those of the other layers."""
        stream = self._streams[name]
        hidden = stream.hidden(inputs, None)
        outputs = tf.concat([stream.output.apply(hidden, None), self.layers[name].apply(hidden, None)], -1)
        return tf.reshape(outputs, [-1, 1 + self._count, stream.output.units])

    def weights_of(self, index: int) -> dict[str, np.ndarray]:
        """Returns one of the other layers of each stream, under the names of the stream's own last layer."""
        weights = {}
        for name, stream in self._streams.items():
            for weight_name, weight in zip(stream.output_names, self.layers[name].weights, strict=True):
                weights[f"{name}/{weight_name}"] = np.split(weight.numpy(), self._count, axis=-1)[index]
        return weights
