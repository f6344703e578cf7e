"""Reads the numbers that `env.info_metrics` names from an episode's last `info`."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hvd_rl.errors import suggestion

# A key may come with some episodes only, so its absence is reported after this many episodes or steps.
_EPISODES_BEFORE_WARNING = 5
_STEPS_BEFORE_WARNING = 1000
_DEEPEST_LISTED_KEY = 4  # an info may hold anything, even itself


class InfoMetrics:
    """Reads the values of `keys` at the end of each episode, and notices the keys that never come."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._missing_keys = list(keys)  # neither seen nor warned of yet
        self._offered_keys: set[str] = set()  # that the infos did have, for suggestions
        self._episodes = 0
        self._steps = 0

    def read(self, info: object, episode_length: int) -> list[float]:
        """Returns each key's value, or NaN if it is absent. Raises a ValueError for a value that is no number."""
        self._episodes += 1
        self._steps += episode_length
        values = [look_up(info, key) for key in self._keys]
        if self._missing_keys:
            self._missing_keys = [key for key in self._missing_keys if look_up(info, key) is None]
            self._offered_keys.update(numeric_keys(info))
        return [_as_number(key, value) for key, value in zip(self._keys, values, strict=True)]

    def warnings(self, *, final: bool = False) -> Iterator[str]:
        """Yields one warning for each key that is overdue or looks misspelt. With `final`, one episode is enough."""
        episodes_needed = 1 if final else _EPISODES_BEFORE_WARNING
        overdue = self._episodes >= episodes_needed or self._steps >= _STEPS_BEFORE_WARNING
        for key in list(self._missing_keys):
            unused_keys = self._offered_keys - {wanted.replace(".", "/") for wanted in self._keys}
            hint = suggestion(key, sorted(unused_keys))
            if overdue or hint:
                self._missing_keys.remove(key)
                yield f"env.info_metrics names {key}, which no episode's last info has held so far.{hint}"


def look_up(info: object, key: str) -> Any:
    """Returns the key's value, or None. `a/b` and `a.b` mean `info["a"]["b"]`, unless the info has that very key."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info[key]
    for position, character in enumerate(key):
        if character in "./":
            value = look_up(info.get(key[:position]), key[position + 1 :])
            if value is not None:
                return value
    return None


def numeric_keys(info: object, depth: int = _DEEPEST_LISTED_KEY) -> Iterator[str]:
    """Yields the keys that hold a number, with nested ones as `a/b`."""
    if depth == 0 or not isinstance(info, Mapping):
        return
    for key, value in info.items():
        if not isinstance(key, str):
            continue
        if _is_number(value):
            yield key
        else:
            for inner_key in numeric_keys(value, depth - 1):
                yield f"{key}/{inner_key}"


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Number)


def _as_number(key: str, value: object) -> float:
    if value is None:
        return np.nan
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        inner_key = next(numeric_keys(value), None)
        hint = "" if inner_key is None else f" Name one inside it, such as {key}/{inner_key}"
        raise ValueError(f"info[{key!r}], which env.info_metrics names, is not a number.{hint}") from None
