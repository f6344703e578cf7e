"""The reference of all keys, made from the settings. `python -m hvd_rl.config.reference` prints its tables."""

import itertools
import json
import typing
from collections.abc import Mapping
from typing import Any, Literal

from pydantic.fields import FieldInfo

from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.keys import KEYS, keys_of


def tables(agents: Mapping[str, type[AgentSettings]]) -> str:
    """Returns a Markdown table for each section. `agents` has each built-in agent's settings."""
    parts = []
    for section, keys in itertools.groupby(KEYS, lambda key: key.partition(".")[0]):
        rows = "".join(f"| `{key}` | {_default(KEYS[key])} | {_meaning(KEYS[key])} |\n" for key in keys)
        parts.append(f"### {section}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}")
        if section == "agent":
            parts.append(_agents_table(agents))
    return "\n".join(parts)


def _agents_table(agents: Mapping[str, type[AgentSettings]]) -> str:
    owners: dict[tuple[str, str, str], list[str]] = {}
    for name, settings in sorted(agents.items()):
        for key, field in keys_of(settings, "agent.").items():
            if key not in KEYS:
                owners.setdefault((key, _default(field), _meaning(field)), []).append(name)
    rows = "".join(
        f"| `{key}` | {default} | {meaning} | {', '.join(names)} |\n"
        for (key, default, meaning), names in sorted(owners.items(), key=lambda row: (-len(row[1]), row[1]))
    )
    return f"### Keys of some agents\n\n| Key | Default | Meaning | Agents |\n|---|---|---|---|\n{rows}"


def _default(field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _meaning(field: FieldInfo) -> str:
    meaning = " ".join((field.description or "").split())
    if choices := _choices(field.annotation):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return meaning.replace("|", "&#124;")


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


if __name__ == "__main__":
    from hvd_rl.agents.registry import built_in_settings

    print(tables(built_in_settings()), end="")
