"""Matches a table's columns to the parts of a Dict or Tuple action, by their names."""

import re
from collections.abc import Sequence

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Table
from hvd_rl.specs.spaces import ActionSpec

_ACTION_PREFIX = re.compile(r"^actions?[\W_]+(?=.)", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[./\[\]]")


def part_name(column: str) -> str:
    """Returns the key of the part that a column holds: `mode` for `mode`, `action_mode` and `action.mode`."""
    return _ACTION_PREFIX.sub("", column)


def element_names(spec: ActionSpec) -> list[str]:
    """Returns a name for each element of the flat action, such as `mode` or `arm_torque[1]`."""
    return [names[0] for names in _spellings(spec)]


def _spellings(spec: ActionSpec) -> list[list[str]]:
    spellings: list[list[str]] = [[]] * spec.elements
    for part, place in zip(spec.parts, spec.places, strict=True):
        name = "_".join(map(str, part.path))
        indexed = [f"{name}[{index}]" for index in range(part.spec.elements)]
        spellings[place] = [[name, *indexed]] if len(indexed) == 1 else [[each] for each in indexed]
    return spellings


def _key(name: str) -> str:
    return _PUNCTUATION.sub("", name_key(name))


def _matches(columns: Sequence[str], spec: ActionSpec) -> list[str | None]:
    """Returns each element's column, if one has its name. One that also says `action` comes first."""
    by_key = {_key(column): column for column in columns}
    matches = []
    for names in _spellings(spec):
        keys = [prefix + _key(name) for prefix in ("action", "actions", "") for name in names]
        matches.append(next((by_key[key] for key in keys if key in by_key), None))
    return matches


def with_action_columns(settings: ReadingSettings, table: Table, spec: ActionSpec) -> ReadingSettings:
    """Returns settings that name the action's columns, if they name none and the table has one for each element."""
    if settings.columns.action or not spec.parts or None in (matches := _matches(table.names, spec)):
        return settings
    return settings.model_copy(update={"columns": settings.columns.model_copy(update={"action": matches})})


def in_element_order(columns: Sequence[str], spec: ActionSpec) -> list[str]:
    """Returns the columns in the order of the flat action. Those with other names are taken in the space's order."""
    if len(columns) != spec.elements:
        elements = f": {listing(element_names(spec))}" if spec.parts else ""
        raise Unreadable(
            f"has its action in {listing(columns)}, and needs a column for each of {spec.elements} elements{elements}. "
            "Name them with dataset.columns.action."
        )
    if not spec.parts:
        return list(columns)
    matches = _matches(columns, spec)
    if None not in matches and len(set(matches)) == len(matches):
        return list(filter(None, matches))
    places = [index for place in spec.places for index in range(place.start, place.stop)]
    by_position = [column for _, column in sorted(zip(places, columns, strict=True))]
    if any(match not in (None, column) for match, column in zip(matches, by_position, strict=True)):
        in_order = [element_names(spec)[place] for place in places]
        raise Unreadable(
            f"has its action in {listing(columns)}, of which only some are named for its elements. List them in "
            f"dataset.columns.action in this order: {listing(in_order)}."
        )
    return by_position
