"""A table's columns as the plain arrays that `clues` test, and a table with other values in a column."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.schema.clues.sequences import Codes, is_named_like_id
from hvd_rl.datasets.tables.cells import MISSING, numbers
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets

SAMPLE_ROWS = 20_000
MOST_COLUMNS = 200  # of a wider table, only the first are tested
_SCREENED_ROWS = 500


def comparable_values(sheets: Sheets, name: str) -> np.ndarray:
    """Returns a feature's numbers, or a number for each of its texts. NaN stands for a missing value."""
    values, is_text = numbers(sheets, name)
    return text_codes(sheets, name) if is_text.any() else values


def text_codes(sheets: Sheets, name: str) -> np.ndarray:
    """Returns a number for each text. Numbered as they appear, they would seem to drift from row to row."""
    cells, cell_of_row = sheets.distinct(name)
    codes = np.random.default_rng(0).permutation(len(cells)).astype(float)
    codes[[cell.casefold() in MISSING for cell in cells]] = np.nan
    return codes[cell_of_row]


def sample_matrix(sheets: Sheets, names: list[str], rows: np.ndarray) -> np.ndarray:
    """Returns the `comparable_values` of the first of these columns, in the first of these rows."""
    columns = [comparable_values(sheets, name)[rows[:SAMPLE_ROWS]] for name in names[:MOST_COLUMNS]]
    return np.column_stack(columns) if columns else np.zeros((len(rows[:SAMPLE_ROWS]), 0))


def spread(rows: np.ndarray) -> np.ndarray:
    """Returns a few of these rows, from all over."""
    return rows[:: len(rows) // _SCREENED_ROWS + 1]


def possible_ids(sheets: Sheets, names: list[str], rows: np.ndarray) -> dict[str, Codes]:
    """Returns those of these columns that hold texts or whole numbers, in the order of `rows`."""
    columns = {}
    for name in names[:MOST_COLUMNS]:
        sample = sheets.cells_at(name, spread(rows))
        if pc.any(pc.match_substring_regex(sample, r"^$|^[-+]?\d*[.,]\d*[1-9]|^(?i:true|false)$")).as_py():
            continue
        cells, cell_of_row = sheets.distinct(name)
        if len(cells) > len(rows) * 2 / 3:
            continue
        try:
            handed_out_in_order = len(cells) > 2 and bool((np.diff(np.array(cells, float)) > 0).all())
        except ValueError:  # They are texts.
            handed_out_in_order = True
        columns[name] = Codes(cell_of_row[rows], len(cells), handed_out_in_order or is_named_like_id(name))
    return columns


def with_column(sheets: Sheets, name: str, cells: pa.Array) -> Sheets:
    """Returns the table with other cells in one column."""
    tables = []
    start = 0
    for table in sheets.tables:
        positions = table.positions[name_key(name)]
        position = positions[0] if len(positions) == 1 else table.names.index(name)
        columns = list(table.columns)
        columns[position] = cells[start : start + len(table)]
        tables.append(replace(table, columns=columns))
        start += len(table)
    changed = Sheets(tables)
    changed.parsed_numbers = {
        other: parsed for other, parsed in sheets.parsed_numbers.items() if other != name
    }
    return changed


def with_numbers(sheets: Sheets, name: str, values: np.ndarray) -> Sheets:
    return with_column(sheets, name, pa.array(values, mask=np.isnan(values)))
