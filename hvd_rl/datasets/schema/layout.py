"""Brings a table's rows into the layout in which each holds an action and what followed it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.edge_rows import OpenLayout, count_edge_rows, judge_layout
from hvd_rl.datasets.schema.end_rules import describe_marks, source_rows
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Finding, Layout, Role
from hvd_rl.datasets.schema.flags import Flags
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.outcomes import Outcomes, amounts
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.table_values import sample_matrix, with_column, with_numbers
from hvd_rl.datasets.tables.actions import NO_ACTION
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.table import TEXT, Sheets
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec

_FILLER_LABELS = ("none", "-", "noop", "no-op", "start", "reset", "init")


def infer_layout(
    sheets: Sheets,
    roles: Roles,
    flags: Flags,
    order: RowOrder,
    outcomes: Outcomes,
    action: ActionSpec | None,
    settings: ReadingSettings,
    notes: Notes,
) -> Finding[Layout]:
    """Returns what a table's rows hold."""
    assumed = Finding(Layout.STEP, Evidence(Basis.ASSUMED, "it is the usual layout"))
    if settings.row_layout:
        return Finding(Layout(settings.row_layout), Evidence.of_setting("row_layout"))
    if flags.one_step or not settings.strict:
        return assumed
    actions = outcomes.actions[order.rows]
    if action and action.labels:  # Only the label of a filler counts as 0.
        fillers = [index for index, label in enumerate(action.labels) if label.casefold() in _FILLER_LABELS]
        actions = np.where(np.isin(actions, fillers), 0, actions + 1)
    edges = count_edge_rows(
        actions,
        outcomes.rewards[order.rows],
        order.last,
        flags.ended[order.rows],
        lambda: sample_matrix(sheets, roles.features, order.rows),
        continuous=bool(action and action.box),
    )
    layout = judge_layout(describe_marks(edges, roles))
    if isinstance(layout, OpenLayout):
        notes.doubt(f"{sheets.first.file}: {layout}")
        return assumed
    return layout


def in_step_layout(sheets: Sheets, roles: Roles, order: RowOrder, layout: Layout) -> Sheets:
    """Returns the table with each action and reward beside the observation that they came from.

    An episode's last row then holds only its final observation.
    """
    for role in (Role.ACTION, Role.PROPENSITY, Role.REWARD, Role.COST):
        in_order = source_rows(layout, role, order.last, order.followed)
        source = np.empty_like(order.rows)
        source[order.rows] = order.rows[in_order]
        is_blank = np.empty(len(source), bool)
        is_blank[order.rows] = in_order < 0
        for name in roles.columns(role):
            if role is Role.ACTION and _holds_labels(sheets, name):
                cells = sheets.text(name).combine_chunks().take(pa.array(source, mask=is_blank))
                sheets = with_column(sheets, name, cells.fill_null(""))
            else:
                sheets = with_numbers(sheets, name, np.where(is_blank, np.nan, amounts(sheets, name)[source]))
    return sheets


def _holds_labels(sheets: Sheets, name: str) -> bool:
    return bool(numbers(sheets, name).is_text.any() or sheets.among(name, frozenset(["yes", "no"])).any())


def with_stated_blanks(sheets: Sheets, roles: Roles, settings: ReadingSettings) -> Sheets:
    """Returns the table with what `dataset.missing_action` and `dataset.missing_reward` say that blanks stand for.

    Unless both are set, a row with neither an action nor a reward stays blank, as a final observation is.
    """
    if (settings.missing_action is None and settings.missing_reward is None) or roles.payoff is None:
        return sheets
    name = roles[Role.ACTION]
    rewards = amounts(sheets, roles.payoff)
    no_action = sheets.among(name, NO_ACTION)
    if settings.missing_action is not None:
        if len(roles.columns(Role.ACTION)) > 1:
            raise InputError(f"{sheets.first.file}: dataset.missing_action is for an action in one column.")
        filled = no_action & (~np.isnan(rewards) | (settings.missing_reward is not None))
        cells = pc.if_else(
            filled, pa.scalar(settings.missing_action, TEXT), sheets.text(name).combine_chunks()
        )
        sheets = with_column(sheets, name, cells)
        no_action = no_action & ~filled
    if settings.missing_reward is not None:
        rewards = np.where(np.isnan(rewards) & ~no_action, settings.missing_reward, rewards)
        sheets = with_numbers(sheets, roles.payoff, rewards)
    return sheets
