"""Builds a Config from a preset, a file or a dict, what that extends, and overrides."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hvd_rl.config.agent_names import agent_class, built_in_agents
from hvd_rl.config.keys import KEYS, flatten, nest
from hvd_rl.config.layers import Layer, merge
from hvd_rl.config.origin import (
    RUN_MARK,
    SWEEP_MARK,
    LoadedConfig,
    Origin,
    before_keys_existed,
    first_lines,
    flat_settings,
    inherited_settings,
    noted_origin,
    origin_of,
)
from hvd_rl.config.presets import preset_files
from hvd_rl.config.rules import check_combinations
from hvd_rl.config.settings import Config
from hvd_rl.config.values import PATH_KEYS, from_python, storable
from hvd_rl.config.yaml_text import parse_yaml, read_yaml
from hvd_rl.errors import InputError, suggestion

_MAX_EXTENDS = 16
_TEXT_KEYS = (
    *PATH_KEYS,
    "dataset.decimal",
    *(key for key, field in KEYS.items() if field.annotation in (str, str | None)),
)
Overrides = Iterable[str] | Mapping[str, Any]


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """The settings of a preset, a YAML file or a dict, with overrides such as `["seed=1"]` or `{"seed": 1}`.

    A dict's keys are nested or dotted, as a file's are, and it may have `extends`. Where a key names code, its
    value may be the class or function itself, and `dataset.path` may be a DataFrame.
    Raises InputError, naming the place and the cause, if anything is unknown or out of range.
    """
    if isinstance(source, Mapping):
        layers = _extended(dict(source), "config", None, ())
    elif isinstance(source, str | os.PathLike):
        layers = _file_layers(os.fspath(source), Path(), ())
    else:
        raise InputError(
            f"load_config takes a preset's name, a file or a dict, not a {type(source).__name__}."
        )
    layers.append(_override_layer(overrides))
    config = _resolve(layers, trusted=True)
    given = frozenset(key for layer in layers if not layer.preset for key in layer.values)
    if layers[0].note is None:
        presets = [layer for layer in layers if layer.preset]
        inherited = inherited_settings(presets, config.agent.name, lambda name: agent_class(name).defaults)
        config._origin = Origin(presets[-1].preset if presets else None, inherited, given)
    elif noted := noted_origin(layers[0].note, layers[0].values):
        config._origin = noted._replace(given=given)
    return config


def config_from_data(data: Mapping[str, Any], place: str) -> Config:
    """Settings that a run stored. Keys added since then take the values that it ran with."""
    flat = flatten(data, place)
    return _resolve([Layer(place, before_keys_existed(flat) | flat)])


def override(config: Config, overrides: Overrides, changeable: tuple[str, ...]) -> Config:
    """A copy with overrides, whose keys have to begin with one of `changeable`."""
    layer = _override_layer(overrides)
    for key in layer.values:
        if not key.startswith(changeable):
            groups = ", ".join(prefix.replace(".", ".*") for prefix in changeable)
            raise InputError(f"{layer.place}: {key} cannot be changed here; only {groups} can.")
    changed = _resolve([Layer("the run's config.yaml", flatten(config.model_dump(), "config")), layer])
    if origin := origin_of(config):
        changed._origin = origin._replace(given=origin.given.union(layer.values))
    return changed


def with_values(config: Config, values: Mapping[str, Any], origin: Origin | None) -> Config:
    """A copy with values that its preset or the defaults once had. `...` removes an entry of a mapping."""
    flat = {key: value for key, value in {**flat_settings(config), **values}.items() if value is not ...}
    places = config._places | dict.fromkeys(values, "preset or default, when the run began")
    changed = _validated(flat, places)
    changed._origin = origin
    check_combinations(changed, agent_class(changed.agent.name))
    return changed


def _file_layers(source: str, folder: Path, extending: tuple[Path, ...]) -> list[Layer]:
    presets = preset_files()
    file = presets.get(source) or folder / Path(source).expanduser()
    if not os.path.exists(file) or file.is_dir():  # noqa: PTH110 (Path.exists raises on an overlong name)
        where = f"{extending[-1]}: extends: " if extending else ""
        raise InputError(
            f"{where}{source} is neither a file nor a preset.{suggestion(Path(source).stem.lower(), presets)} "
            "`hvd-rl presets` lists them."
        )
    if file.resolve() in (earlier.resolve() for earlier in extending) or len(extending) > _MAX_EXTENDS:
        raise InputError(f"{extending[-1]}: extends: {source} leads in a circle, or too far.")
    place = f"preset {source}" if source in presets else str(file)
    data = read_yaml(file)
    if not isinstance(data, dict):
        raise InputError(f"{place}: expected settings as `key: value` lines, such as `extends: cartpole`.")
    *earlier, own = _extended(data, place, file, (*extending, file))
    mark, note = first_lines(file)
    if mark.startswith((RUN_MARK, SWEEP_MARK)):
        own = own._replace(values=before_keys_existed(own.values) | own.values, note=note)
    return [*earlier, own._replace(preset=source if source in presets else None)]


def _extended(
    data: dict[str, Any], place: str, file: Path | None, extending: tuple[Path, ...]
) -> list[Layer]:
    parent, folder = data.pop("extends", None), file.parent if file else Path()
    if not isinstance(parent, str | os.PathLike | None):
        raise InputError(f"{place}: extends: should be one preset's name or one file.")
    earlier = _file_layers(os.fspath(parent), folder, extending) if parent else []
    values = flatten(data, place)
    return [*earlier, Layer(place, storable(values if file else from_python(values, place), folder, place))]


def _override_layer(overrides: Overrides) -> Layer:
    if isinstance(overrides, Mapping):
        place = "overrides"
        return Layer(place, storable(from_python(flatten(overrides, place), place), Path(), place))
    place = "command line"
    values: dict[str, Any] = {}
    for override in (
        overrides if isinstance(overrides, Iterable) and not isinstance(overrides, str) else [overrides]
    ):
        if not isinstance(override, str):
            raise InputError(f'overrides: should be a dict, or texts such as "seed=1"; got {override!r}.')
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not key:
            raise InputError(f"{place}: {override!r} should have the form key=value, such as seed=1.")
        value: Any = text
        if not (key in _TEXT_KEYS and _is_plain_text(text)):
            value = parse_yaml(text, f"{place}: {key}")
        values |= flatten({key: value}, place)
    return Layer(place, storable(values, Path(), place))


def _is_plain_text(text: str) -> bool:
    """A path or a column's name may look like a number, or hold signs that mean something else to YAML."""
    return text not in ("", "null", "None") and text[0] not in "['\""


def _resolve(layers: list[Layer], *, trusted: bool = False) -> LoadedConfig:
    """An agent from outside the package is code, which reading a run's stored settings must not run."""
    agents = {"dqn": agent_class("dqn")}
    for layer in layers:
        if "agent.name" in layer.values:
            agents[layer.values["agent.name"]] = _named_agent(layer, trusted)

    def defaults_of(name: str) -> Mapping[str, Any]:
        return agents[name].defaults if agents[name] else {}

    values = merge(layers, defaults_of)
    places = {key: layer.place for layer in layers for key in layer.values if key in values}
    name = values.get("agent.name", "dqn")
    config = _validated({**defaults_of(name), **values}, places)
    check_combinations(config, agents[name])
    return config


def _validated(values: Mapping[str, Any], places: dict[str, str]) -> LoadedConfig:
    try:
        config = LoadedConfig.model_validate(nest(values))
    except ValidationError as error:
        raise InputError(_describe(error, places)) from None
    config._places.update(places)
    return config


def _named_agent(layer: Layer, trusted: bool) -> Any:
    name, known = layer.values["agent.name"], built_in_agents()
    if isinstance(name, str) and (name in known or ":" in name):
        return agent_class(name) if trusted or name in known else None
    raise InputError(
        f"{layer.place}: agent.name: {name!r} is none of {', '.join(known)}.{suggestion(str(name).lower(), known)}"
    )


def _describe(error: ValidationError, places: dict[str, str]) -> str:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    key = next(key for end in range(len(path), 0, -1) if (key := ".".join(path[:end])) in KEYS)
    reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    value = first["input"]
    hint = ""
    if key.endswith("kwargs"):
        key = ".".join(path[: key.count(".") + 2])
    if path[-1] == "[key]":
        reason = "a dict's keys should be texts, which a run can store"
    elif first["type"] == "invalid-json-value":
        key = ".".join(path[: key.count(".") + 2]) if key in KEYS else key
        reason = "should be made of numbers, texts, lists and dicts, which a run can store"
        hint = " Pass a file's path, or let a function of your own supply the object."
    elif first["type"] == "literal_error":
        hint = suggestion(str(value).lower(), first["ctx"]["expected"].replace(" or ", ", ").split(", "))
    elif isinstance(value, str) and "," in value and "parsing" in first["type"]:
        hint = " Write numbers without commas: 50_000, 0.99."
    place = f"{places[key]}: " if key in places else ""
    return f"{place}{key}: {reason}; got {str(value)[:80]!r}.{hint}"
