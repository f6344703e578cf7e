"""Leaves out the rows of a table that were written twice."""

import numpy as np
import pyarrow.compute as pc

from hvd_rl.datasets.notes import WRITTEN_TWICE, Notes
from hvd_rl.datasets.schema.clues.repeats import repeated_rows
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.table_values import text_codes
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.margins import is_index_column
from hvd_rl.datasets.tables.table import Sheets, as_text


def without_repeats(sheets: Sheets, roles: Roles, notes: Notes) -> Sheets:
    """Returns the table without the rows that repeat a step in every column, and counts them as dropped."""
    repeated = repeats_in(sheets, roles)
    notes.drop(WRITTEN_TWICE, repeated.sum())
    return sheets.where(~repeated) if repeated.any() else sheets


def repeats_in(sheets: Sheets, roles: Roles) -> np.ndarray:
    """Returns whether each row repeats an earlier step in every column."""
    if not roles.has_any(Role.STEP, Role.TIME) or (Role.TIME in roles and sheets.is_unique(roles[Role.TIME])):
        return np.zeros(len(sheets), bool)
    ids = sheets.distinct(roles[Role.EPISODE])[1] if Role.EPISODE in roles else None
    steps = numbers(sheets, roles[Role.STEP]).values if Role.STEP in roles else None
    times = [text_codes(sheets, roles[role]) for role in (Role.TIME, Role.CLOCK) if role in roles]

    def are_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        equal = np.zeros(len(first), bool)
        start = 0
        for table in sheets.tables:
            pairs = np.flatnonzero((first >= start) & (first < start + len(table)))
            for name, cells in zip(table.names, table.columns, strict=True):
                if len(pairs) and not is_index_column(table, name):
                    sides = (as_text(cells.take(rows[pairs] - start)) for rows in (first, second))
                    pairs = pairs[np.asarray(pc.equal(*sides))]
            equal[pairs] = True
            start += len(table)
        return equal

    return repeated_rows(sheets.table_of, ids, steps, times, are_equal)
