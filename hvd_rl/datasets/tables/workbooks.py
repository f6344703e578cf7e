"""Parses Excel workbooks. The table is the sheet whose header has the most of the expected names."""

import datetime
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing
from itertools import compress, count, islice, repeat, takewhile
from operator import is_not
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing, require_memory
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import HEADER_WITHIN_ROWS, LATE_HEADER_ROWS, TEXT, Table, late_header
from hvd_rl.errors import import_extra

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

_LAST_ROW = 1 << 20  # Excel's
_MEMORY_PER_BYTE = 4  # of the XML, once its cells are Python objects
_MEMORY_PER_CELL = 16
# A workbook stores a text once however many cells have it, and a table stores it for each.
_MOST_INFLATION = 300
_SMALL_BYTES = 64 << 20
_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")

_Row = dict[int, object]  # the cells that hold something, by their column


class _Header(NamedTuple):
    """The row of a sheet that looks most like a header."""

    sheet: str
    row: int  # from 1
    known_names: int
    names: set[str]  # the `name_key` of each cell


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
        header = _choose_sheet(book, settings, expected)
        rows = {number: row for number, row in _filled_rows(book[header.sheet]) if number >= header.row}
        if settings.strict:
            _fill_merged_cells(book[header.sheet], rows, header.row)
    if not rows:
        raise Unreadable(f"has no rows in the sheet {header.sheet!r}.")
    if header.known_names < 2:
        for number, row in islice(rows.items(), LATE_HEADER_ROWS):
            if number > HEADER_WITHIN_ROWS and len(_names_in(row) & expected) > 1:
                raise late_header("row", number)

    header_cells = rows.pop(min(rows))
    rows = {number: row for number, row in rows.items() if row != header_cells and not _is_comment(row)}
    positions = sorted(set(header_cells).union(*rows.values()))
    _require_room(file, list(rows.values()), len(positions))
    names = [" ".join(_cell_text(header_cells.get(position)).split()) for position in positions]
    columns = [_as_column([row.get(position) for row in rows.values()]) for position in positions]
    return Table(file, names, columns, np.array(list(rows), int), unit="row", decimal=settings.decimal)


def _filled_rows(sheet: "Worksheet") -> Iterator[tuple[int, _Row]]:
    """Yields the rows that hold something, with their numbers.

    openpyxl pads a row up to its last formatted cell, which may be the 16,384th, so no Python loop looks at all.
    """
    sheet.reset_dimensions()  # Some writers state a wrong size.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > _LAST_ROW:
            raise Unreadable(
                f"the sheet {sheet.title!r} goes on past row {_LAST_ROW:,}, Excel's last. Save it again."
            )
        if filled := len(cells) - cells.count(None):
            positions = islice(compress(count(), map(is_not, cells, repeat(None))), filled)
            if row := {position: cells[position] for position in positions if _cell_text(cells[position])}:
                yield number, row


def _fill_merged_cells(sheet: "Worksheet", rows: dict[int, _Row], header_row: int) -> None:
    """Gives the value of each merged range below the header to all of its rows."""
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:  # A read-only sheet does not list its merged ranges.
        ranges = _MERGED_RANGE.findall(source.read())
    numbers = list(rows)
    for letters, top, bottom in ranges:
        position = column_index_from_string(letters.decode()) - 1
        value = rows.get(int(top), {}).get(position)
        if value is not None and int(top) > header_row:
            for number in numbers[bisect_left(numbers, int(top)) : bisect_right(numbers, int(bottom))]:
                rows[number].setdefault(position, value)


def _require_room(file: Path, rows: list[_Row], width: int) -> None:
    """Raises `Unreadable` if the rows would be far larger as columns than they are in the file."""
    letters = sum(len(cell) for row in rows for cell in row.values() if isinstance(cell, str))
    size = letters + len(rows) * width * _MEMORY_PER_CELL
    if size > max(_SMALL_BYTES, _MOST_INFLATION * file.stat().st_size):
        raise Unreadable(
            f"would grow to {size / 1e6:,.0f} MB as a table of {len(rows):,} rows and {width:,} columns, and the "
            f"limit is {_MOST_INFLATION} times the file's size. Remove long texts, and cells outside the table."
        )
    require_memory("the table, which is sorted in memory,", [size], _MEMORY_PER_BYTE)


def _choose_sheet(book: "Workbook", settings: ReadingSettings, expected: set[str]) -> _Header:
    """Returns the header of the sheet to read. Raises `Unreadable` if another may hold rows of the log too."""
    name = settings.sheet
    if name:
        sheets = [sheet for sheet in book.worksheets if sheet.title == name]
    else:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not sheets:
        raise Unreadable(f"has no sheet {name!r}; its sheets are {listing(book.sheetnames)} (dataset.sheet).")

    headers = [_find_header(sheet, expected) for sheet in sheets]
    best = max(headers, key=lambda header: (header.known_names, bool(header.names)))

    def is_rival(header: _Header) -> bool:
        shares_most_names = 2 * len(header.names & best.names) > len(best.names)
        return header.known_names == best.known_names or (settings.strict and shares_most_names)

    rivals = [header.sheet for header in headers if header.names and is_rival(header)]
    if len(rivals) > 1 and (best.known_names or not expected):
        raise Unreadable(
            f"has several sheets that could be the table: {listing(rivals)}. "
            "Name one with dataset.sheet, or save each as a file of its own."
        )
    return best


def _find_header(sheet: "Worksheet", expected: set[str]) -> _Header:
    candidates = []
    for number, row in takewhile(lambda item: item[0] <= HEADER_WITHIN_ROWS, _filled_rows(sheet)):
        names = _names_in(row)
        candidates.append(_Header(sheet.title, number, len(names & expected), names))
    empty = _Header(sheet.title, row=1, known_names=0, names=set())
    return max(candidates, key=lambda header: (header.known_names, len(header.names)), default=empty)


def _names_in(row: _Row) -> set[str]:
    return {name_key(_cell_text(cell)) for cell in row.values()}


def _is_comment(row: _Row) -> bool:
    return len(row) == 1 and _cell_text(row.get(0)).startswith("# ")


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
