"""The part of a network that turns observations into features: a built-in one, or the user's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import KerasTensor

from hvd_rl.arguments import as_declared
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.architectures import ARCHITECTURES, NATURE_SIDE
from hvd_rl.networks.layers import (
    Encode,
    FillMissing,
    Standardize,
    is_picture,
    is_wide,
    layer_normalization,
    uniform_start,
)
from hvd_rl.networks.table_encoding import TableEncoding
from hvd_rl.specs.spaces import Field, ObservationSpec
from hvd_rl.user_code import describe_exception, load_callable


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
    if settings.network != "auto":
        return settings.network
    name = _automatic_network(spec)
    return settings.image_network if name == "nature" else name


def sees_images(name: str, spec: ObservationSpec) -> bool:
    """Returns whether the torso is convolutional. One of the user's is taken to be so wherever `auto` would be."""
    built_in_name = name if name in ARCHITECTURES else _automatic_network(spec)
    return built_in_name != "mlp"


def _automatic_network(spec: ObservationSpec) -> str:
    """Returns the torso that suits the largest image. A matrix is an image only if it is large and holds bytes."""
    sides = [
        _image_side(field)
        for field in spec.fields
        if len(field.shape) > 2 or (field.dtype == "uint8" and _image_side(field) >= NATURE_SIDE)
    ]
    largest_side = max(sides, default=0)
    for name in ("nature", "minatar"):
        if largest_side >= ARCHITECTURES[name].smallest_side:
            return name
    return "mlp"


def hidden_units(settings: AgentSettings, name: str) -> list[int]:
    if settings.hidden_units is not None:
        return settings.hidden_units
    return ARCHITECTURES[name].hidden_units if name in ARCHITECTURES else []


def has_own_dense_layers(name: str) -> bool:
    """Returns whether the torso's dense layers are of a kind that no head has."""
    return name in ARCHITECTURES and ARCHITECTURES[name].dense is not None


def feature_grid(torso: keras.Model) -> tuple[int, int, int]:
    """Returns the height, width and channels that the features are flattened from. Other features are one pixel."""
    width = torso.output[0].shape[-1]
    last = torso.layers[-1]
    if (
        isinstance(last, keras.layers.Flatten)
        and len(last.input.shape) == 4
        and last.output.shape[-1] == width
    ):
        return last.input.shape[1:]
    return 1, 1, width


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
        if name in ARCHITECTURES:
            features = _built_in_features(name, spec, encoded)
        else:
            features, extras = _user_outputs(settings, spec.nest(encoded))
        for width in widths:
            features = _dense(settings, name, features, width)
        outputs = keras.tree.map_structure(
            lambda output: keras.ops.cast(output, "float32"), (features, extras)
        )
        return keras.Model(inputs, outputs)


def _dense(settings: AgentSettings, name: str, features: KerasTensor, width: int) -> KerasTensor:
    if name in ARCHITECTURES and (own_dense := ARCHITECTURES[name].dense):
        return own_dense(features, width)
    features = keras.layers.Dense(width, **uniform_start(features.shape[-1]))(features)
    if settings.layer_norm:
        features = layer_normalization()(features)
    return keras.ops.relu(features)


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
            # An env may have made the table's columns its own Discrete observation, or a single number.
            is_vector = frame_stack == 1 and len(field.shape) == 1 and not field.counts
            if settings.feature_bins and is_vector and network_name(settings, spec) == "mlp":
                values = TableEncoding(spec.features, settings.feature_bins)(raw, values)
        encoded.append(values)
    return encoded


def _built_in_features(name: str, spec: ObservationSpec, encoded: list[KerasTensor]) -> KerasTensor:
    """Returns all fields flattened and side by side, after the named convolutions on those that are images."""
    convolutions = ARCHITECTURES[name].convolutions
    smallest_side = ARCHITECTURES[name].smallest_side
    are_images = [_image_side(field) >= smallest_side for field in spec.fields]
    if convolutions and not any(are_images):
        raise InputError(
            f"agent.network: {name} needs an image of at least {smallest_side} pixels a side, "
            f"and the observation is {spec.describe()}. Use auto or mlp."
        )
    parts = []
    for field, values, is_image in zip(spec.fields, encoded, are_images, strict=True):
        if convolutions and is_image:
            values = convolutions(_channels_last(field, values))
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
