"""Spreads the lists and records in a table's cells over columns of their own, such as `obs[0]` and `arm.angle`."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.codecs.arrow_arrays import is_list, plain
from hvd_rl.datasets.tables.table import MAX_COLUMNS, TEXT, Table, is_number, require_width

NamedColumn = tuple[str, pa.Array]

# A list, an array or a tuple of numbers, as Python, NumPy and PostgreSQL print them.
_NUMBER = r"[-+]?(?:[\d.]+(?:[eE][-+]?\d+)?|nan|inf|NaN)"
_VECTOR = (
    rf"^(?:\[[\s\[]*{_NUMBER}(?:[\s,\[\]]+{_NUMBER})*[\s\]]*\]"
    rf"|\({_NUMBER}(?:, {_NUMBER})+\)"
    rf"|\{{+{_NUMBER}(?:\}}*,\{{*{_NUMBER})*\}}+)$"
)


def from_arrow(file: Path, stored: pa.Table) -> Table:
    """Returns a typed table, such as a Parquet file's, as flat columns of numbers or text."""
    names, columns = _names_and_columns(map(_flat_columns, stored.column_names, stored.columns))
    return Table(file, names, columns, np.arange(len(stored)) + 1, unit="row", decimal=".")


def with_vectors_spread(table: Table) -> Table:
    """Returns the table with a column `obs` of texts such as `[0.1, 0.2]` replaced by `obs[0]` and `obs[1]`."""
    names, columns = _names_and_columns(map(_spread_vectors, table.names, table.columns))
    return replace(table, names=names, columns=columns)


def _names_and_columns(groups: Iterable[Iterable[NamedColumn]]) -> tuple[list[str], list[pa.Array]]:
    """Collects the columns, and stops as soon as there are too many."""
    named = list(itertools.islice(itertools.chain.from_iterable(groups), MAX_COLUMNS + 1))
    require_width(len(named))
    return [name for name, _ in named], [column for _, column in named]


def _spread_vectors(name: str, column: pa.Array) -> Iterable[NamedColumn]:
    if not _holds_printed_vectors(column):
        return [(name, column)]
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(column, r"[\[\](){},]", " "))
    return _flat_columns(name, pc.utf8_split_whitespace(spaced))


def _holds_printed_vectors(column: pa.Array) -> bool:
    if column.type != TEXT:
        return False
    filled = column.filter(pc.not_equal(column, ""))
    if not len(filled) or not filled[0].as_py().startswith(("[", "(", "{")):
        return False
    return bool(pc.all(pc.match_substring_regex(filled, _VECTOR)).as_py())


def _flat_columns(name: str, column: pa.Array | pa.ChunkedArray) -> Iterator[NamedColumn]:
    array = plain(column)
    if pa.types.is_struct(array.type):
        for child, values in zip(array.type, array.flatten(), strict=True):
            yield from _flat_columns(f"{name}.{child.name}", values)
    elif is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        longest = lengths.max(initial=0)
        require_width(longest, f"the lists in `{name}` make")
        items = array.flatten()
        starts = np.cumsum(lengths) - lengths
        for position in range(max(longest, 1)):
            elements = items.take(pa.array(starts + position, mask=lengths <= position))
            yield from _flat_columns(f"{name}[{position}]", elements)
    elif is_number(array.type):
        yield name, array
    else:
        yield name, _scalars_as_text(array)


def _scalars_as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(array.type) and array.type.tz:
        array = array.cast(pa.timestamp(array.type.unit))  # in UTC
    try:
        text = array.cast(TEXT)
    except pa.ArrowException:  # Binary data or a map is an error only if the column is used.
        text = pa.array([f"<{array.type}>"] * len(array), TEXT)
    return pc.utf8_trim_whitespace(text).fill_null("")
