"""Where a config's values came from. Messages name that, and a resumed run keeps its own values by it."""

from dataclasses import dataclass, field
from typing import Any

# Texts with `${env:NAME}` as they were written, by the value's name and the text that they became.
References = dict[tuple[str, str], str]


@dataclass(frozen=True)
class Origin:
    """Tells the user's choices from what a preset and the defaults supplied.

    A run records it, so that the command that began the run means the same after the preset is retuned.
    """

    preset: str | None
    inherited: dict[str, Any]  # every setting as it would be if the user had chosen nothing but the agent
    given: frozenset[str] = frozenset()  # the keys that the user set


@dataclass(frozen=True)
class Provenance:
    places: dict[str, str] = field(default_factory=dict)  # the preset, file or command line that set each key
    ignored: dict[str, Any] = field(default_factory=dict)  # keys that were set, but are other agents'
    origin: Origin | None = None
    references: References = field(default_factory=dict, repr=False)
