"""Gives each metric or setting a key of its own, of the few characters that MLflow allows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")

# MLflow also refuses a key that would change if it were normalised as a path.
_FORBIDDEN = re.compile(r"[^\w\-. /]|\.\.|//|/$|^/|(?<![^/])\.(?![^/])")
_LONGEST_KEY = 240  # of 250, which leaves room for a number and for the prefix of a tag


class MlflowKeys:
    """The keys so far. They follow from the order of the lines alone, so a resumed job gives the same ones."""

    def __init__(self) -> None:
        self._key_of: dict[str, str] = {}

    def renamed(self, line: Mapping[str, Value]) -> dict[str, Value]:
        """Returns the line with MLflow's keys.

        A forbidden character becomes `_`, as in `wait_s_`. Where two names would then share a key, their signs
        are spelled out, as in `cost_dollar_sign_`.
        """
        plain_keys = {name: _FORBIDDEN.sub("_", name) for name in line if name not in self._key_of}
        if plain_keys:
            self._add(plain_keys)
        return {self._key_of[name]: value for name, value in line.items()}

    def _add(self, plain_keys: dict[str, str]) -> None:
        taken = set(self._key_of.values())
        uses = Counter([*taken, *plain_keys.values()])
        # A name that MLflow allows has the first claim to itself.
        for name in sorted(plain_keys, key=lambda name: name != plain_keys[name]):
            stem = plain_keys[name]
            if uses[stem] > 1 and stem != name:
                stem = re.sub("_+", "_", _FORBIDDEN.sub(_spelled_out, name))
            stem = stem[:_LONGEST_KEY]
            key = stem
            number = 1
            while key in taken:
                number += 1
                key = f"{stem}_{number}"
            taken.add(key)
            self._key_of[name] = key


def _spelled_out(forbidden: re.Match[str]) -> str:
    sign = forbidden[0][0]
    if sign in "()":
        return "_"
    return "_".join(["", *unicodedata.name(sign, "").lower().split(), ""])
