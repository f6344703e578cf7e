"""The config reference, made from the settings. `python -m hvd_rl.config.reference` prints its tables."""

import itertools
import json
import typing
from typing import Any, Literal

from pydantic.fields import FieldInfo

from hvd_rl.config.keys import KEYS


def tables() -> str:
    parts = []
    for section, keys in itertools.groupby(KEYS, lambda key: key.partition(".")[0]):
        rows = "".join(_row(key, KEYS[key]) for key in keys)
        parts.append(f"### {section}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}")
    return "\n".join(parts)


def _row(key: str, field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    shown = default if isinstance(default, str) else json.dumps(default)
    choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
    meaning = " ".join((field.description or "").split()) + (f" One of {choices}." if choices else "")
    return f"| `{key}` | `{shown}` | {meaning.replace('|', '&#124;')} |\n"


def _choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


if __name__ == "__main__":
    print(tables(), end="")
