"""Reads the numbers that `env.info_metrics` names from an episode's last `info`."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hvd_rl.errors import suggestion

# A key may come with some episodes only, so its absence is reported after this many episodes or steps.
_PATIENT_EPISODES, _PATIENT_STEPS = 5, 1000
_DEEPEST = 4  # of the keys that are listed; an info may hold anything, even itself


class InfoMetrics:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._missing = keys, list(keys)
        self._offered: set[str] = set()
        self._episodes = self._steps = 0

    def read(self, info: Any, length: int) -> list[float]:
        """NaN for a key that is absent. Raises a ValueError for a value that is no number."""
        self._episodes, self._steps = self._episodes + 1, self._steps + length
        values = [look_up(info, key) for key in self._keys]
        if self._missing:
            self._missing = [key for key in self._missing if look_up(info, key) is None]
            self._offered.update(numeric_keys(info))
        return [_number(key, value) for key, value in zip(self._keys, values, strict=True)]

    def warnings(self, *, final: bool = False) -> Iterator[str]:
        """Each missing key is reported once. With `final`, no more episodes are waited for."""
        overdue = self._episodes >= (1 if final else _PATIENT_EPISODES) or self._steps >= _PATIENT_STEPS
        for key in list(self._missing):
            hint = suggestion(key, sorted(self._offered - {key.replace(".", "/") for key in self._keys}))
            if overdue or hint:
                self._missing.remove(key)
                yield f"env.info_metrics names {key}, which no episode's last info has held so far.{hint}"


def look_up(info: Any, key: str) -> Any:
    """`a/b` and `a.b` are `info["a"]["b"]`, unless the info has that very key. None if there is no such value."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info[key]
    splits = (at for at, letter in enumerate(key) if letter in "./")
    found = (look_up(info.get(key[:at]), key[at + 1 :]) for at in splits)
    return next((value for value in found if value is not None), None)


def numeric_keys(info: Any, depth: int = _DEEPEST) -> Iterator[str]:
    for key, value in info.items() if depth and isinstance(info, Mapping) else ():
        if isinstance(key, str):
            yield from [key] if _is_number(value) else (f"{key}/{k}" for k in numeric_keys(value, depth - 1))


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Number)


def _number(key: str, value: Any) -> float:
    try:
        return np.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        inner = "".join(f" Name one inside it, such as {key}/{k}" for k in list(numeric_keys(value))[:1])
        raise ValueError(f"info[{key!r}], which env.info_metrics names, is not a number.{inner}") from None
