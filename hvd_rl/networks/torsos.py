"""The part of a network that turns observations into features: a built-in one, or the user's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import KerasTensor

from hvd_rl.arguments import as_declared
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.layers import (
    Encode,
    FillMissing,
    PatchConv,
    Standardize,
    is_picture,
    is_wide,
    layer_normalization,
    uniform_start,
)
from hvd_rl.networks.table_encoding import TableEncoding
from hvd_rl.specs.spaces import Field, ObservationSpec
from hvd_rl.user_code import describe_exception, load_callable

_NATURE_SIDE = 36  # the smallest image that the Nature CNN's strides leave a pixel of
# The built-in torsos, each with its default `agent.hidden_units`.
_HIDDEN_UNITS = {"mlp": [256, 256], "minatar": [128], "nature": [512], "small_cnn": [128], "impala": [256]}
_SMALLEST_SIDE = {"minatar": 3, "nature": _NATURE_SIDE, "small_cnn": 12, "impala": 1}


def _conv(image: KerasTensor, filters: int, size: int, stride: int, **options: Any) -> KerasTensor:
    start = uniform_start(size * size * image.shape[-1])
    return keras.layers.Conv2D(filters, size, stride, **start, **options)(image)


def _patch_conv(image: KerasTensor, filters: int, size: int, stride: int) -> KerasTensor:
    start = uniform_start(size * size * image.shape[-1])
    return PatchConv(filters, size, stride, activation="relu", **start)(image)


def _minatar(image: KerasTensor) -> KerasTensor:
    """Applies the convolution of Young and Tian (2019)."""
    return _patch_conv(image, 16, 3, 1)


def _nature(image: KerasTensor) -> KerasTensor:
    """Applies the convolutions of Mnih et al. (2015)."""
    for filters, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
        image = _conv(image, filters, size, stride, activation="relu")
    return image


def _small_cnn(image: KerasTensor) -> KerasTensor:
    """Applies convolutions for CPUs, at about 42 pixels a side and a sixteenth of the Nature CNN's arithmetic."""
    shrink = min(image.shape[1:3]) // 42
    if shrink > 1:
        image = keras.layers.AveragePooling2D(shrink)(image)
    return _patch_conv(_patch_conv(image, 16, 3, 3), 32, 4, 2)


def _impala(image: KerasTensor) -> KerasTensor:
    """Applies the residual network of Espeholt et al. (2018)."""
    for filters in (16, 32, 32):
        image = keras.layers.MaxPooling2D(3, 2, padding="same")(_conv(image, filters, 3, 1, padding="same"))
        for _ in range(2):
            inner = _conv(keras.ops.relu(image), filters, 3, 1, padding="same", activation="relu")
            image = image + _conv(inner, filters, 3, 1, padding="same")
    return keras.ops.relu(image)


_CONVOLUTIONS: dict[str, Callable[[KerasTensor], KerasTensor]] = {
    "minatar": _minatar,
    "nature": _nature,
    "small_cnn": _small_cnn,
    "impala": _impala,
}


def _image_side(field: Field) -> int:
    """Returns the shorter side, or 0 for a field that is no grid."""
    return min(field.image_sides, default=0)


def _channels_last(field: Field, values: KerasTensor) -> KerasTensor:
    """Returns [batch, height, width, channels], where the channels are those of each frame in turn."""
    match field.layout:
        case "CHW" | "CH(FW)":
            return keras.layers.Permute((2, 3, 1))(values)
        case "FCHW" | "FHWC":
            order = (3, 4, 1, 2) if field.layout == "FCHW" else (2, 3, 1, 4)
            return keras.layers.Reshape((*field.image_sides, -1))(keras.layers.Permute(order)(values))
    return values if len(values.shape) == 4 else keras.ops.expand_dims(values, -1)


def network_name(settings: AgentSettings, spec: ObservationSpec) -> str:
    """Returns `agent.network`, with `auto` resolved."""
    return _automatic_network(spec) if settings.network == "auto" else settings.network


def sees_images(name: str, spec: ObservationSpec) -> bool:
    """Returns whether the torso is convolutional. One of the user's is taken to be so wherever `auto` would be."""
    built_in_name = name if name in _HIDDEN_UNITS else _automatic_network(spec)
    return built_in_name != "mlp"


def _automatic_network(spec: ObservationSpec) -> str:
    """Returns the torso that suits the largest image. A matrix is an image only if it is large and holds bytes."""
    sides = [
        _image_side(field)
        for field in spec.fields
        if len(field.shape) > 2 or (field.dtype == "uint8" and _image_side(field) >= _NATURE_SIDE)
    ]
    largest_side = max(sides, default=0)
    for name in ("nature", "minatar"):
        if largest_side >= _SMALLEST_SIDE[name]:
            return name
    return "mlp"


def hidden_units(settings: AgentSettings, name: str) -> list[int]:
    return _HIDDEN_UNITS.get(name, []) if settings.hidden_units is None else settings.hidden_units


def standardized_fields(settings: AgentSettings, spec: ObservationSpec) -> list[Field]:
    """Returns the fields that `agent.standardize` applies to.

    By default these are a table's, and with `agent.fit_units` all but images of bytes, whose unit is always the same.
    """
    numeric = [field for field in spec.fields if not field.counts and field.dtype not in ("bool", "int8")]
    if settings.standardize is not None:
        return numeric if settings.standardize else []
    if spec.features:
        return numeric
    return [field for field in numeric if not is_picture(field)] if settings.fit_units else []


def build_torso(
    settings: AgentSettings, spec: ObservationSpec, frame_stack: int, widths: list[int]
) -> keras.Model:
    """Returns a model from the list of stacked fields to the features and a dict of further outputs.

    The features end in dense layers of these `widths`.
    """
    name = network_name(settings, spec)
    inputs = [keras.Input(field.stacked_shape(frame_stack), dtype=field.dtype) for field in spec.fields]
    encoded = _encode(settings, spec, frame_stack, inputs)
    with _dtype_policy("mixed_bfloat16" if settings.precision == "bfloat16" else "float32"):
        extras: dict[str, KerasTensor] = {}
        if name in _HIDDEN_UNITS:
            features = _built_in_features(name, spec, encoded)
        else:
            features, extras = _user_outputs(settings, spec.nest(encoded))
        for width in widths:
            features = keras.layers.Dense(width, **uniform_start(features.shape[-1]))(features)
            if settings.layer_norm:
                features = layer_normalization()(features)
            features = keras.ops.relu(features)
        outputs = keras.tree.map_structure(
            lambda output: keras.ops.cast(output, "float32"), (features, extras)
        )
        return keras.Model(inputs, outputs)


@contextlib.contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    """Sets the precision of the layers that are created inside it, the user's too."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def _encode(
    settings: AgentSettings, spec: ObservationSpec, frame_stack: int, inputs: list[KerasTensor]
) -> list[KerasTensor]:
    """Returns each field as the scaled floats that a torso starts from."""
    standardized = standardized_fields(settings, spec)
    encoded = []
    for field, raw in zip(spec.fields, inputs, strict=True):
        keeps_digits = settings.fit_units and field in standardized and is_wide(field)
        values = Encode(field, frame_stack, float64=keeps_digits)(raw)
        if field in standardized:
            values = Standardize(field, frame_stack, exact=settings.fit_units)(values)
        if spec.features:
            values = FillMissing(spec.features)(raw, values)
            if settings.feature_bins and frame_stack == 1 and network_name(settings, spec) == "mlp":
                values = TableEncoding(spec.features, settings.feature_bins)(raw, values)
        encoded.append(values)
    return encoded


def _built_in_features(name: str, spec: ObservationSpec, encoded: list[KerasTensor]) -> KerasTensor:
    """Returns all fields flattened and side by side, after the named convolutions on those that are images."""
    are_images = [name != "mlp" and _image_side(field) >= _SMALLEST_SIDE[name] for field in spec.fields]
    if name != "mlp" and not any(are_images):
        raise InputError(
            f"agent.network: {name} needs an image of at least {_SMALLEST_SIDE[name]} pixels a side, "
            f"and the observation is {spec.describe()}. Use auto or mlp."
        )
    parts = []
    for field, values, is_image in zip(spec.fields, encoded, are_images, strict=True):
        if is_image:
            values = _CONVOLUTIONS[name](_channels_last(field, values))
        parts.append(keras.layers.Flatten()(values))
    return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)


def _user_outputs(settings: AgentSettings, observation: Any) -> tuple[KerasTensor, dict[str, KerasTensor]]:
    """Calls the function that `agent.network` names, and returns its features and its further outputs."""
    user_torso = load_callable(settings.network, "agent.network")
    place = f"agent.network: {settings.network}"
    try:
        result = user_torso(observation, **as_declared(user_torso, settings.network_kwargs))
    except Exception as error:
        raise InputError(f"{place} raised {describe_exception(error)}") from None
    outputs = result if isinstance(result, dict) and "features" in result else {"features": result}
    for output in outputs.values():
        if not isinstance(output, KerasTensor):
            raise InputError(
                f"{place} returned a {type(output).__name__}. It has to apply Keras layers to the observation "
                "that it is given, and return the features, or a dict of `features` and further outputs."
            )
    extras = {name: output for name, output in outputs.items() if name != "features"}
    return keras.layers.Flatten()(outputs["features"]), extras
