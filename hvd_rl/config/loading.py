"""Builds a Config from a preset or a file, the files that it extends, and overrides."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from hvd_rl.config.agent_names import agent_class, built_in_agents
from hvd_rl.config.keys import CODE_KEYS, KEYS, OPEN_KEYS, flatten, nest, open_key_of
from hvd_rl.config.presets import preset_files
from hvd_rl.config.rules import check_combinations
from hvd_rl.config.settings import Config
from hvd_rl.config.yaml_text import parse_yaml, read_yaml
from hvd_rl.errors import InputError, suggestion

_MAX_EXTENDS = 16
_PATH_KEYS = ("dataset.path", "dataset.cache_folder", "agent.initial_weights")
_TEXT_KEYS = (
    *_PATH_KEYS,
    "dataset.decimal",
    *(key for key, field in KEYS.items() if field.annotation in (str, str | None)),
)


class _Layer(NamedTuple):
    place: str
    values: dict[str, Any]


def load_config(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """The settings of a preset or a YAML file, with overrides such as `"seed=1"` applied.

    Raises InputError, naming the place and the cause, if anything is unknown or out of range.
    """
    given = [overrides] if isinstance(overrides, str) else overrides
    return _resolve([*_file_layers(os.fspath(source), Path(), ()), _override_layer(given)], trusted=True)


def config_from_data(data: Mapping[str, Any], place: str) -> Config:
    """Settings that a run stored. Keys added since then take their defaults."""
    return _resolve([_Layer(place, flatten(data, place))])


def override(config: Config, overrides: Iterable[str], changeable: tuple[str, ...]) -> Config:
    """A copy with overrides, whose keys have to begin with one of `changeable`."""
    layer = _override_layer(overrides)
    for key in layer.values:
        if not key.startswith(changeable):
            groups = ", ".join(prefix.replace(".", ".*") for prefix in changeable)
            raise InputError(f"{layer.place}: {key} cannot be changed here; only {groups} can.")
    return _resolve([_Layer("the run's config.yaml", flatten(config.model_dump(), "config")), layer])


def _file_layers(source: str, folder: Path, extending: tuple[Path, ...]) -> list[_Layer]:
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
    parent = data.pop("extends", None)
    if not isinstance(parent, str | None):
        raise InputError(f"{place}: extends: should be one preset's name or one file.")
    earlier = _file_layers(parent, file.parent, (*extending, file)) if parent else []
    return [*earlier, _Layer(place, _anchor_paths(flatten(data, place), file.parent))]


def _override_layer(overrides: Iterable[str]) -> _Layer:
    place = "command line"
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not key:
            raise InputError(f"{place}: {override!r} should have the form key=value, such as seed=1.")
        value: Any = text
        if not (key in _TEXT_KEYS and _is_plain_text(text)):
            value = parse_yaml(text, f"{place}: {key}")
        values |= flatten({key: value}, place)
    return _Layer(place, _anchor_paths(values, Path()))


def _is_plain_text(text: str) -> bool:
    """A path or a column's name may look like a number, or hold signs that mean something else to YAML."""
    return text not in ("", "null", "None") and text[0] not in "['\""


def _anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute, so that the run's stored config means the same from any folder."""

    def anchor(path: Any) -> Any:
        if not isinstance(path, str) or not path or ":" in path.partition("/")[0]:
            return path  # left for validation to refuse, or a name with a scheme
        beside, here = (os.path.abspath(base / Path(path).expanduser()) for base in (folder, Path()))  # noqa: PTH100
        found = [os.path.exists(name) or any(glob.iglob(name)) for name in (beside, here)]  # noqa: PTH110, PTH207
        return here if found == [False, True] else beside

    for key, value in values.items():
        if key == "actors.python" and "/" in str(value):  # a bare name is looked for on PATH
            values[key] = anchor(value)
        elif key in _PATH_KEYS:
            values[key] = [anchor(path) for path in value] if isinstance(value, list) else anchor(value)
        elif key in CODE_KEYS and isinstance(value, str):
            file, _, name = value.rpartition(":")
            values[key] = f"{anchor(file)}:{name}" if file.endswith(".py") else value
    return values


def _resolve(layers: list[_Layer], *, trusted: bool = False) -> Config:
    """An agent from outside the package is code, which reading a run's stored settings must not run."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    agent = agent_class("dqn")
    for layer in layers:
        old_name, stale = values.get("agent.name", "dqn"), _superseded(layer, values)
        if layer.values.get("agent.name", old_name) != old_name:
            # A new name outranks the preset under it, and nothing of the old agent's defaults lingers.
            stale += [key for key, value in agent.defaults.items() if values.get(key) == value]
            agent = _named_agent(layer, trusted)
            stale += agent.defaults if agent else []
        for key in stale:
            values.pop(key, None)
        values |= {key: value for key, value in layer.values.items() if not _clears(key, value)}
        places |= dict.fromkeys(layer.values, layer.place)
    try:
        config = Config.model_validate(nest({**(agent.defaults if agent else {}), **values}))
    except ValidationError as error:
        raise InputError(_describe(error, places)) from None
    config._places.update({key: place for key, place in places.items() if key in values})
    check_combinations(config, agent)
    return config


def _clears(key: str, value: Any) -> bool:
    return key in OPEN_KEYS and value in (None, {})


def _superseded(layer: _Layer, earlier: dict[str, Any]) -> list[str]:
    """Earlier keys that this layer puts out of date without naming them."""
    new = layer.values
    replaced = tuple(f"{key}." for key in new if _clears(key, new[key]) or open_key_of(key))
    stale = [key for key in earlier if key.startswith(replaced)]
    if new.get("env.id") is not None and "env.factory" not in new:
        stale.append("env.factory")
    if new.get("env.factory") is not None and "env.id" not in new:
        stale.append("env.id")
    return stale


def _named_agent(layer: _Layer, trusted: bool) -> Any:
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
    if first["type"] == "literal_error":
        hint = suggestion(str(value).lower(), first["ctx"]["expected"].replace(" or ", ", ").split(", "))
    elif isinstance(value, str) and "," in value and "parsing" in first["type"]:
        hint = " Write numbers without commas: 50_000, 0.99."
    place = f"{places[key]}: " if key in places else ""
    return f"{place}{key}: {reason}; got {str(value)[:80]!r}.{hint}"
