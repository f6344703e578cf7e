"""Parses CSV and its relatives as people save them: any delimiter, titles, comments, padding and empty rows."""

import csv
import re
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import (
    HEADER_WITHIN_ROWS,
    LATE_HEADER_ROWS,
    TEXT,
    Table,
    late_header,
    require_width,
)

_DELIMITERS = ",;\t| "
_HEADER_WITHIN_LETTERS = 1 << 22
# Arrow takes no row that is longer than a block, and needs several times a block's size to parse it.
_BLOCK_BYTES = 1 << 22
_LARGE_BLOCK_BYTES = 1 << 28
_LINE_BREAK = r"\r\n?|\n"
_QUOTED = r'"(?:[^"]++|"")*+"'


def read_delimited(file: Path, text: str, expected: set[str]) -> Table:
    """Returns the text as columns. The header is the row with the most names whose `name_key` is `expected`."""
    delimiter, header_start = _find_header(text, expected)
    header_line = line_at(text, header_start)
    text = _with_sound_quotes(text[header_start:], delimiter, header_line)
    width = _header_width(text, delimiter)
    require_width(width, f"line {header_line}: has")
    columns, lines = _parse_rows(text, delimiter, width, header_line)

    names = [" ".join(column[0].as_py().split()) for column in columns]
    names[0] = re.sub(r"^#\s*(?=\S)", "", names[0])  # numpy.savetxt writes its header as a comment.
    is_data = _data_rows(columns)
    for index in range(width):  # in place, so that the cells are never held twice
        columns[index] = columns[index].filter(is_data)
    return Table(file, names, columns, lines[np.asarray(is_data)], delimiter=delimiter)


def line_at(text: str, position: int) -> int:
    """Returns the number, from 1, of the line that a position is on."""
    return 1 + text.count("\n", 0, position) + text.count("\r", 0, position) - text.count("\r\n", 0, position)


def _find_header(text: str, expected: set[str]) -> tuple[str, int]:
    """Returns the delimiter, and the position at which the header starts.

    The most `expected` names win. Between equals, the first line that is as wide as most lines does.
    """
    all_lines = re.finditer(rf"([^\r\n]*)(?:{_LINE_BREAK}|\Z)", text[:_HEADER_WITHIN_LETTERS])
    lines = list(islice(all_lines, HEADER_WITHIN_ROWS))
    best_score = (0, 0.0)
    best_header = (",", 0)
    for delimiter in _DELIMITERS:
        rows = [_split_line(line[1], delimiter) for line in lines]
        widths = [len(cells) for cells in rows if any(cells)] or [0]
        usual_width = max(sorted(set(widths), reverse=True), key=widths.count)
        # Any title has spaces, so they lose a tie, and never split a line of another width.
        regularity = widths.count(usual_width) - (0.5 if delimiter == " " else 0.0)
        for line, cells in zip(lines, rows, strict=True):
            fits = len(cells) == usual_width > 1
            if not any(cells) or (delimiter == " " and not fits):
                continue
            known_names = len({name_key(cell.lstrip("#")) for cell in set(cells)} & expected)
            score = (known_names, regularity if fits else 0.0)
            if score > best_score:
                best_score = score
                best_header = (delimiter, line.start())
    if best_score[0] < 2:
        for number, line in enumerate(islice(all_lines, LATE_HEADER_ROWS), HEADER_WITHIN_ROWS + 1):
            cells = re.split(r"[,;\t|]", line[1].replace('"', ""))
            if len(set(map(name_key, cells)) & expected) > 1:
                raise late_header("line", number)
    return best_header


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = line.strip()
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _cells_pattern(delimiter: str, breaks: str) -> str:
    """Returns a pattern for a run of cells, each followed by the delimiter or by one of `breaks`."""
    return rf'(?:(?:{_QUOTED}|(?! *")[^{delimiter}\r\n]*+)[{delimiter}{breaks}])*+'


def _header_width(text: str, delimiter: str) -> int:
    all_but_last_cell = next(re.finditer(_cells_pattern(delimiter, ""), text))[0]
    unquoted = re.sub(rf"(?<![^{delimiter}]){_QUOTED}", "", all_but_last_cell)
    return unquoted.count(delimiter) + 1


def _with_sound_quotes(text: str, delimiter: str, first_line: int) -> str:
    """Returns the text without padding around quoted cells, and raises `Unreadable` for an open quote.

    Arrow knows a quote only at the very start of a cell, and lets an open one swallow the rows below.
    """
    if delimiter == " ":
        padding = r"(?<![^\r\n])[ \t]+|(?<= ) +|(?<![ \t])[ \t]++(?![^\r\n])"
        text = re.sub(
            rf'(?=[ \t"])(?:((?<![^ \r\n]){_QUOTED})|{padding})', lambda match: match[1] or "", text
        )
    sound_cells = re.compile(_cells_pattern(delimiter, r"\r\n"))
    if '"' not in text or sound_cells.fullmatch(text + "\n"):
        return text
    if delimiter != " ":
        text = re.sub(rf"(?<![^{delimiter}\r\n]) *+({_QUOTED}) *", lambda match: match[1], text)
    sound = sound_cells.match(text + "\n")
    if sound and sound.end() < len(text):
        line = first_line - 1 + line_at(text, sound.end())
        raise Unreadable(f"line {line}: has a quote that is not closed where its cell ends.")
    return text


def _data_rows(columns: list[pa.Array]) -> pa.Array:
    """Returns which rows are neither empty, a comment nor the header, which joined files repeat."""
    is_header = reduce(pc.and_, (pc.equal(column, column[0]) for column in columns))
    starts_empty = pc.or_(pc.equal(columns[0], ""), pc.starts_with(columns[0], "#"))
    is_empty = reduce(pc.and_, (pc.equal(column, "") for column in columns[1:]), starts_empty)
    return pc.invert(pc.or_(is_header, is_empty))


def _parse_rows(text: str, delimiter: str, width: int, first_line: int) -> tuple[list[pa.Array], np.ndarray]:
    """Returns the columns of all rows, the header included, and the line that each row starts on."""
    line_count = line_at(text, len(text)) - text.endswith(("\r", "\n"))
    require_memory("the table, which is sorted in memory,", [line_count, width + 2], 16)
    table, ragged = _parse_with_arrow(text or "\n", delimiter, width)

    # Ragged rows are appended to the others. `file_order` puts them back in their places.
    row_count = len(table) + len(ragged)
    ragged_places = np.array([row.number - 1 for row in ragged], int)
    file_order = np.argsort(np.append(np.delete(np.arange(row_count), ragged_places), ragged_places))

    # A quoted cell may span lines.
    inner_breaks = np.array([0] * len(table) + [line_at(row.text, len(row.text)) - 1 for row in ragged])
    if line_count > row_count:
        inner_breaks[: len(table)] = sum(
            np.asarray(pc.count_substring_regex(column, _LINE_BREAK)) for column in table.columns
        )
    inner_breaks = inner_breaks[file_order]
    lines = first_line + np.arange(row_count) + np.cumsum(inner_breaks) - inner_breaks

    if ragged:
        unended_row = None if text.endswith(("\r", "\n")) else row_count
        fitted = [
            _fit_to_header(row, delimiter, lines[row.number - 1], ends_file=row.number == unended_row)
            for row in ragged
        ]
        repaired, _ = _parse_with_arrow("".join(fitted), delimiter, width)
        table = pa.concat_tables([table, repaired]).take(file_order)
    columns = table.columns
    del table  # so that each column is freed as it is replaced
    for index in range(width):
        columns[index] = pc.utf8_trim_whitespace(columns[index]).combine_chunks()
    return columns, lines


def _parse_with_arrow(text: str, delimiter: str, width: int) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """Returns the rows that have `width` cells, and the ragged ones."""
    data = pa.py_buffer(text.encode())
    with suppress(pa.ArrowInvalid):
        return _parse_in_blocks(data, delimiter, width, max(_BLOCK_BYTES, width << 11))
    return _parse_in_blocks(data, delimiter, width, _LARGE_BLOCK_BYTES)


def _parse_in_blocks(
    data: pa.Buffer, delimiter: str, width: int, block_bytes: int
) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    names = list(map(str, range(width)))
    ragged = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=block_bytes, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
    )
    return table, ragged


def _fit_to_header(row: pyarrow.csv.InvalidRow, delimiter: str, line: int, *, ends_file: bool) -> str:
    """Returns a ragged row's text with the header's width. Only empty cells are added or cut off."""
    cell_count = row.actual_columns
    width = row.expected_columns
    if row.text.lstrip(' "').startswith("# "):
        return "\n"
    if cell_count < width and ends_file and row.text.strip(f'{delimiter}\t "')[:1] not in ("", "#"):
        raise Unreadable(f"line {line}: ends after {cell_count} of {width} cells. Is the file cut short?")
    text, *extra_cells = row.text.rsplit(delimiter, max(cell_count - width, 0))
    if any(not re.fullmatch(r'\s*|"\s*"', cell) for cell in set(extra_cells)):
        hint = " A cell with a comma in it needs quotes." if delimiter == "," else ""
        raise Unreadable(f"line {line}: has {cell_count} cells, but the header has {width}.{hint}")
    return text + delimiter * (width - cell_count) + "\n"
