"""Parses Excel workbooks. The table is the sheet whose header has the most of the expected names."""

import datetime
import warnings
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing, require_memory
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import TEXT, Table
from hvd_rl.errors import import_extra

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

_HEADER_WITHIN_ROWS = 100
_MEMORY_PER_BYTE = 4  # of the XML, once its cells are Python objects


class _Header(NamedTuple):
    """The row of a sheet that looks most like a header."""

    sheet: str
    row: int  # from 1
    known_names: int
    filled_cells: int


def read_workbook(file: Path, settings: ReadingSettings, expected: set[str]) -> Table:
    """Returns one sheet's table. `expected` holds the `name_key` of names that mark the header row."""
    openpyxl = import_extra("openpyxl", "excel", f"Reading {file}")
    if not zipfile.is_zipfile(file):
        raise Unreadable("is damaged, protected by a password, or no .xlsx workbook. Save it again.")
    with zipfile.ZipFile(file) as archive:
        require_memory("the workbook", [sum(part.file_size for part in archive.infolist())], _MEMORY_PER_BYTE)
    with (
        warnings.catch_warnings(action="ignore"),  # about styles and extensions, which hold no values
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        header, other_sheets = _choose_sheet(book, settings.sheet, expected)
        numbered = enumerate(book[header.sheet].iter_rows(min_row=header.row, values_only=True), header.row)
        rows = {number: row for number, row in numbered if any(map(_cell_text, row))}
    if not rows:
        raise Unreadable(f"has no rows in the sheet {header.sheet!r}.")

    header_cells = rows.pop(min(rows))
    rows = {number: row for number, row in rows.items() if row != header_cells and not _is_comment(row)}
    width = max(map(len, [header_cells, *rows.values()]))
    names = [" ".join(_cell_text(cell).split()) for cell in header_cells]
    names += [""] * (width - len(names))
    columns = [
        _as_column([row[position] if position < len(row) else None for row in rows.values()])
        for position in range(width)
    ]
    table = Table(file, names, columns, np.array(list(rows), int), unit="row", decimal=settings.decimal)
    if other_sheets:
        table.warnings.append(f"{file}: the sheet {header.sheet!r} is read, and not {listing(other_sheets)}.")
    return table


def _choose_sheet(book: "Workbook", name: str | None, expected: set[str]) -> tuple[_Header, list[str]]:
    """Returns the header of the sheet to read, and the titles of other sheets that might have been meant."""
    if name:
        sheets = [sheet for sheet in book.worksheets if sheet.title == name]
    else:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not sheets:
        raise Unreadable(f"has no sheet {name!r}; its sheets are {listing(book.sheetnames)} (dataset.sheet).")

    headers = [_find_header(sheet, expected) for sheet in sheets]
    best = max(headers, key=lambda header: (header.known_names, header.filled_cells > 0))
    tied = [
        header.sheet for header in headers if header.known_names == best.known_names and header.filled_cells
    ]
    if len(tied) > 1:
        raise Unreadable(
            f"has several sheets that could be the table: {listing(tied)}. "
            "Name one with dataset.sheet, or save each as a file of its own."
        )
    return best, [header.sheet for header in headers if header.known_names > 1 and header is not best]


def _find_header(sheet: "Worksheet", expected: set[str]) -> _Header:
    sheet.reset_dimensions()  # Some writers state a wrong size.
    candidates = []
    for number, row in enumerate(islice(sheet.iter_rows(values_only=True), _HEADER_WITHIN_ROWS), 1):
        cells = set(map(_cell_text, row)) - {""}
        known_names = len(set(map(name_key, cells)) & expected)
        candidates.append(_Header(sheet.title, number, known_names, len(cells)))
    empty = _Header(sheet.title, row=1, known_names=0, filled_cells=0)
    return max(candidates, key=lambda header: (header.known_names, header.filled_cells), default=empty)


def _is_comment(row: tuple[object, ...]) -> bool:
    return _cell_text(row[0]).startswith("# ") and not any(map(_cell_text, row[1:]))


def _as_column(cells: list[object]) -> pa.Array:
    """Returns cells as a column. Fractions stay numbers, so that no decimal mark has to be guessed."""
    types = set(map(type, cells))
    if float in types and types <= {int, float, type(None)}:
        return pa.array([float(cell) if isinstance(cell, int) else cell for cell in cells], pa.float64())
    return pa.array(list(map(_unambiguous_text, cells)), TEXT)


def _unambiguous_text(cell: object) -> str:
    """Returns a cell's text. Among text, the number 1.234 could be thousands, so it gets a trailing zero."""
    text = _cell_text(cell)
    if type(cell) is float and text[-4:-3] == "." and "e" not in text:
        return f"{text}0"
    return text


def _cell_text(cell: object) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell).strip()
