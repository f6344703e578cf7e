"""Finds a table's episodes for a recurrent policy, by the rules that find a log's, with what each step did."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.columns import assign_roles, expand
from hvd_rl.datasets.schema.evidence import Evidence, Layout, Role
from hvd_rl.datasets.schema.flags import Flags, read_flags
from hvd_rl.datasets.schema.layout import in_step_layout, with_stated_blanks
from hvd_rl.datasets.schema.order import RowOrder, infer_order, one_step_order
from hvd_rl.datasets.schema.outcomes import reward_values
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, SETTING_OF, Roles, given_names
from hvd_rl.datasets.schema.sorting.late_flags import on_last_rows
from hvd_rl.datasets.schema.sorting.repeats import repeats_in
from hvd_rl.datasets.spaces.box_actions import from_normalized
from hvd_rl.datasets.tables.action_parts import with_action_columns
from hvd_rl.datasets.tables.actions import action_values
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.errors import InputError
from hvd_rl.serving.table_inputs import TableReader
from hvd_rl.specs.episodes import index_within_runs
from hvd_rl.specs.rows import last_steps
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

_INHERITED_SETTINGS = {
    "actions_normalized",
    "break_at_gaps",
    "consecutive_rows",
    "missing_action",
    "missing_reward",
    "one_step",
    "strict",
    "terminal_values",
    "time_format",
    "time_limit_steps",
}
# A setting for one role of a group replaces the log's for all of them.
_ORDERING_ROLES = [(Role.EPISODE,), (Role.STEP, Role.TIME)]
_OPTIONAL_ROLES = [
    (Role.ACTION,),
    (Role.REWARD, Role.COST),
    (Role.TERMINATED, Role.CONTINUES),
    (Role.TRUNCATED,),
]
_ADD_EARLIER_ROWS = (
    "Add the earlier rows. To let the policy start there with no memory, pass --partial-history."
)


class TableHistory(NamedTuple):
    """The order in which a recurrent policy goes through a table's rows, and what it recalls of each."""

    # The rows that are first in their episodes, those that are second, and so on. Longer episodes come first.
    turns: list[np.ndarray]
    # [rows, width]: each row's `last_steps` for the next row, with NaN for what the policy does not read.
    steps: np.ndarray


def table_history(
    table: Table,
    reader: TableReader,
    given: ReadingSettings,
    trained: ReadingSettings,
    inputs: Sequence[str],
    notes: Notes,
    *,
    partial: bool = False,
) -> TableHistory:
    """Returns the history of each row. `given` describes this table, and `trained` the policy's log.

    `inputs` says what the policy reads of the step before: "action", "reward", both or neither. Unless the history
    may be `partial`, an episode whose earlier steps are not in the table is refused.
    """
    task = reader.task
    sheets = Sheets([table])
    settings = with_action_columns(_merged_settings(table, given, trained), table, task.action)
    features = reader.feature_columns(table, given.columns) if task.observation.features else []
    # Warnings about roles and flags concern training, so they are dropped.
    roles = assign_roles(sheets, settings.columns, features, Notes(), is_log=False, strict=settings.strict)
    if settings.strict and not settings.one_step and (repeated := repeats_in(sheets, roles)).any():
        raise InputError(
            f"{table.place(int(repeated.argmax()))}: repeats an earlier row ({repeated.sum():,} such rows), which the "
            "policy would recall as a further step. Remove them."
        )
    if Role.ACTION in roles:
        sheets = with_stated_blanks(sheets, roles, settings)
    flags = read_flags(sheets, roles, np.zeros(len(table), bool), settings, Notes())
    order = _order_rows(sheets, roles, flags, task, settings, notes)
    if (given.flag_row or task.row_order.get("flag_row")) == "first":
        late = settings.model_copy(update={"flag_row": "first"})
        flags = on_last_rows(sheets, roles, flags, order, late, Notes(refuses_at_once=True)) or flags
        order = _order_rows(sheets, roles, flags, task, settings, notes)
    if not (partial or settings.one_step):
        _require_whole_history(table, order, task.row_order.get("first_step"))
    if layout := given.row_layout or task.row_order.get("layout"):
        sheets = in_step_layout(sheets, roles, order, Layout(layout))

    actions = np.full((len(table), *task.action.field.shape), np.nan)
    if "action" in inputs and Role.ACTION in roles:
        actions = _read_actions(sheets, roles.columns(Role.ACTION), task.action)
        if task.action.low and settings.actions_normalized:
            actions = from_normalized(actions, task.action)
    rewards = np.full(len(table), np.nan)
    if "reward" in inputs and roles.payoff:
        rewards = reward_values(sheets, roles)

    goes_on = order.followed & ~flags.ended[order.rows]
    lacking = {"action": np.isnan(actions).reshape(len(table), -1).any(1), "reward": np.isnan(rewards)}
    setting_of = {"action": "action", "reward": "cost" if trained.columns.cost else "reward"}
    for name in inputs:
        rows = order.rows[goes_on & lacking[name][order.rows]]
        if len(rows):
            raise InputError(
                f"{table.place(rows.min())}: has no {name} ({len(rows):,} such rows), and its episode goes on. The "
                f"policy recalls each step's {name}, so fill it in. If a column has it, give that as "
                f"columns.{setting_of[name]}."
            )
    return TableHistory(_turns(order, goes_on), last_steps(actions, rewards, np.ones(len(table), bool)))


def _order_rows(
    sheets: Sheets, roles: Roles, flags: Flags, task: TaskSpec, settings: ReadingSettings, notes: Notes
) -> RowOrder:
    table = sheets.first
    if settings.one_step:
        return one_step_order(sheets, roles, Evidence.of_setting("one_step"))
    _require_order_columns(table, roles, task.row_order)
    is_marked = roles.has_any(Role.EPISODE, Role.STEP, *END_FLAGS, *BOUNDARY_MARKS)
    if len(table) > 1 and not (is_marked or settings.consecutive_rows or settings.time_limit_steps):
        raise InputError(
            f"{table.file}: nothing marks its episodes, so the policy's memory would run through all rows. Name "
            "their column with columns.episode, or set consecutive_rows=true if all rows are one episode."
        )
    # The newest rows have no action, reward or flag yet. That makes them neither final observations nor ends.
    no_rows = np.zeros(len(table), bool)
    stride = task.row_order.get("stride", 1)
    return infer_order(
        sheets, roles, replace(flags, unknown=no_rows), no_rows, settings, notes, stride=stride
    )


def _turns(order: RowOrder, goes_on: np.ndarray) -> list[np.ndarray]:
    lengths = np.diff(np.flatnonzero(~goes_on), prepend=-1)
    turn_of_row = index_within_runs(lengths)
    rows_by_turn = order.rows[np.lexsort((-lengths.repeat(lengths), turn_of_row))]
    return np.split(rows_by_turn, np.bincount(turn_of_row).cumsum()[:-1])


def _require_order_columns(table: Table, roles: Roles, order_of_log: Mapping[str, object]) -> None:
    """Raises `InputError` if the table lacks a column that arranged the log: any row might pass for history."""
    for alternatives, purpose in [
        ([Role.EPISODE], "grouped its rows into episodes"),
        ([Role.STEP, Role.TIME], "put its rows in order"),
    ]:
        if roles.has_any(*alternatives):
            continue
        for role in alternatives:
            if role in order_of_log:
                raise InputError(
                    f"{table.file}: has no column `{order_of_log[role]}`, which in the policy's log {purpose}, and "
                    f"a policy with memory needs it. If it has another name here, give that as columns.{role}."
                )


def _require_whole_history(table: Table, order: RowOrder, first_step: int | None) -> None:
    """Raises `InputError` for a row whose earlier steps are absent. The log's episodes began by `first_step`."""
    if order.steps is not None and first_step is not None:
        starts = order.bounds[:-1]
        late = order.rows[starts[order.steps[starts] > first_step]]
        if len(late):
            raise InputError(
                f"{table.place(late.min())}: its episode lacks the steps before it ({len(late):,} such episodes), "
                f"since those of the log began by step {first_step}. {_ADD_EARLIER_ROWS}"
            )
    elif order.last.all():
        raise InputError(
            f"{table.file}: each episode has one row, and a policy with memory needs those before it. "
            f"{_ADD_EARLIER_ROWS}"
        )
    after_gap = order.rows[1:][~(order.followed | order.last)[:-1]]
    if len(after_gap):
        raise InputError(
            f"{table.place(after_gap.min())}: follows a skipped step ({len(after_gap):,} such rows). "
            f"{_ADD_EARLIER_ROWS}"
        )


def _merged_settings(table: Table, given: ReadingSettings, trained: ReadingSettings) -> ReadingSettings:
    """Returns the log's settings, except where others are given.

    The columns that ordered the log have to be there. Its other named columns count only if they are.
    """
    roles = []
    for group in (*_ORDERING_ROLES, *_OPTIONAL_ROLES):
        if not any(given_names(given.columns, role) for role in group):
            roles += [
                role
                for role in group
                if group in _ORDERING_ROLES or _has_columns(table, given_names(trained.columns, role))
            ]
    named = {SETTING_OF[role]: getattr(trained.columns, SETTING_OF[role]) for role in roles}
    named["ignore"] = [name for name in trained.columns.ignore if _has_columns(table, [name])]
    columns = given.columns.model_copy(update=named | given.columns.model_dump(exclude_unset=True))
    inherited = {key: getattr(trained, key) for key in _INHERITED_SETTINGS - given.model_fields_set}
    settings = given.model_copy(update=inherited | {"columns": columns})
    return _without_absent_ends(table, settings) if inherited.get("terminal_values") else settings


def _without_absent_ends(table: Table, settings: ReadingSettings) -> ReadingSettings:
    """Drops `terminal_values` and their column if no row has one, as when all of the table's episodes go on."""
    columns = settings.columns
    if columns.terminated:
        words = frozenset(value.casefold() for value in settings.terminal_values or ())
        if Sheets([table]).among(columns.terminated, words).any():
            return settings
        columns = columns.model_copy(
            update={"terminated": None, "ignore": [*columns.ignore, columns.terminated]}
        )
    return settings.model_copy(update={"terminal_values": None, "columns": columns})


def _has_columns(table: Table, names: list[str]) -> bool:
    try:
        return bool(expand(table, names, setting=""))
    except InputError:
        return False


def _read_actions(sheets: Sheets, names: list[str], spec: ActionSpec) -> np.ndarray:
    """Returns the actions as the replay buffer holds them, but as floats, so that NaN can mark a missing one."""
    width = int(np.prod(spec.field.shape))
    if len(names) != width:
        raise InputError(
            f"{sheets.first.file}: has its action in {listing(names)}, and the policy's has {width} "
            "elements. Name a column for each with columns.action."
        )
    values = action_values(sheets, names, spec)
    if spec.labels or spec.continuous:
        return values
    is_known = ~np.isnan(values).any(axis=1)
    stored = np.full((len(values), *spec.field.shape), np.nan)
    stored[is_known] = spec.stored_values(values[is_known])
    return stored
