"""The part of a network that turns observations into features: a built-in one, or the user's."""

from collections.abc import Callable
from typing import Any

import keras

from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.layers import (
    Encode,
    FillMissing,
    PatchConv,
    Standardize,
    layer_normalization,
    uniform_start,
)
from hvd_rl.specs.spaces import Field, ObservationSpec
from hvd_rl.user_code import describe_exception, load_callable

_NATURE_SIDE = 36  # the smallest image that the Nature CNN's strides leave a pixel of
_HIDDEN_UNITS = {"mlp": [256, 256], "minatar": [128], "nature": [512], "small_cnn": [128], "impala": [256]}
_SMALLEST_SIDE = {"minatar": 3, "nature": _NATURE_SIDE, "small_cnn": 12, "impala": 1}


def _conv(image: Any, filters: int, size: int, stride: int, **options: Any) -> Any:
    start = uniform_start(size * size * image.shape[-1])
    return keras.layers.Conv2D(filters, size, stride, **start, **options)(image)


def _patch_conv(image: Any, filters: int, size: int, stride: int) -> Any:
    start = uniform_start(size * size * image.shape[-1])
    return PatchConv(filters, size, stride, activation="relu", **start)(image)


def _minatar(image: Any) -> Any:
    """Young and Tian (2019)."""
    return _patch_conv(image, 16, 3, 1)


def _nature(image: Any) -> Any:
    """Mnih et al. (2015)."""
    for filters, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
        image = _conv(image, filters, size, stride, activation="relu")
    return image


def _small_cnn(image: Any) -> Any:
    """For CPUs: works at about 42 pixels a side, with a sixteenth of the Nature CNN's arithmetic."""
    if (shrink := min(image.shape[1:3]) // 42) > 1:
        image = keras.layers.AveragePooling2D(shrink)(image)
    return _patch_conv(_patch_conv(image, 16, 3, 3), 32, 4, 2)


def _impala(image: Any) -> Any:
    """The residual network of Espeholt et al. (2018)."""
    for filters in (16, 32, 32):
        image = keras.layers.MaxPooling2D(3, 2, padding="same")(_conv(image, filters, 3, 1, padding="same"))
        for _ in range(2):
            inner = _conv(keras.ops.relu(image), filters, 3, 1, padding="same", activation="relu")
            image = image + _conv(inner, filters, 3, 1, padding="same")
    return keras.ops.relu(image)


_CONVOLUTIONS: dict[str, Callable[[Any], Any]] = {
    "minatar": _minatar,
    "nature": _nature,
    "small_cnn": _small_cnn,
    "impala": _impala,
}


def _image_side(field: Field) -> int:
    """The shorter side, or 0 for a field that is no grid."""
    return min(field.image_sides, default=0)


def _channels_last(field: Field, values: Any) -> Any:
    """[batch, height, width, channels], where the channels are those of each frame in turn."""
    match field.layout:
        case "CHW" | "CH(FW)":
            return keras.layers.Permute((2, 3, 1))(values)
        case "FCHW" | "FHWC":
            order = (3, 4, 1, 2) if field.layout == "FCHW" else (2, 3, 1, 4)
            return keras.layers.Reshape((*field.image_sides, -1))(keras.layers.Permute(order)(values))
    return values if len(values.shape) == 4 else keras.ops.expand_dims(values, -1)


def network_name(settings: AgentSettings, spec: ObservationSpec) -> str:
    return _suitable(spec) if settings.network == "auto" else settings.network


def sees_images(name: str, spec: ObservationSpec) -> bool:
    return (name if name in _HIDDEN_UNITS else _suitable(spec)) != "mlp"


def _suitable(spec: ObservationSpec) -> str:
    """A matrix is an image only if it is large and holds bytes."""
    sides = [
        _image_side(field)
        for field in spec.fields
        if len(field.shape) > 2 or (field.dtype == "uint8" and _image_side(field) >= _NATURE_SIDE)
    ]
    side = max(sides, default=0)
    return "nature" if side >= _NATURE_SIDE else "minatar" if side >= 3 else "mlp"


def hidden_units(settings: AgentSettings, name: str) -> list[int]:
    return _HIDDEN_UNITS.get(name, []) if settings.hidden_units is None else settings.hidden_units


def standardized_fields(settings: AgentSettings, spec: ObservationSpec) -> list[Field]:
    wanted = bool(spec.features) if settings.standardize is None else settings.standardize
    return [f for f in spec.fields if wanted and not f.counts and f.dtype not in ("bool", "int8")]


def build_torso(
    settings: AgentSettings, spec: ObservationSpec, frames: int, widths: list[int]
) -> keras.Model:
    """A model from the list of stacked fields to features, which end in dense layers of `widths`, and extras."""
    name = network_name(settings, spec)
    inputs = [keras.Input(field.stacked_shape(frames), dtype=field.dtype) for field in spec.fields]
    encoded = []
    for field, raw in zip(spec.fields, inputs, strict=True):
        values = Encode(field, frames)(raw)
        if field in standardized_fields(settings, spec):
            values = Standardize(field, frames)(values)
        encoded.append(FillMissing(spec.features)(raw, values) if spec.features else values)
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if settings.precision == "bfloat16" else "float32")
    try:
        built_in = name in _HIDDEN_UNITS
        extras = (
            {"features": _built_in(name, spec, encoded)} if built_in else _own(settings, spec.nest(encoded))
        )
        features = extras.pop("features")
        for width in widths:
            features = keras.layers.Dense(width, **uniform_start(features.shape[-1]))(features)
            features = keras.ops.relu(layer_normalization()(features) if settings.layer_norm else features)
        outputs = keras.tree.map_structure(lambda own: keras.ops.cast(own, "float32"), (features, extras))
        return keras.Model(inputs, outputs)
    finally:
        keras.config.set_dtype_policy(previous)


def _built_in(name: str, spec: ObservationSpec, encoded: list[Any]) -> Any:
    is_image = [name != "mlp" and _image_side(field) >= _SMALLEST_SIDE[name] for field in spec.fields]
    if name != "mlp" and not any(is_image):
        raise InputError(
            f"agent.network: {name} needs an image of at least {_SMALLEST_SIDE[name]} pixels a side, "
            f"and the observation is {spec.describe()}. Use auto or mlp."
        )
    parts = []
    for field, values, image in zip(spec.fields, encoded, is_image, strict=True):
        if image:
            values = _CONVOLUTIONS[name](_channels_last(field, values))
        parts.append(keras.layers.Flatten()(values))
    return parts[0] if len(parts) == 1 else keras.layers.Concatenate()(parts)


def _own(settings: AgentSettings, observation: Any) -> dict[str, Any]:
    """The features, and any further outputs, by name."""
    build, place = load_callable(settings.network, "agent.network"), f"agent.network: {settings.network}"
    try:
        result = build(observation, **settings.network_kwargs)
    except Exception as error:
        raise InputError(f"{place} raised {describe_exception(error)}") from None
    outputs = result if isinstance(result, dict) and "features" in result else {"features": result}
    for output in outputs.values():
        if not isinstance(output, keras.KerasTensor):
            raise InputError(
                f"{place} returned a {type(output).__name__}. It has to apply Keras layers to the observation "
                "that it is given, and return the features, or a dict of `features` and further outputs."
            )
    return outputs | {"features": keras.layers.Flatten()(outputs["features"])}
