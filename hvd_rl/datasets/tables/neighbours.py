"""Sets aside the tables of a folder that add nothing to its log: a copy in another format, or an analysis."""

import re

import numpy as np

from hvd_rl.datasets.neighbours import NAME_THE_FILES, stem_of
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.recognition import is_workbook
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.margins import is_index_column
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.datasets.tables.times import looks_like_time
from hvd_rl.errors import InputError


def without_analyses(tables: list[Table], outcome_keys: set[str], notes: Notes) -> list[Table]:
    """Leaves out the workbooks that have neither actions nor rewards, and are unlike the log.

    One as wide as the log may be a part of it under other names. It stays, and is refused for those.
    """
    log = next((table for table in tables if not outcome_keys.isdisjoint(table.positions)), None)
    if log is None:
        return tables
    kept = []
    for table in tables:
        shared_names = len(table.positions.keys() & log.positions.keys())
        is_like_log = len(table.names) == len(log.names) or 2 * shared_names >= len(log.names)
        if is_like_log or not is_workbook(table.file) or not outcome_keys.isdisjoint(table.positions):
            kept.append(table)
        else:
            notes.warn(f"Not read: {table.file}: has no actions and no rewards.")
    return kept


def without_copies(tables: list[Table]) -> list[Table]:
    """Leaves out each table that repeats one in another format. Raises `InputError` if namesakes differ."""
    if len({table.file.suffix.lower() for table in tables}) == 1:
        return tables
    kept: list[Table] = []
    for table in tables:
        # Folders may be partitions, which are all that tells their rows apart.
        others = [
            other
            for other in kept
            if other.file.suffix.lower() != table.file.suffix.lower() and "=" not in other.file.parent.name
        ]
        if any(_same_rows(table, other) for other in others):
            continue
        for other in others:
            if other.file.parent == table.file.parent and stem_of(other.file) == stem_of(table.file):
                raise InputError(
                    f"{table.file}: is named like {other.file.name}, but their rows differ, so it may be another "
                    f"version of it. {NAME_THE_FILES}"
                )
        kept.append(table)
    return kept


def _same_rows(first: Table, second: Table) -> bool:
    names = [name for name in first.names if not is_index_column(first, name)]
    if len(first) != len(second) or not all(map(second.has, names)):
        return False
    return all(_same_cells(Sheets([first]), Sheets([second]), name) for name in names)


def _same_cells(first: Sheets, second: Sheets, name: str) -> bool:
    first_numbers = numbers(first, name)
    second_numbers = numbers(second, name)
    if not (first_numbers.is_text.any() or second_numbers.is_text.any()):
        return bool(
            np.allclose(first_numbers.values, second_numbers.values, rtol=1e-7, atol=0, equal_nan=True)
        )
    first_cells, first_cell_of_row = first.distinct(name)
    second_cells, second_cell_of_row = second.distinct(name)
    if not np.array_equal(first_cell_of_row, second_cell_of_row):
        return False
    return all(map(_same_text, first_cells, second_cells))


def _same_text(first: str, second: str) -> bool:
    """Returns whether two cells are equal, or are one date in two spellings."""
    if first.casefold() == second.casefold():
        return True
    return looks_like_time(first) and _nonzero_numbers(first) == _nonzero_numbers(second)


def _nonzero_numbers(cell: str) -> list[int]:
    return sorted(filter(None, map(int, re.findall(r"\d+", cell))))
