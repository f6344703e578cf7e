"""Makes the user's Keras layers follow the active `TrainingMode`."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute

from hvd_rl.networks.layers import Standardize
from hvd_rl.networks.training_mode import TrainingMode, active

_callers_flag: contextvars.ContextVar[bool | None] = contextvars.ContextVar("callers_flag", default=None)
_next_stateful_seed = keras.random.SeedGenerator.next


def _next_seed(generator: Any, *arguments: Any, **options: Any) -> Any:
    mode = active.get()
    return mode.next_seed() if mode else _next_stateful_seed(generator, *arguments, **options)


def adapt_layers(root: keras.layers.Layer) -> list[Any]:
    """Returns the weights that training mode itself changes, such as BatchNorm's averages."""
    # On the class, since some generators are made only during a call, and unseeded draws share a global one.
    keras.random.SeedGenerator.next = _next_seed
    moving = []
    for layer in root._flatten_layers():
        spectral = isinstance(layer, keras.layers.SpectralNormalization)
        if spectral:  # it writes the kernel back, which bfloat16 would round at every update
            layer.dtype_policy = "float32"
        if getattr(layer.call, "func", None) is not _with_flag:
            layer.call = functools.partial(_with_flag, layer, id(root), _adapted_call(layer))
        if layer.trainable and not isinstance(layer, Standardize):
            moving += [*layer._non_trainable_variables, *([layer.kernel] if spectral else [])]
    return moving


def _adapted_call(layer: Any) -> Callable[..., Any]:
    if type(layer).call is keras.layers.BatchNormalization.call:
        return functools.partial(_batch_normalization, layer, layer.call)
    if type(layer).call is keras.layers.SpectralNormalization.call:
        return functools.partial(_spectral_normalization, layer, layer.call)
    draws = any(isinstance(own, keras.random.SeedGenerator) for own in vars(layer).values())
    # A recurrent cell's masks are drawn before its call.
    return (
        functools.partial(_random_call, layer.call)
        if draws and not hasattr(layer, "state_size")
        else layer.call
    )


def _with_flag(layer: Any, root: int, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Sets `training` where the caller did not. Keras would also hand one layer's own value to all later ones."""
    context, mode, callers = get_global_attribute("current_call_ctx"), active.get(), _callers_flag.get()
    flag = options.get("training", context and context.get_value("training"))
    flag = bool(mode and root in mode.trained) if flag is None else flag
    if mode and id(layer) == root:
        mode.roots[root] = layer
    if layer._call_has_training_arg:
        options["training"] = flag
    token = _callers_flag.set(flag)
    try:
        if context:
            context.set_value("training", flag)
        return call(*arguments, **options)
    finally:
        _callers_flag.reset(token)
        if context:
            context.set_value("training", callers)


def _random_call(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    mode = active.get()
    if not mode or options.get("training") is False:
        return call(*arguments, **options)
    return mode.on_padded_batch(lambda given: call(*given[0], **given[1]), (arguments, options))


def _spectral_normalization(layer: Any, call: Callable[..., Any], inputs: Any, training: bool) -> Any:
    mode = active.get()
    return call(inputs, training=bool(training and layer.trainable and mode and mode.first_call(layer)))


def _batch_normalization(
    layer: Any, call: Callable[..., Any], inputs: Any, training: bool, mask: Any = None
) -> Any:
    mode = active.get()
    if not (mode and training and layer.trainable):
        return call(inputs, training=False, mask=mask)
    if getattr(layer, "renorm", False) or mask is not None:  # then every rank computes the whole batch
        return call(inputs, training=True, mask=mask)
    return tf.cast(_normalized(layer, mode, tf.cast(inputs, tf.float32)), layer.compute_dtype)


def _normalized(layer: Any, mode: TrainingMode, values: tf.Tensor) -> tf.Tensor:
    within = [axis for axis in range(1, values.shape.rank) if axis != layer.axis % values.shape.rank]
    mean = mode.mean(tf.reduce_mean(values, within, keepdims=True))
    variance = mode.mean(tf.reduce_mean(tf.square(values - mean), within, keepdims=True))
    if mode.first_call(layer):
        for average, now in [(layer.moving_mean, mean), (layer.moving_variance, variance)]:
            average.assign(layer.momentum * average.value + (1 - layer.momentum) * tf.reshape(now, [-1]))
    offset, scale = (
        None if own is None else tf.reshape(tf.cast(own, tf.float32), mean.shape)
        for own in (layer.beta, layer.gamma)
    )
    return tf.nn.batch_normalization(values, mean, variance, offset, scale, layer.epsilon)
