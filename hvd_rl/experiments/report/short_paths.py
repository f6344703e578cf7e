"""Shortens the absolute paths in settings, which say nothing to a report's reader and crowd its labels."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence

# A whole value, or a text inside a value's JSON.
_ABSOLUTE_PATH = re.compile(r'(?:^|(?<=[\[ {]"))/[^"]*')


def shorten_paths(all_settings: Sequence[dict[str, str]]) -> None:
    """Keeps as little of each path as leaves different values of a key different."""
    for key in {key for settings in all_settings for key in settings}:
        values = {settings[key] for settings in all_settings if key in settings}
        for shorten in _shortest_first(key, values):
            if len(set(map(shorten, values))) == len(values):
                for settings in all_settings:
                    if key in settings:
                        settings[key] = shorten(settings[key])
                break


def _shortest_first(key: str, values: set[str]) -> Iterator[Callable[[str], str]]:
    if key == "agent.name":
        yield lambda reference: reference.rpartition(":")[2]
    for parts in range(1, max(value.count("/") for value in values) + 1):
        yield functools.partial(_last_parts, parts=parts)


def _last_parts(value: str, parts: int) -> str:
    return _ABSOLUTE_PATH.sub(lambda path: "/".join(path[0].rstrip("/").split("/")[-parts:]), value)
