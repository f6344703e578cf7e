"""`hvd_rl.load_config`: builds a Config from a preset, a file or a dict, what that extends, and overrides."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvd_rl.agents.adapting import adapted_layers
from hvd_rl.agents.configuring import agent_rules, make_config, settings_like
from hvd_rl.agents.registry import every_key, require_agent_name
from hvd_rl.config.keys import KEYS, PATH_KEYS, flat_settings, flatten, open_key_of
from hvd_rl.config.layers import DEFAULT_AGENT, Layer, merge
from hvd_rl.config.presets import preset_files
from hvd_rl.config.provenance import Origin
from hvd_rl.config.secrets import remember_secrets
from hvd_rl.config.settings import Config
from hvd_rl.config.values import from_python, resolved, storable, with_based_numbers, with_files_beside
from hvd_rl.config.yaml_text import parse_yaml, read_yaml
from hvd_rl.errors import InputError, suggestion
from hvd_rl.masking import MASK, names_secret
from hvd_rl.runs import config_file

_MAX_EXTENDS = 16
# On the command line, these take their text as it is.
_TEXT_KEYS = (
    *PATH_KEYS,
    "dataset.decimal",
    *(key for key, field in KEYS.items() if field.annotation in (str, str | None)),
)
_TEXT_WITH_YAML_SIGNS = re.compile(r"""[#&*!|>%@`]|[-?:](\s|$)|[^\[{'"].*(\s#|:\s|:$)""")
Overrides = Iterable[str] | Mapping[str, Any]


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """Returns the settings of a preset, a YAML file or a dict, with overrides such as `["seed=1"]` or `{"seed": 1}`.

    A dict's keys are nested or dotted, as a file's are, and it may have `extends`. Where a key names code, its
    value may be the class or function itself, and `dataset.path` may be a DataFrame. `${env:NAME}` in a text is read
    from the environment.
    Raises InputError, naming the place and the cause, if anything is unknown or out of range.
    """
    if isinstance(source, Mapping):
        layers = _dict_layers(dict(source))
    elif isinstance(source, str | os.PathLike):
        layers = _file_layers(os.fspath(source), Path(), ())
    else:
        raise InputError(
            f"load_config takes a preset's name, a file or a dict, not a {type(source).__name__}."
        )
    layers.append(_override_layer(overrides))
    for layer in layers:
        if "agent.name" in layer.values:
            require_agent_name(layer.values["agent.name"], layer.place)
    layers = adapted_layers(layers)
    values = merge(layers, agent_rules)
    places = {key: _place_of(key, layer) for layer in layers for key in layer.values if key in values}
    values, references = resolved(values, places)
    config = make_config(values, places, trusted=True)
    provenance = replace(config.provenance, origin=_origin(layers, config), references=references)
    return config.with_provenance(provenance)


def override(config: Config, overrides: Overrides, changeable: tuple[str, ...]) -> Config:
    """Returns a copy with overrides, whose keys have to begin with one of `changeable`.

    The agent cannot be among them. None of the user's code is run, and only the overrides may read the environment.
    """
    layer = _override_layer(overrides)
    for key in layer.values:
        if not key.startswith(changeable):
            groups = ", ".join(prefix.replace(".", ".*") for prefix in changeable)
            raise InputError(f"{layer.place}: {key} cannot be changed here; only {groups} can.")
    values, references = resolved(layer.values, dict.fromkeys(layer.values, layer.place))
    layer = replace(layer, values=values)
    layers = [Layer("the run's config.yaml", flat_settings(config) | config.provenance.ignored), layer]
    remember_secrets(layers[0].values)
    places = {key: layer.place for layer in layers for key in layer.values}
    changed = make_config(merge(layers), places, trusted=False)
    origin = config.provenance.origin
    if origin:
        origin = replace(origin, given=origin.given.union(layer.values))
    references = config.provenance.references | references
    return changed.with_provenance(replace(changed.provenance, origin=origin, references=references))


def _place_of(key: str, layer: Layer) -> str:
    """Returns where a key of this layer was set. A stored config knows which of its values were its preset's."""
    origin = layer.origin
    if origin and origin.preset and origin.inherited.get(key, ...) == layer.values[key]:
        return f"preset {origin.preset}, as stored in {layer.place}"
    return layer.place


def _origin(layers: list[Layer], config: Config) -> Origin | None:
    given = frozenset(key for layer in layers if not layer.preset for key in layer.values)
    if layers[0].is_stored:
        return replace(layers[0].origin, given=given) if layers[0].origin else None
    presets = [layer for layer in layers if layer.preset]
    return Origin(presets[-1].preset if presets else None, _inherited_settings(presets, config), given)


def _inherited_settings(presets: list[Layer], config: Config) -> dict[str, Any]:
    """Returns every setting as it would be if the user had chosen nothing but the agent."""
    name = config.agent.name
    naming = Layer("", {"agent.name": name})
    values = {**agent_rules(name).defaults, **merge([*presets, naming], agent_rules)}
    values["agent.name"] = merge(presets, agent_rules).get("agent.name", DEFAULT_AGENT)
    return flat_settings(settings_like(config, values))


def _dict_layers(data: dict[str, Any]) -> list[Layer]:
    place = "config"
    data.pop(config_file.ORIGIN, None)  # the dict may have been read from a run's config.yaml
    extended = _extended_layers(data.pop("extends", None), place, Path(), ())
    values = from_python(flatten(data, place, every_key), place)
    return [*extended, Layer(place, storable(values, Path(), place))]


def _file_layers(source: str, folder: Path, extending: tuple[Path, ...]) -> list[Layer]:
    """Returns the layers of a preset or a file, its own last. `extending` has the files that led to it."""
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
    preset = source if source in presets else None
    place = f"preset {preset}" if preset else str(file)
    data = read_yaml(file)
    if not isinstance(data, dict):
        raise InputError(f"{place}: expected settings as `key: value` lines, such as `extends: cartpole`.")
    extended = _extended_layers(data.pop("extends", None), place, file.parent, (*extending, file))
    if config_file.is_stored_config(file, data):
        layer = config_file.stored_layer(file, data)
    else:
        values = with_based_numbers(flatten(data, place, every_key))
        layer = Layer(place, with_files_beside(values, file.parent, place), preset)
    return [*extended, replace(layer, values=storable(layer.values, file.parent, place))]


def _extended_layers(parent: object, place: str, folder: Path, extending: tuple[Path, ...]) -> list[Layer]:
    if not isinstance(parent, str | os.PathLike | None):
        raise InputError(f"{place}: extends: should be one preset's name or one file.")
    return _file_layers(os.fspath(parent), folder, extending) if parent else []


def _override_layer(overrides: Overrides) -> Layer:
    if isinstance(overrides, Mapping):
        place = "overrides"
        values = from_python(flatten(overrides, place, every_key), place)
    else:
        place = "command line"
        is_list = isinstance(overrides, Iterable) and not isinstance(overrides, str)
        values = {}
        for word in overrides if is_list else [overrides]:
            values |= _parse_override(word, place)
    return Layer(place, storable(values, Path(), place))


def _parse_override(word: object, place: str) -> dict[str, Any]:
    if not isinstance(word, str):
        raise InputError(f'overrides: should be a dict, or texts such as "seed=1"; got {word!r}.')
    key, equals, text = (part.strip() for part in word.partition("="))
    if not equals or not key:
        name, colon, _ = word.partition(":")
        shown = f"{name}: {MASK}" if colon and names_secret(name) else word
        raise InputError(f"{place}: {shown!r} should have the form key=value, such as seed=1.")
    # A path or a column's name may look like a number, or hold signs that mean something else to YAML.
    is_plain_text = key in _TEXT_KEYS and text not in ("", "null", "None") and text[0] not in "['\""
    # So may an argument for the user's code. Lists and dicts are typed in brackets, and a comment is not meant.
    is_plain_text |= bool(open_key_of(key) and _TEXT_WITH_YAML_SIGNS.match(text))
    value = text if is_plain_text else parse_yaml(text, f"{place}: {key}")
    return with_based_numbers(flatten({key: value}, place, every_key))
