"""Parses all files of a dataset into one `Sheets`, whose tables have the same columns."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.tables.column_names import list_name, name_key
from hvd_rl.datasets.tables.loading import load_table
from hvd_rl.datasets.tables.margins import is_index_column, without_unlabelled_total
from hvd_rl.datasets.tables.neighbours import without_analyses, without_copies
from hvd_rl.datasets.tables.nested import with_vectors_spread
from hvd_rl.datasets.tables.partitions import with_constants, with_partitions
from hvd_rl.datasets.tables.predictions import without_predictions
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.errors import InputError


@dataclass(frozen=True)
class ExpectedNames:
    """The names that a log's columns may have, each as its `name_key`. They help to tell data from margins."""

    header: set[str]  # any that marks the header row
    named: set[str]  # those that a setting names
    features: set[str]  # empty unless a setting or a trained policy chooses them
    ignored: set[str]
    actions: set[str]
    rewards: set[str]
    essential: set[str]  # a column of such a name has to be in every file, or in none


def load_sheets(
    files: list[Path], settings: ReadingSettings, expected: ExpectedNames, notes: Notes
) -> Sheets:
    """Returns the rows of all files. Files without rows are skipped, with a warning."""
    tables = [with_vectors_spread(load_table(file, settings, expected.header)) for file in files]
    if not any(map(len, tables)):
        raise Unreadable("has no rows below a header.")
    tables = [without_unlabelled_total(table, expected.actions, expected.rewards) for table in tables]
    for table in tables:
        if not len(table):
            notes.warn(f"Not read: {table.file}: has no rows.")
            continue
        for warning in table.warnings:
            notes.warn(warning)
    tables = [table for table in tables if len(table)]
    if settings.strict:
        wanted = expected.named | expected.features
        tables = [without_predictions(table, expected.actions, wanted) for table in tables]
        tables = without_copies(without_analyses(tables, expected.actions | expected.rewards, notes))
    tables = with_partitions(tables, expected.named | expected.features)
    if len(tables) > 1:
        tables = _with_same_columns(tables, expected, notes)
    return Sheets(tables)


def holds_steps(file: Path, settings: ReadingSettings, expected: ExpectedNames) -> bool:
    """Returns whether the file is a table with actions and rewards, unlike a trainer's table of metrics."""
    try:
        keys = {list_name(key) for key in load_table(file, settings, expected.header).positions}
    except InputError:
        return False
    return not keys.isdisjoint(expected.actions) and not keys.isdisjoint(expected.rewards)


def _with_same_columns(tables: list[Table], expected: ExpectedNames, notes: Notes) -> list[Table]:
    """Gives each table, as empty cells, the columns that only others have.

    So a feature that was added or given up one day is missing in the other files. Raises `InputError` for a
    column that seems renamed, which shows in that no file has all columns.
    """
    all_names = {
        name_key(name): name for table in tables for name in table.names if not is_index_column(table, name)
    }
    fullest = max(tables, key=lambda table: len(table.positions.keys() & all_names.keys()))
    filled = []
    for table in tables:
        absent = [name for key, name in all_names.items() if key not in table.positions]
        needed = [name for name in absent if _may_be_used(name_key(name), expected)]
        for name in needed:
            if "[" in name:  # Lists may differ in length.
                continue
            owner = next(other for other in tables if other.has(name))
            if name_key(name) in expected.essential or not (_is_stray_key(owner, name) or fullest.has(name)):
                raise InputError(
                    f"{owner.file}: has the column `{name}`, which {table.file} lacks. "
                    "If one of them is no part of the log, name only the others in dataset.path."
                )
        if needed:
            notes.warn(f"{table.file}: has no {listing(needed)}, so those values are missing in its rows.")
        filled.append(with_constants(table, dict.fromkeys(absent, "")))
    return filled


def _may_be_used(key: str, expected: ExpectedNames) -> bool:
    if key in expected.ignored:
        return False
    return not expected.features or key in expected.features or key in expected.essential


def _is_stray_key(table: Table, name: str) -> bool:
    """Returns whether at most one of several records has a value for this column."""
    if len(table) <= 3:
        return False
    cells = table.column(name)
    return len(cells.filter(pc.not_equal(cells, ""))) < 2
