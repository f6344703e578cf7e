"""Finds what people add around a table's data: a row of units, totals, a closing note, a saved index."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.tables.cells import MISSING, is_plain_number, numbers
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets, Table, as_text
from hvd_rl.errors import InputError

_TOTAL = (
    r"(?i)(^|\s)((grand |sub-?)?totals?|totale|totaal|sum|summe|somme|suma|gesamt(summe|ergebnis)?|average|mean)"
    r"\s?:?$"
)
_NOTE = r"^[^\pL\pN]{3,}$|\pL.*\s|\s.*\pL"  # a rule, or several words
_SAMPLE_ROWS = 50
_MOST_ROWS_OF_UNITS = 3
# What stands for no unit, or makes a rule below the header.
_DASHES = re.compile(r"[-\u2013\u2014=:]+|\[-?\]|\(-?\)")
# These two are matched with a `name_key`. The first is what pandas calls an index, or no name at all.
_SAVED_INDEX = re.compile(r"|unnamed:\d+(\.\d+)?|(index)?level\d+")
_ROW_NUMBER = ("index", "idx", "row", "rowid", "rownumber", "id", "#", "no.")


def require_header(table: Table, expected: set[str]) -> None:
    """Raises `InputError` if the names are a row of data: each column of numbers has a number for its name.

    Numbers are names if they count the columns, as pandas' do, or if their `name_key` is `expected`.
    """
    numeric_names = []
    for name, column in zip(table.names, table.columns, strict=True):
        if _is_value(name):
            numeric_names.append(name)
        elif name.casefold() not in MISSING and _are_numbers(as_text(column[:_SAMPLE_ROWS]).to_pylist()):
            return
    counting = [str(number) for number in range(len(numeric_names) + 1)]
    if numeric_names in (counting[:-1], counting[1:]) or expected.issuperset(map(name_key, numeric_names)):
        return
    raise InputError(
        f"{table.file}: has no header row: it starts with the values {listing(table.names, 4)}. "
        "Add a first row that names each column."
    )


def without_margins(table: Table) -> Table:
    """Returns the table without units below its header, or totals and notes at its end, and warns of each."""
    for _ in range(_MOST_ROWS_OF_UNITS):
        if len(table) < 2 or not _starts_with_units(table):
            break
        table = _without(table, np.arange(len(table)) == 0, "holds units or descriptions, and no values")
    while len(table) > 1:
        totals = _total_rows(table)
        if totals is not None:
            table = _without(table, totals, "is a row of totals")
        elif _ends_with_note(table):
            table = _without(table, _last_row(table), "is a note below the table")
        else:
            break
    return table


def without_unlabelled_total(table: Table, action_keys: set[str], reward_keys: set[str]) -> Table:
    """Drops a last row that has no action and the sum of the rewards. The keys are those of possible names."""
    actions = [name for name in table.names if name_key(name) in action_keys]
    rewards = [name for name in table.names if name_key(name) in reward_keys]
    if not (len(table) and actions and rewards):
        return table
    if not _last_cell(table.typed(actions[0])) and _adds_up(table, rewards[0]):
        return _without(table, _last_row(table), "is a row of totals")
    return table


def is_index_column(table: Table, name: str) -> bool:
    """Returns whether a column has no name, is a saved index, or comes first and only numbers the rows."""
    key = name_key(name)
    if key not in _ROW_NUMBER:
        return bool(_SAVED_INDEX.fullmatch(key))
    if table.positions[key][0] != 0:
        return False
    cells = as_text(table.columns[0]).unique().to_pylist()
    return len(cells) == len(table) and all(cell.isdecimal() for cell in cells)


def _without(table: Table, rows: np.ndarray, reason: str) -> Table:
    others = f", like {rows.sum() - 1:,} more" if rows.sum() > 1 else ""
    warning = f"{table.place(int(rows.argmax()))}: {reason}, so it is left out{others}."
    return replace(table.where(~rows), warnings=[*table.warnings, warning])


def _last_row(table: Table) -> np.ndarray:
    return np.arange(len(table)) == len(table) - 1


def _last_cell(column: pa.Array) -> str:
    return as_text(column[-1:])[0].as_py()


def _is_value(cell: str) -> bool:
    return cell.casefold() not in MISSING and is_plain_number(cell)


def _are_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.casefold() not in MISSING]
    return bool(filled) and all(map(is_plain_number, filled))


def _starts_with_units(table: Table) -> bool:
    """Returns whether no cell of the first row is a number or comes again, and some stand above numbers."""
    first_row = [as_text(column[:1])[0].as_py() for column in table.columns]
    only_dashes = all(not cell or _DASHES.fullmatch(cell) for cell in first_row)
    above_numbers = False
    for column in table.columns:
        first, *below = as_text(column[:_SAMPLE_ROWS]).to_pylist()
        is_dash = bool(_DASHES.fullmatch(first))
        if first.casefold() in MISSING and not (is_dash and only_dashes):
            continue
        if not is_dash and (is_plain_number(first) or first in below or re.match(r"#[A-Z]", first)):
            return False
        # The next rows may be of the same sort: a description, then a unit, then a rule.
        starts = range(min(_MOST_ROWS_OF_UNITS, len(below)))
        above_numbers |= any(
            _are_numbers(below[start:]) and not any(map(_is_value, below[:start])) for start in starts
        )
    return above_numbers


def _ends_with_note(table: Table) -> bool:
    """Returns whether the last row is one cell unlike those above it: `Source: CRM`, `(68 rows)` or a rule."""
    cells = [_last_cell(column) for column in table.columns]
    filled = [position for position, cell in enumerate(cells) if cell]
    if len(filled) != 1 or len(cells) < 3:
        return False
    cell = cells[filled[0]]
    above = as_text(table.columns[filled[0]])[:-1]
    return (
        pc.match_substring_regex(cell, _NOTE).as_py()
        and not is_plain_number(cell)
        and not pc.any(pc.match_substring_regex(above, _NOTE)).as_py()
    )


def _total_rows(table: Table) -> np.ndarray | None:
    """Returns which rows are totals or subtotals, or None if the last row is no total.

    Being called one is not enough, since "total" may be a value of an ordinary column.
    """
    cells = [_last_cell(column) for column in table.columns]
    label_position = next((position for position, cell in enumerate(cells) if cell), 0)
    label = cells[label_position]
    if not re.search(_TOTAL, label):
        return None
    labels = as_text(table.columns[label_position])
    called_total = np.asarray(pc.match_substring_regex(labels, _TOTAL))

    # Subtotals show as a column that is empty in just the rows that are called totals.
    empty_in_last_row = [column for column, cell in zip(table.columns, cells, strict=True) if not cell]
    for column in empty_in_last_row:
        if np.array_equal(np.asarray(pc.equal(as_text(column), "")), called_total) and not called_total.all():
            return called_total

    if pc.any(pc.equal(labels[:-1], label)).as_py():
        return None
    among_numbers = is_plain_number(labels[0].as_py())
    if among_numbers or empty_in_last_row or any(_adds_up(table, name) for name in table.names):
        return _last_row(table)
    return None


def _adds_up(table: Table, name: str) -> bool:
    """Returns whether the column's last cell is the sum of several above it."""
    try:
        values = numbers(Sheets([table]), name).values
    except InputError:
        return False
    terms = values[:-1][np.abs(values[:-1]) > 0]
    return len(terms) > 1 and bool(np.isclose(values[-1], terms.sum(), rtol=1e-4, atol=0))
