"""Builds the log of a parsed table from its schema."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from hvd_rl.datasets.episodes.rows import Rows, Successors
from hvd_rl.datasets.episodes.steps import block_parts
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.allowed import (
    check_actions_are_allowed,
    has_a_column_per_action,
    in_order_of_actions,
)
from hvd_rl.datasets.schema.evidence import Grouping, Layout, Role
from hvd_rl.datasets.schema.outcomes import Outcomes, propensity_values
from hvd_rl.datasets.schema.table_schema import TableSchema
from hvd_rl.datasets.table_rows import Cells, TableRows, lateness_of
from hvd_rl.datasets.tables.column_names import list_name
from hvd_rl.datasets.tables.features import encode, feature_of_element, spec_of
from hvd_rl.datasets.tables.masks import read_masks
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.times import read_times
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec


def build_log(files: list[Path], schema: TableSchema, notes: Notes) -> Log:
    """Returns a log that holds the table's values as arrays, and no longer needs its cells."""
    sheets = schema.sheets
    order = schema.order
    allowed = schema.roles.columns(Role.ALLOWED)
    rows = _read_rows(sheets, schema, notes)
    spec = spec_of(schema.features)
    place_of_episode = sheets.places(order.rows[order.bounds[:-1]])
    return Log(
        format="table",
        files=files,
        observation_spec=spec,
        action_spec=schema.action,
        parts=block_parts(np.diff(order.bounds), spec, place_of_episode, rows.block),
        notes=notes,
        mask_width=schema.masked_actions.count if schema.masked_actions else 0,
        masked_actions=schema.masked_actions,
        allowed_column=list_name(allowed[0]) if allowed and not has_a_column_per_action(allowed) else "",
        row_order=_row_order(schema),
        schema=schema.report(),
    )


def table_rows(schema: TableSchema, time_format: str | None, read_cells: Callable[[], Cells]) -> TableRows:
    """Returns the rows' dates. Where they do not order the rows, a log is of use without them too."""
    roles = schema.roles
    sheets = schema.sheets
    order = schema.order
    if Role.TIME not in roles:
        return TableRows(None, None, "", read_cells)
    is_step = np.zeros(len(sheets), bool)
    is_step[order.rows] = ~schema.ends.final_observation  # which may lack a date
    try:
        steps = sheets if is_step.all() else sheets.where(is_step)
        step_dates = read_times(steps, roles[Role.TIME], time_format, roles.column(Role.CLOCK)).dates
    except InputError as error:
        return TableRows(None, None, str(error), read_cells)
    if step_dates is None:
        return TableRows(None, None, "", read_cells)
    dates = np.full(len(sheets), np.nan)
    dates[is_step] = step_dates
    first_dates = np.fmin.reduceat(dates[order.rows], order.bounds[:-1])
    last_dates = np.fmax.reduceat(dates[order.rows], order.bounds[:-1])
    by_episode = lateness_of(*np.nan_to_num([first_dates, last_dates], nan=step_dates.min()))
    lateness = np.zeros(len(sheets), np.float32)
    lateness[order.rows] = by_episode.repeat(np.diff(order.bounds))
    return TableRows(dates, lateness, "", read_cells)


def _read_rows(sheets: Sheets, schema: TableSchema, notes: Notes) -> Rows:
    roles = schema.roles
    in_order = schema.order.rows
    observations = encode(sheets, schema.features, roles.features, notes, in_order)
    outcomes = Outcomes.read(sheets, roles, schema.action)
    rows = Rows(
        order=schema.order,
        ends=schema.ends,
        observations=observations,
        actions=outcomes.actions[in_order],
        rewards=outcomes.rewards[in_order],
        drop_incomplete_rows=schema.drop_incomplete_rows,
        has_episode_ids=Role.EPISODE in roles,
    )
    if roles.successors:
        rows.successors = _read_successors(sheets, schema, notes)
    if Role.PROPENSITY in roles:
        rows.propensities = propensity_values(sheets, roles).astype(np.float32)[in_order]
    if action := schema.masked_actions:
        names = in_order_of_actions(roles.columns(Role.ALLOWED), action)
        masks = read_masks(sheets, names, action, notes, outcomes.actions)
        _check_masks(masks, outcomes, action, list_name(names[0]), sheets, notes)
        rows.masks = masks[in_order]
        if Role.NEXT_ALLOWED in roles:
            rows.next_masks = read_masks(sheets, roles.columns(Role.NEXT_ALLOWED), action, Notes())[in_order]
    return rows


def _check_masks(
    masks: np.ndarray, outcomes: Outcomes, action: ActionSpec, name: str, sheets: Sheets, notes: Notes
) -> None:
    taken = outcomes.actions[outcomes.acted].astype(np.int64)
    if action.includes(taken).all():  # Otherwise the actions themselves are refused.
        indices = np.searchsorted(action.numbers, taken) if action.numbers else taken - action.start
        check_actions_are_allowed(masks[outcomes.acted], indices, name, str(sheets.first.file), notes)


def _read_successors(sheets: Sheets, schema: TableSchema, notes: Notes) -> Successors:
    """Returns the next observations that the rows hold. A feature without a successor column stays as it is."""
    successors = schema.roles.successors
    names = schema.roles.features
    columns = [successors.get(name, name) for name in names]
    observations = encode(sheets, schema.features, columns, notes, schema.order.rows)
    is_stated = np.array([name in successors for name in names])[feature_of_element(schema.features)]
    return Successors(observations, present=~np.isnan(observations[:, is_stated]).all(axis=1))


def _row_order(schema: TableSchema) -> dict[str, str | int]:
    """Returns what arranged the rows, so that `predict` can ask the same of a recurrent policy's tables."""
    roles = schema.roles
    order = schema.order
    if order.grouping.answer is Grouping.ONE_STEP:
        return {}
    used = (Role.EPISODE, Role.STEP if Role.STEP in roles else Role.TIME)
    row_order: dict[str, str | int] = {role.value: roles[role] for role in used if role in roles}
    if order.steps is not None:
        # Nearly all episodes have begun by this step.
        row_order["first_step"] = int(np.quantile(order.steps[order.bounds[:-1]], 0.9, method="lower"))
    if order.stride > 1:
        row_order["stride"] = order.stride
    if schema.layout.answer in (Layout.PREVIOUS_ACTION, Layout.PREVIOUS_REWARD):
        row_order["layout"] = schema.layout.answer.value
    if schema.has_late_flags:
        row_order["flag_row"] = "first"
    return row_order
