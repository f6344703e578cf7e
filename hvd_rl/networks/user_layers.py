"""Makes the user's Keras layers follow the active `TrainingMode`.

Only the layers of a network or a loss are changed, one object at a time. Keras' classes stay as they are.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvd_rl.networks import keras_internals
from hvd_rl.networks.layers import Standardize
from hvd_rl.networks.training_mode import TrainingMode, active_mode

LayerCall = Callable[..., Any]

# The `training` of the adapted layer whose call is running.
_enclosing_flag: contextvars.ContextVar[bool | None] = contextvars.ContextVar("training", default=None)


def adapt_layers(root: keras.layers.Layer) -> None:
    """Adapts a torso, a head or a loss, and all the layers inside it. It has to be built."""
    for layer in keras_internals.all_layers(root):
        if isinstance(layer, keras.layers.SpectralNormalization):
            layer.dtype_policy = "float32"  # it writes the kernel back, which bfloat16 would round every time
        for generator in keras_internals.seed_generators(layer):
            generator.next = functools.partial(_next_seed, generator)
        is_adapted = getattr(layer.call, "func", None) is _call_with_training_flag
        if not is_adapted:
            layer.call = functools.partial(_call_with_training_flag, layer, root, _call_for_any_split(layer))


def moving_weights(root: keras.layers.Layer) -> list[keras.Variable]:
    """Returns the weights that a call in training mode changes by itself, such as BatchNorm's averages."""
    weights = []
    for layer in keras_internals.all_layers(root):
        if layer.trainable and not isinstance(layer, Standardize):
            weights += keras_internals.state_weights(layer)
            if isinstance(layer, keras.layers.SpectralNormalization):
                weights.append(layer.kernel)
    return weights


def _next_seed(generator: keras.random.SeedGenerator, *arguments: Any, **options: Any) -> tf.Tensor:
    """Returns a seed from the update's key inside a loss, and elsewhere the generator's usual one."""
    mode = active_mode()
    if mode:
        return mode.next_seed()
    return type(generator).next(generator, *arguments, **options)


def _call_with_training_flag(
    layer: keras.layers.Layer, root: keras.layers.Layer, call: LayerCall, /, *arguments: Any, **options: Any
) -> Any:
    """Calls the layer with the `training` that its caller gave or inherited, or else with that of its root.

    Afterwards it restores the enclosing layer's flag, since Keras would hand this one's on to all later layers.
    """
    mode = active_mode()
    training = options.get("training", keras_internals.inherited_training_flag())
    if training is None:
        training = mode is not None and mode.is_training(root)
    if mode and layer is root:
        mode.note_call(root)
    if keras_internals.takes_training_flag(layer):
        options["training"] = training
    token = _enclosing_flag.set(training)
    try:
        keras_internals.set_inherited_training_flag(training)
        return call(*arguments, **options)
    finally:
        _enclosing_flag.reset(token)
        keras_internals.set_inherited_training_flag(_enclosing_flag.get())


def _call_for_any_split(layer: keras.layers.Layer) -> LayerCall:
    """Returns a form of the layer's `call` whose result does not depend on how the batch is split."""
    if type(layer).call is keras.layers.BatchNormalization.call:
        return functools.partial(_batch_normalization, layer, layer.call)
    if type(layer).call is keras.layers.SpectralNormalization.call:
        return functools.partial(_spectral_normalization, layer, layer.call)
    is_random = any(isinstance(value, keras.random.SeedGenerator) for value in vars(layer).values())
    is_recurrent_cell = hasattr(layer, "state_size")  # its dropout masks are drawn before its call
    if is_random and not is_recurrent_cell:
        return functools.partial(_random_call, layer.call)
    return layer.call


def _random_call(call: LayerCall, /, *arguments: Any, **options: Any) -> Any:
    """Calls a random layer on a batch of the job's size, so that a sample's noise follows from its place."""
    mode = active_mode()
    if not mode or options.get("training") is False:
        return call(*arguments, **options)

    def call_padded(inputs: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        padded_arguments, padded_options = inputs
        return call(*padded_arguments, **padded_options)

    return mode.on_padded_batch(call_padded, (arguments, options))


def _spectral_normalization(
    layer: keras.layers.SpectralNormalization, call: LayerCall, inputs: tf.Tensor, training: bool
) -> tf.Tensor:
    """Normalises the kernel only once in each call of a loss."""
    mode = active_mode()
    if not (mode and training and layer.trainable):
        return call(inputs, training=False)
    return call(inputs, training=mode.claim_update(layer))


def _batch_normalization(
    layer: keras.layers.BatchNormalization,
    call: LayerCall,
    inputs: tf.Tensor,
    training: bool,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    mode = active_mode()
    if not (mode and training and layer.trainable):
        return call(inputs, training=False, mask=mask)
    if getattr(layer, "renorm", False) or mask is not None:
        # Keras' form mixes the samples. `plugins.checks` finds that, and has every rank compute the whole batch.
        return call(inputs, training=True, mask=mask)
    normalized = _normalize_over_job_batch(layer, mode, tf.cast(inputs, tf.float32))
    return tf.cast(normalized, layer.compute_dtype)


def _normalize_over_job_batch(
    layer: keras.layers.BatchNormalization, mode: TrainingMode, values: tf.Tensor
) -> tf.Tensor:
    """Applies BatchNorm with the moments of the job's whole batch, and moves the layer's averages towards them."""
    feature_axis = layer.axis % values.shape.rank
    other_axes = [axis for axis in range(1, values.shape.rank) if axis != feature_axis]
    mean = mode.mean(tf.reduce_mean(values, other_axes, keepdims=True))
    variance = mode.mean(tf.reduce_mean(tf.square(values - mean), other_axes, keepdims=True))
    if mode.claim_update(layer):
        for average, moment in [(layer.moving_mean, mean), (layer.moving_variance, variance)]:
            average.assign(layer.momentum * average.value + (1 - layer.momentum) * tf.reshape(moment, [-1]))

    def like_mean(weight: keras.Variable | None) -> tf.Tensor | None:
        return None if weight is None else tf.reshape(tf.cast(weight, tf.float32), mean.shape)

    offset = like_mean(layer.beta)
    scale = like_mean(layer.gamma)
    return tf.nn.batch_normalization(values, mean, variance, offset, scale, layer.epsilon)
