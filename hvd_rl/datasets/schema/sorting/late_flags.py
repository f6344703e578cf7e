"""Moves a table's flags to the last rows of their episodes, if each is on the first row of the next."""

from dataclasses import replace

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues import late_flags
from hvd_rl.datasets.schema.end_rules import may_have_late_flags
from hvd_rl.datasets.schema.evidence import FileJoin, Ordering, Role
from hvd_rl.datasets.schema.flags import Flags
from hvd_rl.datasets.schema.order import IF_NEWEST_FIRST, RowOrder
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.table_values import sample_matrix
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.table import Sheets


def on_last_rows(
    sheets: Sheets, roles: Roles, flags: Flags, order: RowOrder, settings: ReadingSettings, notes: Notes
) -> Flags | None:
    """Returns the flags one row earlier, or None if they are right as they are."""
    if flags.one_step or not flags.ended.any() or not may_have_late_flags(roles, settings):
        return None
    rows = order.rows
    last = np.zeros(len(rows), bool)
    if Role.EPISODE in roles:
        if not (flags.ended[rows] & ~order.last).any():
            return None
        # The episodes follow each other as in the file, whatever their ids.
        first_rows = order.rows[order.bounds[:-1]]
        by_start = np.argsort(first_rows[order.episode], kind="stable")
        rows, last = rows[by_start], order.last[by_start]
    elif Role.STEP in roles:
        last[:-1] = np.diff(numbers(sheets, roles[Role.STEP]).values[rows]) <= 0
    ended = flags.ended[rows]
    observations = sample_matrix(sheets, roles.features, rows)
    file = sheets.first.file

    if not settings.flag_row:
        counts = late_flags.count_flagged_rows(ended, last, observations)
        # Without a clock, an episode that is listed from its newest row has its flag first too.
        is_irregular = Role.EPISODE in roles and (
            (rows != order.rows).any() or not ended[1:][last[:-1]].all()
        )
        may_be_reversed = order.ordering.answer is Ordering.FILE_ORDER and (ended[0] or is_irregular)
        if counts.may_be_first and (may_be_reversed or not counts.are_first):
            advice = (
                f" {IF_NEWEST_FIRST} If rows are out of order, set dataset.columns.step."
                if may_be_reversed
                else ""
            )
            notes.doubt(f"{file}: episodes seem to start at the flagged rows. {late_flags.WHICH_ROW}{advice}")
        if not counts.are_first:
            return None
    if Role.EPISODE in roles and (np.diff(rows) != 1).any():
        notes.doubt(
            f"{file}: its flags are about the episode before, and its rows do not show which that is. "
            "Save each env's rows as a file of its own, in the order of their steps."
        )

    seams = np.zeros_like(last)
    if order.file_join and order.file_join.answer is FileJoin.APART:
        seams[:-1] = np.diff(sheets.table_of[rows]) != 0
    if last.any() or not seams.any():
        seams |= late_flags.last_rows_of_envs(ended & ~np.roll(seams, 1), last & ~seams, observations)
    position = np.argsort(rows)

    def moved(marked: np.ndarray) -> np.ndarray:
        return late_flags.one_row_earlier(marked[rows], seams)[position]

    return replace(
        flags,
        flagged={role: moved(marked) for role, marked in flags.flagged.items()},
        ended=moved(flags.ended),
        unknown=moved(flags.unknown),
        closing=np.zeros_like(last),
        seams=seams[position],
    )
