"""Compiles functions, and decides from the device and the network whether XLA and threads will help."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvd_rl.cluster.host import has_avx512
from hvd_rl.config.agent_settings import AgentSettings, QHeadSettings
from hvd_rl.networks.architectures import ARCHITECTURES
from hvd_rl.networks.network import Network
from hvd_rl.networks.torsos import hidden_units, network_name
from hvd_rl.networks.xla_cache import behind_a_call
from hvd_rl.specs.spaces import ObservationSpec

_QUICK_ON_A_CPU = [name for name, architecture in ARCHITECTURES.items() if architecture.is_light]
# The sizes of small updates: an MLP's largest matrix product in multiplications, and a batch of images in pixels.
# With two layers of 256, a second thread makes a batch of 256 a third faster. It makes one of 64 a twentieth
# faster with AVX2, and a quarter slower with AVX-512, which takes half as long over each product.
_TINY_PRODUCT = 1 << 21
_SMALL_PRODUCT = 1 << 23
_SMALL_PIXELS = 1 << 18
_TYPICAL_ACTIONS = 8


def suits_xla(network: Network, device: str, function: Callable[..., Any], inputs: Sequence[Any]) -> bool:
    """Returns whether XLA should compile a function of the network.

    On a GPU that holds for whatever it can compile. It may fail on a user's code, and does on Keras' max pooling,
    which has no deterministic gradient.
    """
    if "GPU" not in device:
        # XLA reaches no weights on another device.
        return network.name in _QUICK_ON_A_CPU and "TPU" not in network.weights[0].value.device
    try:
        # Naming the device is deprecated. But otherwise TensorFlow draws a number, which op determinism refuses.
        with warnings.catch_warnings(action="ignore"):
            compiled(function, xla=True).experimental_get_compiler_ir(*inputs)("hlo", device)
    except (ValueError, tf.errors.OpError):
        return False
    return True


def heads_convolve(network: Network) -> bool:
    """Returns whether a head has a convolution wider than a pixel. On a CPU, XLA is very slow at its gradient."""
    kernels = [weight.shape for head in network.layer_heads.values() for weight in head.trainable_weights]
    return any(math.prod(shape[:-2]) > 1 for shape in kernels)


def useful_threads(
    settings: AgentSettings, spec: ObservationSpec, frame_stack: int, batch: int
) -> int | None:
    """Returns the most threads that a small update can use, or None for one that is not small.

    A small update's products are over about as soon as another thread can wake to share them.
    """
    name = network_name(settings, spec)
    inputs = frame_stack * sum(math.prod(field.shape) for field in spec.fields)
    if name != "mlp":
        return 2 if name in _QUICK_ON_A_CPU and batch * inputs <= _SMALL_PIXELS else None
    atoms = settings.atom_count if isinstance(settings, QHeadSettings) else 1
    widths = [inputs, *hidden_units(settings, name), _TYPICAL_ACTIONS * atoms]
    product = batch * max(fan_in * fan_out for fan_in, fan_out in itertools.pairwise(widths))
    if product > _SMALL_PRODUCT:
        return None
    return 1 if product <= _TINY_PRODUCT or has_avx512() else 2


def has_long_backward_pass(network: Network) -> bool:
    """Returns whether a dense layer has most of the weights, and the convolutions most of the arithmetic."""
    return network.name in ARCHITECTURES and network.name not in _QUICK_ON_A_CPU


def compiled(function: Callable[..., Any], *, xla: bool, eager: bool = False) -> Any:
    """Returns the function as a `tf.function`, or with `eager` as it is."""
    if eager:
        return function
    return tf.function(behind_a_call(function) if xla else function, autograph=False, jit_compile=xla)


def traced(function: Callable[..., Any], inputs: Sequence[tf.Tensor], *, xla: bool) -> Callable[..., Any]:
    """Returns the function compiled for tensors like `inputs`, and for no others.

    It skips matching its arguments, which takes longer than a small network does. That needs the private
    `_call_flat`, which `tests/networks/test_private_apis.py` pins.
    """
    graph = compiled(function, xla=xla).get_concrete_function(*inputs)
    return lambda *tensors: graph._call_flat(list(tensors), graph.captured_inputs)
