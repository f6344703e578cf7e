"""A table's episodes for a policy with memory, found as those of a log are, with what was done at each step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import from_normalized
from hvd_rl.datasets.tables.actions import read_actions
from hvd_rl.datasets.tables.cells import only_numbers
from hvd_rl.datasets.tables.ends import FLAGS, read_ends
from hvd_rl.datasets.tables.episode_order import Order, one_step_order, order_rows
from hvd_rl.datasets.tables.roles import Roles, assign_roles, expand
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import counting
from hvd_rl.specs.rows import last_steps
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

_STAND_INS = {"action": "the policy's own action", "reward": "the mean reward of its training"}


class TableHistory(NamedTuple):
    # The rows that are first in their episodes, those that are second, and so on. Longer episodes come first.
    turns: list[np.ndarray]
    steps: (
        np.ndarray
    )  # [rows, width]: each row's `last_steps` for the next, with NaN for what the table lacks


def table_history(
    table: Table,
    task: TaskSpec,
    given: ReadingSettings,
    trained: ReadingSettings,
    inputs: Sequence[str],
    notes: Notes,
) -> TableHistory:
    """`given` describes this table, and `trained` the policy's log. The policy reads these `inputs` of a step."""
    sheets, settings = Sheets([table]), _merged(table, given, trained)
    known = [feature.name for feature in task.observation.features]
    roles = assign_roles(sheets, settings.columns, known, Notes(), masked=False, is_log=False)
    columns, count = roles.columns, len(table)
    actions = _actions(sheets, roles, task.action, notes) if "action" in inputs else None
    if actions is None:
        actions = np.full((count, *task.action.field.shape), np.nan)
    elif task.action.low and settings.actions_normalized:
        actions = from_normalized(actions, task.action)
    paid = "reward" in columns and "reward" in inputs
    rewards = only_numbers(sheets, columns["reward"]) if paid else np.full(count, np.nan)
    ends = read_ends(sheets, roles, nowhere := np.zeros(count, bool), settings, Notes())
    if settings.one_step:
        order = one_step_order(sheets, columns)
    else:
        _require_order(table, columns, task.row_order)
        order = order_rows(
            sheets, columns, ends.terminated | ends.truncated, nowhere, nowhere, settings, notes
        )
        _warn_of_lost_history(table, order, task.row_order.get("first_step"), notes)
        if not columns.keys() & {"episode", "step", *FLAGS}:
            notes.warn(
                f"{table.file}: nothing marks its episodes, so the policy's memory runs through all rows. Name "
                "their column with columns.episode, or set one_step=true if each row begins one."
            )
    went_on = order.followed & ~(ends.terminated | ends.truncated)[order.rows]
    lacking = {"action": np.isnan(actions).reshape(count, -1).any(1), "reward": np.isnan(rewards)}
    for name in inputs:
        if len(rows := order.rows[went_on & lacking[name][order.rows]]):
            notes.warn(
                f"{table.place(rows.min())}: has no {name} ({len(rows):,} such rows), and its episode goes on. The "
                f"policy recalls each step's {name}, so {_STAND_INS[name]} stands in. If a column has it, name that "
                f"with columns.{name}."
            )
    lengths = np.diff(np.flatnonzero(~went_on), prepend=-1)
    depth = counting(lengths)
    by_turn = order.rows[np.lexsort((-lengths.repeat(lengths), depth))]
    turns = np.split(by_turn, np.bincount(depth).cumsum()[:-1])
    return TableHistory(turns, last_steps(actions, rewards, ~nowhere))


def _require_order(table: Table, columns: dict[str, str], trained: dict[str, Any]) -> None:
    """Without the columns that arranged the log, named or not, other rows would pass for a row's history."""
    for roles, duty in [
        (["episode"], "grouped its rows into episodes"),
        (["step", "time"], "put its rows in order"),
    ]:
        for role in trained.keys() & roles if not columns.keys() & roles else ():
            raise InputError(
                f"{table.file}: has no column `{trained[role]}`, which in the policy's log {duty}, and a policy "
                f"with memory needs it. If it has another name here, give that as columns.{role}."
            )


def _warn_of_lost_history(table: Table, order: Order, first_step: int | None, notes: Notes) -> None:
    firsts, afresh = (
        order.bounds[:-1],
        "The policy takes it for an episode's first, and recalls nothing before it.",
    )
    if order.steps is not None and first_step is not None:
        if len(late := order.rows[firsts[order.steps[firsts] > first_step]]):
            notes.warn(
                f"{table.place(late.min())}: its episode lacks the steps before it ({len(late):,} such episodes), "
                f"since those of the log began by step {first_step}. {afresh} Add the earlier rows."
            )
    elif order.last.all():
        notes.warn(f"{table.file}: each episode has one row. {afresh} If there were earlier rows, add them.")
    if len(resumed := order.rows[1:][~(order.followed | order.last)[:-1]]):
        notes.warn(
            f"{table.place(resumed.min())}: follows a skipped step ({len(resumed):,} such rows). {afresh}"
        )


def _merged(table: Table, given: ReadingSettings, trained: ReadingSettings) -> ReadingSettings:
    """The log's settings hold unless others are given. Only the columns that order the rows have to be there."""
    kept = {}
    for role in ("episode", "step", "time", "action", "reward", "terminated", "truncated"):
        name = getattr(trained.columns, role)
        if name and (
            role in ("episode", "step", "time") or _has(table, [name] if isinstance(name, str) else name)
        ):
            kept[role] = name
    if given.columns.step or given.columns.time:  # either replaces both
        kept = {role: name for role, name in kept.items() if role not in ("step", "time")}
    kept["ignore"] = [name for name in trained.columns.ignore if _has(table, [name])]
    columns = given.columns.model_copy(update=kept | given.columns.model_dump(exclude_unset=True))
    inherited = {"time_format", "break_at_gaps", "one_step", "actions_normalized"} - given.model_fields_set
    return given.model_copy(update={key: getattr(trained, key) for key in inherited} | {"columns": columns})


def _has(table: Table, names: list[str]) -> bool:
    try:
        return bool(expand(table, names, ""))
    except InputError:
        return False


def _actions(sheets: Sheets, roles: Roles, spec: ActionSpec, notes: Notes) -> np.ndarray | None:
    """As the store has them, but as floats."""
    if not roles.actions:
        return None
    if len(roles.actions) != (width := int(np.prod(spec.field.shape))):
        raise InputError(
            f"{sheets.tables[0].file}: has its action in {listing(roles.actions)}, and the policy's has {width} "
            "elements. Name a column for each with columns.action."
        )
    if spec.labels:
        return read_actions(sheets, roles.actions, spec.labels, ReadingSettings(), notes)[0]
    values = np.stack([only_numbers(sheets, name) for name in roles.actions], 1)
    if spec.low:
        return values
    for name, column, choices in zip(roles.actions, values.T, _choices(spec), strict=True):
        if (unknown := ~np.isin(column, choices) & ~np.isnan(column)).any():
            raise sheets.error(
                unknown.argmax(), name, f", which is not among the actions {listing(map(str, choices))}."
            )
        column[:] = np.where(np.isnan(column), np.nan, np.searchsorted(choices, column))
    return values.reshape(-1, *spec.field.shape)


def _choices(spec: ActionSpec) -> list[Sequence[int]]:
    """For each element of a numbered action."""
    if spec.discrete:
        return [spec.numbers or range(spec.start, spec.start + spec.count)]
    return [range(start, start + count) for start, count in zip(spec.starts, spec.counts, strict=True)]
