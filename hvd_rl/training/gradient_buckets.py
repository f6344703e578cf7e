"""How the gradient and the report travel between ranks: as one flat tensor, or as two."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_EARLY_FLOATS = 1 << 18


class GradientBuckets:
    """With `overlap`, the largest gradient goes ahead alone, if that is worth a collective.

    In a convolutional network it is the dense layer's, which is ready first. So most of the bytes travel
    while the convolutions' gradients are still being computed.
    """

    def __init__(self, variables: Sequence[Any], *, overlap: bool) -> None:
        self._shapes = [tuple(variable.shape) for variable in variables]
        sizes = [math.prod(shape) for shape in self._shapes]
        self._early = [sizes.index(max(sizes))] if overlap and max(sizes) >= _EARLY_FLOATS else []
        self._flat = {index: size for index, size in enumerate(sizes) if index not in self._early}

    def pack(self, gradients: Sequence[tf.Tensor], report: tf.Tensor) -> list[tf.Tensor]:
        flat = [tf.reshape(gradients[index], [-1]) for index in self._flat]
        return [*(gradients[index] for index in self._early), tf.concat([*flat, report], 0)]

    def unpack(self, buckets: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        *flat, report = tf.split(buckets[-1], [*self._flat.values(), -1])
        parts = dict(zip([*self._early, *self._flat], [*buckets[:-1], *flat], strict=True))
        return [tf.reshape(parts[index], shape) for index, shape in enumerate(self._shapes)], report
