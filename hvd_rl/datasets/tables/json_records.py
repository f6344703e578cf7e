"""Parses JSON with a record per row: JSON Lines, records that span lines, or one array of records."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hvd_rl.datasets.guards import MOST_NESTING, TOO_DEEP, Unreadable
from hvd_rl.datasets.recognition import table_suffix
from hvd_rl.datasets.tables.table import MAX_COLUMNS, TEXT, Table, require_width

_BATCH_ROWS = 20_000
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\r\n]*)*+")  # spaces, commas and comments


def is_json(file: Path, text: str) -> bool:
    return table_suffix(file) in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def read_json_records(file: Path, text: str) -> Table:
    """Returns the records as columns of text. Nested values get names such as `arm.angle` and `obs[0]`."""
    chunks: dict[str, list[pa.Array]] = {}
    lines: list[int] = []
    records = records_of(text)
    while True:
        rows_before = len(lines)
        batch = []
        for line, record in islice(records, _BATCH_ROWS):
            lines.append(line)
            batch.append(_cells_of(record, line))
        if not batch:
            break
        for name in dict.fromkeys(chain.from_iterable(batch)):
            if name not in chunks:
                chunks[name] = [pa.array([""] * rows_before, TEXT)]
        if len(chunks) > min(MAX_COLUMNS, 100 + 10 * max(map(len, batch))):
            raise Unreadable(f"its records have {len(chunks):,} different keys, so they do not form a table.")
        for name, column in chunks.items():
            column.append(pa.array([cells.get(name, "") for cells in batch], TEXT))
    names = _without_null_parents(list(chunks))
    columns = [pa.concat_arrays(chunks[name]) for name in names]
    return Table(file, names, columns, np.array(lines), decimal=".")


def records_of(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each record with the line that it starts on.

    pyarrow.json would round long ids, rewrite text that looks like a date, and refuse "NA" among numbers.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_record_without_repeats)
    position, end = _bounds_of_records(text)
    line = 1
    counted_up_to = 0
    while True:
        if gap := _BETWEEN_RECORDS.match(text, position):
            position = gap.end()
        if position >= end:
            return
        line += text.count("\n", counted_up_to, position)
        counted_up_to = position
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise Unreadable(f"line {line}: is not valid JSON: {error.msg.removesuffix(' at')}.") from None
        except RecursionError:
            raise Unreadable(f"line {line}: {TOO_DEEP}") from None
        except Unreadable as error:
            raise Unreadable(f"line {line}: {error}") from None
        if not isinstance(record, dict):
            raise Unreadable(f"line {line}: is not a JSON object with the values of one step.")
        yield line, record


def _bounds_of_records(text: str) -> tuple[int, int]:
    """Returns where the records start and end: inside the brackets, if they form an array."""
    if not re.match(r"\s*\[", text):
        return 0, len(text)
    if not text.rstrip().endswith("]"):
        raise Unreadable("is cut short: its array is not closed.")
    return text.index("[") + 1, text.rindex("]")


def _record_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        require_width(len(record))
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Unreadable(f"has the key `{repeated}` twice.")
    return record


def _without_null_parents(names: list[str]) -> list[str]:
    """Drops the names of lists and records. A `null` in place of one only leaves its elements missing."""
    parents = {name[: match.start()] for name in names for match in re.finditer(r"[.\[]", name)}
    return [name for name in names if name not in parents]


def _cells_of(record: dict[str, Any], line: int) -> dict[str, str]:
    try:
        cells = dict(islice(_flat_cells("", record), MAX_COLUMNS + 1))
    except Unreadable as error:
        raise Unreadable(f"line {line}: {error}") from None
    require_width(len(cells), f"line {line}: has")
    return cells


def _flat_cells(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each scalar inside a value."""
    if depth > MOST_NESTING:
        raise Unreadable(TOO_DEEP)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat_cells(f"{name}.{key}" if name else key, item, depth + 1)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _flat_cells(f"{name}[{position}]", item, depth + 1)
    elif value is None:
        yield name, ""
    elif isinstance(value, bool):
        yield name, str(value).lower()
    else:
        yield name, str(value).strip()
