"""A parsed table: named Arrow columns of text or numbers, whatever file they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.errors import InputError, suggestion

TEXT = pa.large_string()
MAX_COLUMNS = 100_000
HEADER_WITHIN_ROWS = 100
LATE_HEADER_ROWS = 2000  # searched beyond that limit, only to name the cause


def require_width(columns: int, subject: str = "has") -> None:
    """Raises `Unreadable` if a table has too many columns. `subject` begins the message."""
    if columns > MAX_COLUMNS:
        raise Unreadable(
            f"{subject} more than {MAX_COLUMNS:,} columns, the limit for a table. "
            "Save large observations as arrays, in an npz or HDF5 file."
        )


def late_header(unit: str, number: int) -> Unreadable:
    """Returns the refusal of a table whose header is in this line or row, which is past the limit."""
    return Unreadable(
        f"{unit} {number}: is the header, but at most {HEADER_WITHIN_ROWS - 1} {unit}s may come before it. "
        "Remove those above it."
    )


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def as_text(column: pa.Array) -> pa.Array:
    return column if column.type == TEXT else column.cast(TEXT).fill_null("")


class Numbers(NamedTuple):
    """A column that has been read as numbers."""

    values: np.ndarray  # float64; NaN where the cell is missing or is text
    is_text: np.ndarray  # the cell holds something, but no number


@dataclass
class Table:
    """The rows of one file. Columns are looked up by `name_key`, so any spelling of a name finds them."""

    file: Path
    names: list[str]  # a name may be empty, or repeat
    columns: list[pa.Array]  # numbers, or text without padding, in which a missing cell is empty
    lines: np.ndarray  # where each row is in the file, from 1
    unit: str = "line"  # what `lines` counts, for messages
    delimiter: str = ","
    decimal: str | None = None  # the decimal mark, or None if the numbers must show it
    shown_marks: list[str] | None = (
        None  # the decimal marks that the numbers show, once they have been sought
    )
    warnings: list[str] = field(default_factory=list)
    partitions: list[str] = field(default_factory=list)  # the columns that split its dataset into folders
    guessed_encoding: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """Maps each `name_key` to the positions of the columns that have it."""
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(position)
        return positions

    def has(self, name: str) -> bool:
        return name_key(name) in self.positions

    def column(self, name: str) -> pa.Array:
        """Returns a column as text."""
        return as_text(self.typed(name))

    def typed(self, name: str) -> pa.Array:
        """Returns a column as it was parsed. Raises `InputError` if the name fits none, or several."""
        positions = self.positions.get(name_key(name), [])
        if not positions:
            raise self.no_such_column(name)
        if len(positions) > 1:
            positions = [position for position in positions if self.names[position] == name]
            if len(positions) != 1:
                raise InputError(f"{self.file}: has more than one column called `{name}`. Rename one.")
        return self.columns[positions[0]]

    def no_such_column(self, name: str) -> InputError:
        all_columns = f" Its columns are: {listing(filter(None, self.names), 30)}."
        return InputError(
            f"{self.file}: has no column `{name}`.{suggestion(name, self.names) or all_columns}"
        )

    def place(self, row: int) -> str:
        """Returns the file and the line of a row, to begin a message with."""
        return f"{self.file}: {self.unit} {self.lines[row]}"

    def where(self, chosen: np.ndarray) -> "Table":
        """Returns the rows for which `chosen` is true. They keep their line numbers."""
        columns = [column.filter(chosen) for column in self.columns]
        return replace(self, columns=columns, lines=self.lines[chosen])

    def take(self, rows: np.ndarray) -> "Table":
        """Returns these rows, in this order. They keep their line numbers."""
        return replace(self, columns=[column.take(rows) for column in self.columns], lines=self.lines[rows])


class Sheets:
    """The rows of one or more tables with the same columns, numbered from the first table to the last."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self._starts = np.cumsum([0, *map(len, tables)])
        self.table_of = np.repeat(np.arange(len(tables)), np.diff(self._starts))  # for each row
        self.parsed_numbers: dict[str, Numbers] = {}  # the cache of `cells.numbers`
        self._encoded: dict[str, pa.DictionaryArray] = {}

    def __len__(self) -> int:
        return len(self.table_of)

    @property
    def first(self) -> Table:
        """The first table, whose header and file stand for all."""
        return self.tables[0]

    def where(self, chosen: np.ndarray) -> "Sheets":
        """Returns the rows for which `chosen` is true. They keep their line numbers."""
        masks = np.split(chosen, self._starts[1:-1])
        return Sheets([table.where(mask) for table, mask in zip(self.tables, masks, strict=True)])

    def text(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([table.column(name) for table in self.tables])

    def cells_at(self, name: str, rows: np.ndarray) -> pa.Array:
        """Returns a column's text in these rows, without converting the other rows."""
        order = np.argsort(rows, kind="stable")
        rows_by_table = np.split(rows[order], rows[order].searchsorted(self._starts[1:-1]))
        pieces = [
            as_text(table.typed(name).take(table_rows - start))
            for table, table_rows, start in zip(self.tables, rows_by_table, self._starts, strict=False)
        ]
        return pa.concat_arrays(pieces).take(np.argsort(order))

    def distinct(self, name: str) -> tuple[list[str], np.ndarray]:
        """Returns a column's different cells, and for each row the index of its cell among them."""
        encoded = self._dictionary_encoded(name)
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def is_unique(self, name: str) -> bool:
        """Returns whether no two rows have the same cell in this column."""
        return len(self._dictionary_encoded(name).dictionary) == len(self)

    def _dictionary_encoded(self, name: str) -> pa.DictionaryArray:
        if name not in self._encoded:
            self._encoded[name] = self.text(name).dictionary_encode().combine_chunks()
        return self._encoded[name]

    def among(self, name: str, words: frozenset[str]) -> np.ndarray:
        """Returns which rows hold one of these words, in any letter case."""
        cells, cell_of_row = self.distinct(name)
        return np.array([cell.casefold() in words for cell in cells])[cell_of_row]

    def place(self, row: int) -> str:
        """Returns the file and the line of a row, to begin a message with."""
        number = self.table_of[row]
        return self.tables[number].place(row - self._starts[number])

    def places(self, rows: np.ndarray) -> Callable[[int], str]:
        """Returns a function from n to the place of `rows[n]`, which does not keep the cells in memory."""
        prefixes = [f"{table.file}: {table.unit}" for table in self.tables]
        tables = self.table_of[rows]
        lines = np.concatenate([table.lines for table in self.tables])[rows]
        return lambda number: f"{prefixes[tables[number]]} {lines[number]}"

    def error(self, row: int | np.integer, name: str, problem: str) -> InputError:
        """Returns an error about one cell. `problem` continues "log.csv: line 3: `price` is 'n/a'"."""
        cell = self.cells_at(name, np.array([row]))[0].as_py()
        shown = repr(cell[:60]) if cell else "empty"
        return InputError(f"{self.place(int(row))}: `{name}` is {shown}{problem}")
