"""The built-in networks that `agent.network` names: their convolutions, and the dense layers that follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import KerasTensor

from hvd_rl.networks.layers import LayerNormalization, PatchConv, uniform_start
from hvd_rl.networks.pooling import AdaptiveMaxPool, MaxPool
from hvd_rl.networks.spectral_norm import SpectralConv

NATURE_SIDE = 36  # the smallest image that the Nature CNN's strides leave a pixel of
_NATURE_LAYERS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # filters, size and stride

Layers = Callable[[KerasTensor], KerasTensor]


class Architecture(NamedTuple):
    hidden_units: list[int]  # the default of `agent.hidden_units`
    convolutions: Layers | None = None
    smallest_side: int = 1  # of an image that the convolutions take
    # A dense layer of a given width, if the paper has a kind of its own. All hidden layers are then the torso's.
    dense: Callable[[KerasTensor, int], KerasTensor] | None = None
    # Whether it has no convolution but as a matrix product. XLA's convolutions are slower on a CPU than oneDNN's.
    is_light: bool = False


def _conv(
    image: KerasTensor, filters: int, size: int, stride: int, kind: type = keras.layers.Conv2D, **options: Any
) -> KerasTensor:
    start = uniform_start(size * size * image.shape[-1])
    return kind(filters, size, stride, **start, **options)(image)


def _minatar(image: KerasTensor) -> KerasTensor:
    """Applies the convolution of Young and Tian (2019)."""
    return _conv(image, 16, 3, 1, PatchConv, activation="relu")


def _nature(image: KerasTensor) -> KerasTensor:
    """Applies the convolutions of Mnih et al. (2015)."""
    for filters, size, stride in _NATURE_LAYERS:
        image = _conv(image, filters, size, stride, activation="relu")
    return image


def _small_cnn(image: KerasTensor) -> KerasTensor:
    """Applies convolutions for CPUs, at about 42 pixels a side and a sixteenth of the Nature CNN's arithmetic."""
    shrink = min(image.shape[1:3]) // 42
    if shrink > 1:
        image = keras.layers.AveragePooling2D(shrink)(image)
    image = _conv(image, 16, 3, 3, PatchConv, activation="relu")
    return _conv(image, 32, 4, 2, PatchConv, activation="relu")


# Residual networks

_Conv3x3 = Callable[[KerasTensor, int], KerasTensor]  # takes the image and the number of filters


def _plain_3x3(image: KerasTensor, filters: int) -> KerasTensor:
    return _conv(image, filters, 3, 1, padding="same")


def _spectral_3x3(image: KerasTensor, filters: int) -> KerasTensor:
    return _conv(image, filters, 3, 1, SpectralConv, padding="same")


def _glorot_3x3(image: KerasTensor, filters: int) -> KerasTensor:
    return keras.layers.Conv2D(filters, 3, padding="same")(image)


def _residual_stages(
    image: KerasTensor, widths: tuple[int, ...], first_conv: _Conv3x3, block_conv: _Conv3x3
) -> KerasTensor:
    """Applies, for each width, a convolution, a pooling that halves the image, and two residual blocks."""
    for filters in widths:
        image = MaxPool(3, 2)(first_conv(image, filters))
        for _ in range(2):
            inner = block_conv(keras.ops.relu(image), filters)
            image = image + block_conv(keras.ops.relu(inner), filters)
    return image


def _impala(image: KerasTensor) -> KerasTensor:
    """Applies the residual network of Espeholt et al. (2018)."""
    return keras.ops.relu(_residual_stages(image, (16, 32, 32), _plain_3x3, _plain_3x3))


def _btr(image: KerasTensor) -> KerasTensor:
    """Applies the network of Clark et al. (2025): twice as wide, with spectral norm in the blocks."""
    image = _residual_stages(image, (32, 64, 64), _plain_3x3, _spectral_3x3)
    return keras.ops.relu(AdaptiveMaxPool(6)(image))


def _bbf(image: KerasTensor) -> KerasTensor:
    """Applies the network of Schwarzer et al. (2023), which is four times as wide."""
    return keras.ops.relu(_residual_stages(image, (64, 128, 128), _glorot_3x3, _glorot_3x3))


# PQN's networks (Gallici et al., 2025) have LayerNorm before every activation, over an image's channels.


def _normalized(values: KerasTensor) -> KerasTensor:
    return LayerNormalization(epsilon=1e-6)(values)


def _pqn_nature(image: KerasTensor) -> KerasTensor:
    for filters, size, stride in _NATURE_LAYERS:
        image = keras.layers.Conv2D(filters, size, stride, kernel_initializer="he_normal")(image)
        image = keras.ops.relu(_normalized(image))
    return image


def _pqn_minatar(image: KerasTensor) -> KerasTensor:
    """The authors divide MinAtar's zeros and ones by 255 too."""
    return keras.ops.relu(_normalized(PatchConv(16, 3, kernel_initializer="he_normal")(image / 255)))


def _pqn_dense(features: KerasTensor, width: int) -> KerasTensor:
    return keras.ops.relu(_normalized(keras.layers.Dense(width, kernel_initializer="he_normal")(features)))


def _normalized_gelu(values: KerasTensor) -> KerasTensor:
    return keras.ops.gelu(_normalized(values), approximate=True)


def _hadamax(image: KerasTensor) -> KerasTensor:
    """Applies the blocks of Kooi et al. (2025): the product of two convolutions, and max pooling."""
    for filters, size, pool_size, pool_stride in [(32, 8, 4, 4), (64, 4, 2, 2), (64, 3, 3, 1)]:
        first, second = (
            keras.layers.Conv2D(filters, size, padding="same", kernel_initializer="glorot_normal")(image)
            for _ in range(2)
        )
        image = MaxPool(pool_size, pool_stride)(_normalized_gelu(first) * _normalized_gelu(second))
    return image


def _hadamax_dense(features: KerasTensor, width: int) -> KerasTensor:
    return _normalized_gelu(keras.layers.Dense(width, kernel_initializer="he_normal")(features))


ARCHITECTURES = {
    "mlp": Architecture([256, 256], is_light=True),
    "minatar": Architecture([128], _minatar, smallest_side=3, is_light=True),
    "nature": Architecture([512], _nature, smallest_side=NATURE_SIDE),
    "small_cnn": Architecture([128], _small_cnn, smallest_side=12, is_light=True),
    "impala": Architecture([256], _impala),
    "btr": Architecture([512], _btr),
    "bbf": Architecture([2048], _bbf),
    "pqn_nature": Architecture([512], _pqn_nature, smallest_side=NATURE_SIDE, dense=_pqn_dense),
    "pqn_minatar": Architecture([128], _pqn_minatar, smallest_side=3, dense=_pqn_dense, is_light=True),
    "hadamax": Architecture([512], _hadamax, dense=_hadamax_dense),
}
