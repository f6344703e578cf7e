"""Settings as a flat table of dotted keys, and back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic.fields import FieldInfo

from hvd_rl.config.section import Section
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError, suggestion


def keys_of(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    """Returns the section's fields, and those of the sections inside it, by their dotted keys."""
    keys: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= keys_of(field.annotation, f"{prefix}{name}.")
        else:
            keys[prefix + name] = field
    return keys


# The keys that every config has. Its agent adds more under `agent`.
KEYS = keys_of(Config)
# Keys that hold a mapping of the user's own. Their entries are set, and merged, one by one.
OPEN_KEYS = tuple(key for key, field in KEYS.items() if str(field.annotation).startswith("dict["))
# Keys whose value may name the user's code. So may `env.id`, as `module:Id`.
CODE_KEYS = ("env.factory", "agent.name", "agent.network", "agent.loss", "optimizer.name")
WRAPPERS = "env.wrappers"
# Keys whose values reach the user's code as arguments.
ARGUMENT_KEYS = (*OPEN_KEYS, WRAPPERS)
PATH_KEYS = ("dataset.path", "dataset.cache_folder", "agent.initial_weights", "checkpoint.mirror")
MAX_DEPTH = 32  # of nested values, and of the parts of a dotted key
_SECTIONS = {key[:dot] for key in KEYS for dot, letter in enumerate(key) if letter == "."}

KnownKeys = Callable[[], Iterable[str]]


class _Entry(str):
    """The key of an entry that was written inside its mapping, where a dot is part of the entry's name."""


def flatten(data: Mapping[Any, Any], place: str, known: KnownKeys = KEYS.keys) -> dict[str, Any]:
    """Returns nested or dotted settings by their dotted keys.

    Raises InputError for a key that is given twice or is unknown, and suggests the closest of `known()`. Any name
    passes under `agent`, whose keys depend on which agent is chosen.
    """
    flat: dict[str, Any] = {}
    for key, value in _entries(data, "", place, known):
        if key in flat:
            raise InputError(f"{place}: {key} is set twice.")
        flat[key] = value
    return flat


def _entries(data: Mapping[Any, Any], prefix: str, place: str, known: KnownKeys) -> Iterator[tuple[str, Any]]:
    for name, value in data.items():
        key = f"{prefix}{name}"
        if key.count(".") >= MAX_DEPTH:
            raise InputError(f"{place}: the key {key[:60]}... is nested more than {MAX_DEPTH} deep.")
        if key in OPEN_KEYS and isinstance(value, Mapping) and value:
            for entry, entry_value in value.items():
                yield _Entry(f"{key}.{entry}"), entry_value
        elif key in KEYS or open_key_of(key) or is_agent_key(key):
            yield key, value
        elif key not in _SECTIONS:
            raise unknown_key(key, place, known())
        elif isinstance(value, Mapping):
            yield from _entries(value, f"{key}.", place, known)
        elif value is not None:
            example = next(inner for inner in KEYS if inner.startswith(f"{key}."))
            raise InputError(f"{place}: {key} is a group of settings, such as {example}, and not one value.")


def flat_settings(config: Config) -> dict[str, Any]:
    """Returns every setting by its dotted key. A mapping of the user's counts by its entries alone."""
    flat = flatten(config.model_dump(), "config")
    return {key: value for key, value in flat.items() if key not in OPEN_KEYS}


def open_key_of(key: str) -> str | None:
    """Returns the mapping that this key is an entry of, such as `env.kwargs` for `env.kwargs.gravity`."""
    return next((parent for parent in OPEN_KEYS if key.startswith(f"{parent}.")), None)


def is_agent_key(key: str) -> bool:
    return key.rpartition(".")[0] == "agent"


def unknown_key(key: str, place: str, known: Iterable[str]) -> InputError:
    known = list(known)
    in_other_sections = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = suggestion(key, in_other_sections) or suggestion(key, [*known, *_SECTIONS, "extends"])
    if not hint and in_other_sections:
        hint = f" Did you mean {in_other_sections[0]}?"
    return InputError(f"{place}: unknown key {key}.{hint}")


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Returns dotted settings as nested mappings.

    A key such as `env.kwargs.config.x` sets `x` inside the entry `config`, and keeps the rest of that entry.
    """
    nested: dict[str, Any] = {}
    inside_entries = []
    for key, value in flat.items():
        section, name = _section_and_name(key)
        if "." in name and not isinstance(key, _Entry):
            inside_entries.append(key)
        else:
            _group(nested, section)[name] = value

    # An entry for evaluation replaces the env's whole entry, so it is set last, and starts from that.
    for key in sorted(inside_entries, key=lambda key: (key.startswith("evaluation."), key)):
        section, name = _section_and_name(key)
        group = _group(nested, section)
        entry = name.partition(".")[0]
        env_kwargs = nested.get("env", {}).get("kwargs", {})
        if section == "evaluation.env_kwargs" and entry in env_kwargs:
            group.setdefault(entry, env_kwargs[entry])
        _set_inside(group, name, flat[key])
    return nested


def _section_and_name(key: str) -> tuple[str, str]:
    section = open_key_of(key) or key.rpartition(".")[0]
    return section, key.removeprefix(f"{section}.")


def _group(nested: dict[str, Any], section: str) -> dict[str, Any]:
    for part in filter(None, section.split(".")):
        nested = nested.setdefault(part, {})
    return nested


def _set_inside(group: dict[str, Any], name: str, value: Any) -> None:
    """Sets a dotted name inside the group's entries. Below one that is no mapping, the dot is part of a name."""
    entry, dot, rest = name.partition(".")
    if dot and name not in group and isinstance(group.get(entry), dict | None):
        group[entry] = dict(group.get(entry) or {})  # a copy, since a YAML alias may share it
        _set_inside(group[entry], rest, value)
    else:
        group[name] = value
