"""Finds the columns that say which actions a row allows, and which actions their masks stand for."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.usual_names import Container, Match, further_names, usual_names
from hvd_rl.datasets.spaces.action_range import taken_actions
from hvd_rl.datasets.tables.actions import NO_ACTION
from hvd_rl.datasets.tables.categories import indices_among
from hvd_rl.datasets.tables.column_names import list_name, name_key
from hvd_rl.datasets.tables.masks import CellLists
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

_FLAG_PREFIX = re.compile(r"(action)?mask|(is)?(allowed|legal|valid|available|eligible)(actions?)?|can|may")
_FORBIDS = re.compile(r"(invalid|illegal|forbidden|disallowed|blocked|unavailable)actions?(mask)?")
_STRAY_SHARE = 0.01


class AllowedColumns(NamedTuple):
    """The column of allowed actions, or the several that its lists were spread over."""

    names: list[str]
    evidence: Evidence


def find_allowed_columns(
    sheets: Sheets,
    free: Sequence[str],
    get_actions: Callable[[], Sequence[str]],
    *,
    expected: bool,
    strict: bool = True,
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
    if not strict:
        return None
    return _find_by_further_names(sheets, free, get_actions, expected) or _find_flags(
        sheets, free, get_actions
    )


def _find_by_further_names(
    sheets: Sheets, free: Sequence[str], get_actions: Callable[[], Sequence[str]], expected: bool
) -> AllowedColumns | None:
    for usual_name in further_names(Role.ALLOWED, Container.TABLE):
        names = [name for name in free if list_name(name_key(name)) == name_key(usual_name)]
        if not names:
            continue
        actions = [action for action in get_actions() if action.casefold() not in NO_ACTION]
        cells = CellLists(sheets, names, actions)
        if usual_name in ("mask", "masks"):  # It may mask anything.
            fits = cells.are_flags() and cells.longest == len(actions) > 1
        else:
            mostly_actions = 2 * (indices_among(cells.entries, actions) >= 0).sum() >= len(cells.entries)
            fits = expected or (cells.longest > 1 and (cells.are_flags() or mostly_actions))
        if fits:
            return AllowedColumns(names, Match(names[0], usual_name).evidence)
    return None


def _find_flags(
    sheets: Sheets, free: Sequence[str], get_actions: Callable[[], Sequence[str]]
) -> AllowedColumns | None:
    """Returns a column of flags for each action, such as `can_call` and `can_mail`, or `mask_0` and `mask_1`."""
    keys = {name_key(name): name for name in free if _FLAG_PREFIX.match(name_key(name))}
    if len(keys) < 2:
        return None
    actions = [name_key(action) for action in get_actions() if action.casefold() not in NO_ACTION]
    for prefix in {key.removesuffix(actions[0]) for key in keys if actions and key.endswith(actions[0])}:
        if not _FLAG_PREFIX.fullmatch(prefix) or not all(prefix + action in keys for action in actions):
            continue
        if all(
            action.isdecimal() for action in actions
        ):  # There may be flags of actions that were never taken.
            numbers = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
            actions = sorted(filter(str.isdecimal, numbers), key=int)
        names = [keys[prefix + action] for action in actions]
        if len(names) > 1 and CellLists(sheets, names, ()).are_flags(()):
            return AllowedColumns(names, Evidence(Basis.VALUES, "there is such a flag for each action"))
    return None


def has_a_column_per_action(names: Sequence[str]) -> bool:
    return len({list_name(name) for name in names}) > 1


def in_order_of_actions(names: list[str], action: ActionSpec) -> list[str]:
    """Returns the columns of a mask, sorted as the labels are if each is named after one."""
    if not action.labels or not has_a_column_per_action(names):
        return names
    by_label = []
    for label in action.labels:
        key = name_key(label)
        by_label += [
            name
            for name in names
            if name_key(name).endswith(key) and _FLAG_PREFIX.fullmatch(name_key(name).removesuffix(key))
        ]
    return by_label


def unreadable_mask(sheets: Sheets, free: Sequence[str]) -> str | None:
    """Returns a doubt about a column that is named like a mask of actions, and cannot be obeyed."""
    usual = usual_names(Role.ALLOWED, Container.TABLE) + further_names(Role.ALLOWED, Container.TABLE)
    keys = {name_key(name) for name in usual if "action" in name}
    for name in dict.fromkeys(map(list_name, free)):
        if name_key(name) not in keys and not _FORBIDS.fullmatch(name_key(name)):
            continue
        columns = [column for column in free if list_name(column) == name]
        if CellLists(sheets, columns, ()).longest > 1:
            return (
                f"{sheets.first.file}: `{name}` is named like a mask, but does not list the actions that a row "
                "allows, nor has it a 1 for each of those and a 0 for the others. Write it so, as `allowed`, or "
                f"do without, with dataset.columns.ignore=[{name}]."
            )
    return None


def check_actions_are_allowed(
    masks: np.ndarray, taken: np.ndarray, name: str, place: str, notes: Notes
) -> None:
    """Doubts masks [steps, actions] that rule out more than a stray few of the `taken` actions, which index them."""
    forbidden = np.count_nonzero(~masks[np.arange(len(taken)), taken] & masks.any(axis=1))
    if forbidden > max(2, _STRAY_SHARE * len(taken)):
        notes.doubt(
            f"{place}: `{name}` rules out the action that was taken in {forbidden:,} of {len(taken):,} steps. A "
            "mask has a 1 for each action that the row's own observation allows. Correct it, or do without, with "
            f"dataset.columns.ignore=[{name}]."
        )


def next_allowed_columns(table: Table, allowed: str, prefix: str, strict: bool) -> list[str]:
    """Returns the columns that say what the next observation allows, such as `next_allowed` or `allowed_next`."""
    key = list_name(name_key(allowed))
    next_keys = [name_key(prefix) + key, key + "next"]
    if strict and "action" in key:
        next_keys.append(key.replace("action", "nextaction"))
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
        if action.counts:
            raise Unreadable(
                f"`{names[0]}` lists allowed actions, which a table can do only for a single choice."
            )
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
