"""Presets, files and overrides as layers of dotted keys, and how a later one changes those under it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hvd_rl.config.keys import KEYS, OPEN_KEYS, open_key_of
from hvd_rl.config.provenance import Origin

DEFAULT_AGENT: str = KEYS["agent.name"].default


@dataclass(frozen=True)
class Layer:
    place: str  # begins the messages about its keys
    values: dict[str, Any]
    preset: str | None = None  # its name, if it is one
    is_stored: bool = False  # whether a run or a sweep wrote it
    origin: Origin | None = None  # what such a file says of the command that began its run


class AgentRules(NamedTuple):
    """What naming an agent does to the layers below the name."""

    defaults: Mapping[str, Any] = {}  # replace their values
    refused_keys: Iterable[str] = ()  # are dropped from them


def merge(
    layers: Iterable[Layer], rules_of: Callable[[str], AgentRules] = lambda name: AgentRules()
) -> dict[str, Any]:
    """Returns the keys that the layers leave set. The agent's defaults are not among them."""
    values: dict[str, Any] = {}
    for layer in layers:
        stale = _superseded(layer, values)
        old_name = values.get("agent.name", DEFAULT_AGENT)
        new_name = layer.values.get("agent.name", old_name)
        if new_name != old_name:
            # A new name outranks the preset under it, and nothing of the old agent's defaults lingers.
            stale += [key for key, value in rules_of(old_name).defaults.items() if values.get(key) == value]
            stale += [*rules_of(new_name).defaults, *rules_of(new_name).refused_keys]
        for key in stale:
            values.pop(key, None)
        values |= {key: value for key, value in layer.values.items() if not _clears_mapping(key, value)}
    return values


def _clears_mapping(key: str, value: Any) -> bool:
    return key in OPEN_KEYS and value in (None, {})


def _superseded(layer: Layer, earlier: dict[str, Any]) -> list[str]:
    """Returns the earlier keys that this layer puts out of date without naming them."""
    new = layer.values
    replaced = tuple(f"{key}." for key in new if _clears_mapping(key, new[key]) or open_key_of(key))
    stale = [key for key in earlier if key.startswith(replaced)]
    if new.get("env.id") is not None and "env.factory" not in new:
        stale.append("env.factory")
    if new.get("env.factory") is not None and "env.id" not in new:
        stale.append("env.id")
    return stale
