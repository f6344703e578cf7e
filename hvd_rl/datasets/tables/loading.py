"""Loads a table from any of its file formats. Lists and records in a cell become columns of their own."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.arrow_arrays import is_list, plain, read_table
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.recognition import is_parquet, table_suffix
from hvd_rl.datasets.tables.delimited import open_text, read_delimited
from hvd_rl.datasets.tables.table import TEXT, Table

_BATCH_ROWS = 20_000
_WIDEST = 100_000
# A list, an array or a tuple of numbers, as Python and NumPy print them.
_NUMBER = r"[-+]?(?:[\d.]+(?:[eE][-+]?\d+)?|nan|inf|NaN)"
_VECTOR = rf"^(?:\[[\s\[]*{_NUMBER}(?:[\s,\[\]]+{_NUMBER})*[\s\]]*\]|\({_NUMBER}(?:, {_NUMBER})+\))$"


def load_table(file: Path, settings: ReadingSettings, expected: set[str]) -> Table:
    """`expected` holds the `name_key` of names that mark the header row."""
    with reading(file):
        if is_parquet(file):
            stored = read_table(file)
            named = [pair for name in stored.column_names for pair in _flat_columns(name, stored[name])]
            names, columns = [name for name, _ in named], [column for _, column in named]
            return Table(file, names, columns, np.arange(len(stored)) + 1, "row", decimal=".")
        warnings: list[str] = []
        with open_text(file, settings.encoding, warnings) as stream:
            if is_json(file, stream):
                table = _from_records(file, stream)
            else:
                table = read_delimited(file, stream, expected)
                table.decimal = settings.decimal
        table.warnings += warnings
        return table


def is_json(file: Path, stream: IO[str]) -> bool:
    start = stream.read(256).lstrip("\ufeff \t\r\n")
    stream.seek(0)
    return table_suffix(file) in (".json", ".jsonl", ".ndjson") or bool(re.match(r'(\[\s*)?\{\s*"', start))


def records_of(stream: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record and its line, from JSON Lines, from records that span lines, or from an array of them."""
    text, decoder = stream.read(), json.JSONDecoder(object_pairs_hook=_record)
    gap = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\r\n]*)*+")
    body = text.lstrip("\ufeff \t\r\n")
    position, end, line, counted = 0, len(text), 1, 0
    if body.startswith("["):
        if not body.rstrip().endswith("]"):
            raise Unreadable("is cut short: its array is not closed.")
        position, end = text.index("[") + 1, text.rindex("]")
    while (skipped := gap.match(text, position)) and (position := skipped.end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise Unreadable(f"line {line}: is not valid JSON: {error.msg.removesuffix(' at')}.") from None
        except Unreadable as error:
            raise Unreadable(f"line {line}: {error}") from None
        if not isinstance(record, dict):
            raise Unreadable(f"line {line}: is not a JSON object with the values of one step.")
        yield line, record


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise Unreadable(f"has the key `{next(key for key in keys if keys.count(key) > 1)}` twice.")
    return record


def _from_records(file: Path, stream: IO[str]) -> Table:
    pieces: dict[str, list[pa.Array]] = {}
    lines: list[int] = []
    records = records_of(stream)
    while batch := [(line, dict(_flat_cells("", record))) for line, record in islice(records, _BATCH_ROWS)]:
        for name in dict.fromkeys(chain.from_iterable(cells for _, cells in batch)):
            if name not in pieces:
                pieces[name] = [pa.array([""] * len(lines), TEXT)]
        if len(pieces) > min(_WIDEST, 100 + 10 * max(len(cells) for _, cells in batch)):
            raise Unreadable(f"its records have {len(pieces):,} different keys, so they do not form a table.")
        for name, piece in pieces.items():
            piece.append(pa.array([cells.get(name, "") for _, cells in batch], TEXT))
        lines += [line for line, _ in batch]
    names = _without_null_parents(list(pieces))
    return Table(
        file, names, [pa.concat_arrays(pieces[name]) for name in names], np.array(lines), decimal="."
    )


def _without_null_parents(names: list[str]) -> list[str]:
    """A `null` in place of a list or a record leaves its elements missing, and is no column itself."""
    parents = {name[: match.start()] for name in names for match in re.finditer(r"[.\[]", name)}
    return [name for name in names if name not in parents]


def _flat_cells(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat_cells(f"{name}.{key}" if name else key, item)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _flat_cells(f"{name}[{position}]", item)
    else:
        yield (
            name,
            "" if value is None else str(value).lower() if isinstance(value, bool) else str(value).strip(),
        )


def _flat_columns(name: str, column: Any) -> Iterator[tuple[str, pa.Array]]:
    array = plain(column)
    if pa.types.is_struct(array.type):
        for child, values in zip(array.type, array.flatten(), strict=True):
            yield from _flat_columns(f"{name}.{child.name}", values)
    elif is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        if lengths.max(initial=0) > _WIDEST:
            raise Unreadable(f"`{name}` holds lists of more than {_WIDEST:,} values.")
        items, starts = array.flatten(), np.cumsum(lengths) - lengths
        for position in range(lengths.max(initial=0)):
            yield from _flat_columns(
                f"{name}[{position}]", items.take(pa.array(starts + position, mask=lengths <= position))
            )
    else:
        if pa.types.is_timestamp(array.type) and array.type.tz:
            array = array.cast(pa.timestamp(array.type.unit))  # UTC
        try:
            text = array.cast(TEXT)
        except pa.ArrowException:  # binary data or a map; an error only if the column is used
            text = pa.array([f"<{array.type}>"] * len(array), TEXT)
        yield name, pc.utf8_trim_whitespace(text).fill_null("")


def with_vectors_spread(table: Table) -> Table:
    """`obs` with cells such as `[0.1, 0.2]` becomes `obs[0]` and `obs[1]`."""
    named: list[tuple[str, pa.Array]] = []
    for name, column in zip(table.names, table.columns, strict=True):
        filled = column.filter(pc.not_equal(column, ""))
        if not (
            len(filled)
            and filled[0].as_py()[0] in "[("
            and pc.all(pc.match_substring_regex(filled, _VECTOR)).as_py()
        ):
            named.append((name, column))
            continue
        spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(column, r"[\[\](),]", " "))
        named += _flat_columns(name, pc.utf8_split_whitespace(spaced))
    names, columns = [name for name, _ in named], [column for _, column in named]
    return Table(
        table.file, names, columns, table.lines, table.unit, table.delimiter, table.decimal, table.warnings
    )
