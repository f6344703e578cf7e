"""Doubts the order of a table's rows: a feature may have a clock's name, and a clock may have gone unnamed."""

import re
from collections.abc import Collection

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS
from hvd_rl.datasets.schema.evidence import Ordering, Role
from hvd_rl.datasets.schema.fitting import advice_for_feature
from hvd_rl.datasets.schema.order import IF_NEWEST_FIRST, RowOrder
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.table_values import MOST_COLUMNS, SAMPLE_ROWS
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.times import looks_like_time, read_times
from hvd_rl.errors import InputError

_COUNTER = re.compile(
    r"(year|month|week|day|hour|minute|period|round|turn|tick)(no|num|number|id|idx|index)?"
)
_LEAST_DATE = 190_001  # Numbers from here on may be months, dates or Unix times.


def check_sort_column(sheets: Sheets, roles: Roles, notes: Notes) -> None:
    """Doubts a column with a short name for steps or times whose numbers go up and down, as a temperature `T` does."""
    role = Role.STEP if Role.STEP in roles else Role.TIME
    name = roles.column(role)
    if not name or name_key(name) not in ("t", "steps", "time", "ts") or roles.is_set_by_user(role):
        return
    values = numbers(sheets, name).values
    rows = np.flatnonzero(~np.isnan(values))
    if len(rows) < FEWEST_ROWS or values[rows].min() >= _LEAST_DATE:
        return
    episodes = np.zeros(len(sheets), int)
    if Role.EPISODE in roles:
        ids, episodes = sheets.distinct(roles[Role.EPISODE])
        may_be_shuffled = np.count_nonzero(np.diff(episodes)) > 2 * len(ids)
        if role is Role.TIME and may_be_shuffled:
            return
        rows = rows[np.argsort(episodes[rows], kind="stable")]
    rows = rows[:SAMPLE_ROWS]
    values = values[rows]
    episodes = episodes[rows]

    linked = np.diff(episodes) == 0
    if linked.sum() < FEWEST_ROWS or _are_evenly_spaced(values, episodes):
        return
    changes = np.diff(values)[linked]
    starts_again = values[1:][linked] == values.min()
    is_oldest_first = np.mean((changes >= 0) | starts_again) > 0.9
    is_newest_first = np.mean(changes <= 0) > 0.9
    if not (is_oldest_first or (is_newest_first and role is Role.TIME)):
        notes.doubt(
            f"{sheets.first.file}: `{name}` is named like a clock, but does not grow from row to row. If the rows "
            f"are to be sorted by it, set dataset.columns.time={name}. {advice_for_feature(name)}"
        )


def check_file_order(
    sheets: Sheets,
    roles: Roles,
    order: RowOrder,
    trusted: Collection[str],
    ignored: Collection[str],
    settings: ReadingSettings,
    notes: Notes,
) -> None:
    """Doubts the file's order if a column such as `week` counts the steps of each episode in another."""
    if order.ordering.answer is not Ordering.FILE_ORDER or settings.consecutive_rows:
        return
    rows = order.rows[:SAMPLE_ROWS]
    episodes = order.episode[:SAMPLE_ROWS]
    linked = np.diff(episodes) == 0
    if linked.sum() < FEWEST_ROWS:
        return
    for name in [*roles.features, *roles.spare, *ignored][:MOST_COLUMNS]:
        if _are_falling_times(sheets, name, rows, linked, settings):
            advice = (
                IF_NEWEST_FIRST
                if name in ignored
                else f"To sort them by it, set dataset.columns.time={name}."
            )
            notes.doubt(
                f"{sheets.first.file}: the times in `{name}` fall from row to row. {advice} If each row does follow "
                "the one before, set dataset.consecutive_rows=true."
            )
        if name in ignored:
            continue
        is_counter = bool(_COUNTER.fullmatch(name_key(name)))
        if not is_counter and (name in trusted or linked.mean() < 0.75):
            continue
        values = numbers(sheets, name).values[rows]
        if not np.isfinite(values).all():
            continue
        changes = np.diff(values)[linked]
        # A month falls back now and then. A column of another name may count down, or go round a cycle.
        is_disordered = np.mean(changes > 0) < 0.7 and (is_counter or _are_shuffled(changes))
        if is_disordered and _are_evenly_spaced(values, episodes):
            notes.doubt(
                f"{sheets.first.file}: `{name}` seems to count the steps of each episode, but the rows are not in "
                f"its order. To sort them by it, set dataset.columns.time={name}. If each row does follow the one "
                "before, set dataset.consecutive_rows=true."
            )


def _are_falling_times(
    sheets: Sheets, name: str, rows: np.ndarray, linked: np.ndarray, settings: ReadingSettings
) -> bool:
    if not looks_like_time(sheets.cells_at(name, rows[:1])[0].as_py()):
        return False
    try:
        ranks = read_times(sheets, name, settings.time_format).ranks
    except (InputError, Unreadable):
        return False
    return bool(np.mean(np.diff(ranks[rows])[linked] < 0) > 0.9)


def _are_shuffled(changes: np.ndarray) -> bool:
    """Returns whether whole numbers jump both ways. A position that swings to and fro takes small steps."""
    sizes = np.abs(changes)
    are_jumps = (sizes % 1 == 0).all() and np.median(sizes) > sizes.min()
    return bool(are_jumps and np.mean(changes > 0) > 0.3 and len(np.unique(changes)) > 4)


def _are_evenly_spaced(values: np.ndarray, episodes: np.ndarray) -> bool:
    """Returns whether each episode's values, once sorted, mostly go up by one amount."""
    rows = np.lexsort((values, episodes))
    strides = np.diff(values[rows])[np.diff(episodes[rows]) == 0]
    usual = np.median(strides)
    return bool(usual > 0 and np.isclose(strides, usual, rtol=0.1).mean() >= 0.8)
