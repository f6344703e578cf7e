"""Finds the columns that say which actions a row allows, and which actions their masks stand for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.schema.evidence import Evidence, Role
from hvd_rl.datasets.schema.usual_names import Container, Match, usual_names
from hvd_rl.datasets.spaces.action_range import taken_actions
from hvd_rl.datasets.tables.categories import indices_among
from hvd_rl.datasets.tables.column_names import list_name, name_key
from hvd_rl.datasets.tables.masks import CellLists
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.specs.spaces import ActionSpec, TaskSpec


class AllowedColumns(NamedTuple):
    """The column of allowed actions, or the several that its lists were spread over."""

    names: list[str]
    evidence: Evidence


def find_allowed_columns(
    sheets: Sheets, free: Sequence[str], get_actions: Callable[[], Sequence[str]], *, expected: bool
) -> AllowedColumns | None:
    """Returns those of the `free` columns that have a usual name for allowed actions.

    Unless masks are `expected`, the cells also have to hold flags or actions: `legal` may be a plain feature.
    """
    list_keys = [list_name(name_key(name)) for name in free]
    for usual_name in usual_names(Role.ALLOWED, Container.TABLE):
        usual_key = name_key(usual_name)
        names = [name for name, key in zip(free, list_keys, strict=True) if key == usual_key]
        if not names:
            continue
        columns = AllowedColumns(names, Match(names[0], usual_name).evidence)
        if expected:
            return columns
        actions = get_actions()
        cells = CellLists(sheets, names, actions)
        entries = cells.entries
        mostly_actions = 2 * (indices_among(entries, actions) >= 0).sum() >= len(entries)
        if cells.are_flags() or (mostly_actions and ("action" in usual_key or cells.longest > 1)):
            return columns if entries else None
    return None


def next_allowed_columns(table: Table, allowed: str, prefix: str) -> list[str]:
    """Returns the columns that say what the next observation allows, such as `next_allowed` or `allowed_next`."""
    key = list_name(name_key(allowed))
    next_keys = (name_key(prefix) + key, key + "next")
    return [name for name in table.names if list_name(name_key(name)) in next_keys]


def infer_masked_actions(
    sheets: Sheets,
    names: list[str],
    action: ActionSpec | None,
    taken: np.ndarray,
    settings: ReadingSettings,
    task: TaskSpec | None,
) -> ActionSpec:
    """Returns the actions that the elements of a mask stand for. `taken` holds the actions of all steps."""
    if action:
        if not action.discrete:
            raise Unreadable(f"`{names[0]}` lists allowed actions, but the actions are quantities.")
        return action
    count = settings.action_count or _flag_count(sheets, names)
    if count:
        return ActionSpec(count, settings.action_start or 0)
    if task and task.action.discrete:
        return task.action
    return taken_actions(np.unique(taken).astype(int).tolist())


def _flag_count(sheets: Sheets, names: Sequence[str]) -> int:
    """Returns how many actions there are if the cells hold a flag for each, and otherwise 0."""
    cells = CellLists(sheets, names, ())
    return cells.longest if cells.are_flags() else 0
