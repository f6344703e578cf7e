"""What runs under XLA, from the device and the network."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvd_rl.networks.network import Network

# XLA's convolutions are slower than oneDNN's, and these networks have none.
_QUICK_ON_A_CPU = ("mlp", "minatar", "small_cnn")
# Here one dense layer has most of the weights, and the convolutions most of the arithmetic.
_CONVOLUTIONAL = ("nature", "impala")


def suits_xla(network: Network, device: str, function: Callable[..., Any], inputs: Sequence[Any]) -> bool:
    """On a GPU, whatever compiles. A user's code may not, and max pooling has no deterministic gradient."""
    if "GPU" not in device:
        return network.name in _QUICK_ON_A_CPU
    try:
        # It calls the device's name deprecated, but without one it draws a number, which op determinism refuses.
        with warnings.catch_warnings(action="ignore"):
            compiled(function, xla=True).experimental_get_compiler_ir(*inputs)("hlo", device)
    except (ValueError, tf.errors.OpError):
        return False
    return True


def has_long_backward_pass(network: Network) -> bool:
    return network.name in _CONVOLUTIONAL


def compiled(function: Any, *, xla: bool, eager: bool = False) -> Any:
    return function if eager else tf.function(function, autograph=False, jit_compile=xla)


def traced(function: Callable[..., Any], inputs: Sequence[tf.Tensor], *, xla: bool) -> Callable[..., Any]:
    """Only for tensors like `inputs`. It skips matching them, which takes longer than a small network does."""
    graph = compiled(function, xla=xla).get_concrete_function(*inputs)
    return lambda *tensors: graph._call_flat(list(tensors), graph.captured_inputs)
