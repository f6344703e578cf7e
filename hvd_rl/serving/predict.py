"""Writes a table again, with a policy's action and Q-values for each row."""

import codecs
import contextlib
import csv
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hvd_rl.atomic import staged
from hvd_rl.config.reading import ColumnSettings, ReadingSettings
from hvd_rl.datasets.codecs.arrow_arrays import read_table
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.recognition import Kind, file_kind, is_parquet, is_workbook
from hvd_rl.datasets.tables.cells import marks_shown
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.json_records import is_json, records_of
from hvd_rl.datasets.tables.loading import load_table, read_text
from hvd_rl.datasets.tables.nested import with_vectors_spread
from hvd_rl.datasets.tables.partitions import with_partitions
from hvd_rl.datasets.tables.table import Table, as_text
from hvd_rl.errors import InputError
from hvd_rl.serving.table_history import TableHistory
from hvd_rl.serving.table_inputs import TableReader
from hvd_rl.specs.spaces import TaskSpec

# Takes float32 observations [rows, width], the mask or None, and for a recurrent policy the `TableHistory`.
# Returns the actions as the log names them, and the Q-values [rows, actions] or None.
Predict = Callable[..., tuple[np.ndarray, np.ndarray | None]]

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
# The columns that some policy added, joined by NUL.
_EARLIER_PREDICTIONS = re.compile(r"(predicted_)*action(\0(predicted_)*q_[^\0]*)+")
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_SIGNED_NUMBER = re.compile(r"[-+][$€£]?[\d.,' \xa0\u202f]*([eE][-+]?\d+)?[%€]?")


def annotate_table(
    source: Path,
    out: Path,
    reader: TableReader,
    predict: Predict,
    settings: ReadingSettings | None = None,
    notes: Notes | None = None,
    recall: Callable[[Table], TableHistory] | None = None,
) -> int:
    """Writes the table `source` to `out` with the policy's predictions, and returns the number of rows.

    The ending of `out` chooses its format, and it appears only when whole. For a recurrent policy,
    `recall` finds the table's episodes.
    """
    settings = settings or ReadingSettings()
    spec = reader.task
    notes = notes or Notes()
    _require_usable(source, out)

    features = settings.columns.features or [feature.name for feature in spec.observation.features]
    # The feature `obs[0]` may be in a column called `obs`.
    expected = {name_key(spelling) for name in features for spelling in (name, name.split("[")[0])}
    table = load_table(source, settings, expected)
    for warning in table.warnings:
        notes.warn(warning)
    with reading(source):
        if not len(table):
            raise Unreadable("has no rows below a header.")
        (expanded,) = with_partitions([with_vectors_spread(table)], expected)
        observations, mask = reader.of_table(expanded, settings.columns, notes)
        history = recall(expanded) if recall else None

    if history is None:
        actions, q_values = predict(observations, mask)
    else:
        actions, q_values = predict(observations, mask, history)

    added = _added_columns(table, spec, reader.trained, actions, q_values)
    _require_replaceable(out, table, list(added))
    with reading(source), staged(out) as draft:
        match out.suffix.lower():
            case ".parquet":
                _write_parquet(draft, table, added, settings)
            case ".jsonl":
                _write_records(draft, table, added, settings)
            case ".tsv":
                _write_delimited(draft, table, added, "\t")
            case _:
                _write_delimited(draft, table, added, table.delimiter.strip() or ",")
    return len(table)


def _require_usable(source: Path, out: Path) -> None:
    with reading(source):
        if file_kind(source) not in (Kind.TABLE, Kind.RLLIB):
            raise Unreadable("is not a table: CSV, TSV, JSON Lines, Parquet or an Excel workbook.")
    with reading(out):
        if out.exists() and out.samefile(source):
            raise Unreadable("is the table that is being read. Give the output another name.")
        if out.suffix.lower() not in _SUFFIXES or out.is_dir():
            raise Unreadable(f"must be a file whose name ends in one of {', '.join(_SUFFIXES)}.")


def _require_replaceable(out: Path, table: Table, added: list[str]) -> None:
    """Raises `InputError` if `out` holds anything but earlier predictions: this table's columns, and a policy's."""
    if not out.exists() or not out.stat().st_size:
        return
    names = []
    with contextlib.suppress(InputError):
        names = load_table(out, ReadingSettings(), set()).names
    source_names = {*table.names, *map(inert, table.names)}
    other_names = [name for name in names if name not in source_names]
    has_source_columns = len(names) - len(other_names) >= len(table.names)
    has_predictions = other_names == added or _EARLIER_PREDICTIONS.fullmatch("\0".join(other_names))
    if not (has_source_columns and has_predictions):
        raise InputError(
            f"{out}: already exists, and holds no predictions for such a table. Remove it, or choose another name."
        )


def _added_columns(
    table: Table, spec: TaskSpec, trained: ColumnSettings, actions: np.ndarray, q_values: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Returns the new columns by name. The table's columns stay, so a name that it already has gets a prefix."""
    elements = np.reshape(actions, (len(table), -1)).T
    if len(elements) == 1:
        names = ["action"]
    elif isinstance(trained.action, list) and len(trained.action) == len(elements):
        names = [f"action_{name}" for name in trained.action]
    else:
        names = [f"action[{index}]" for index in range(len(elements))]
    columns = dict(zip(names, elements, strict=True))
    if q_values is not None:
        for action, column in zip(spec.action.names, np.asarray(q_values).T, strict=True):
            columns[f"q_{action}"] = column
    added = {}
    for name, column in columns.items():
        while table.has(name):
            name = f"predicted_{name}"
        added[name] = column
    return added


def inert(cell: str) -> str:
    """Returns the cell with an apostrophe before it if a spreadsheet would otherwise run it as a formula."""
    is_formula = cell.lstrip().startswith(_FORMULA_SIGNS) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _write_delimited(draft: Path, table: Table, added: dict[str, np.ndarray], delimiter: str) -> None:
    """Writes CSV or TSV, with the source's decimal mark."""
    marks = [table.decimal] if table.decimal else marks_shown(table.columns)
    mark = "," if marks == [","] or (not marks and delimiter == ";") else "."
    columns = [as_text(column).to_pylist() for column in table.columns]
    for values in added.values():
        texts = list(map(str, values))
        columns.append([text.replace(".", mark) for text in texts] if values.dtype.kind == "f" else texts)
    with draft.open("w", encoding=_output_encoding(table), newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter)
        writer.writerow(map(inert, [*table.names, *added]))
        writer.writerows(map(inert, row) for row in zip(*columns, strict=True))


def _output_encoding(table: Table) -> str:
    """Returns UTF-8, with a byte-order mark for a program that wrote one or wrote Windows-1252, and so needs it."""
    with table.file.open("rb") as source:
        has_mark = source.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))
    return "utf-8-sig" if has_mark or table.guessed_encoding else "utf-8"


def _records(table: Table, settings: ReadingSettings) -> list[dict[str, Any]]:
    """Returns the rows with the types that their file gave them. In a delimited file, all is text."""
    if is_parquet(table.file):
        return list(read_table(table.file).to_pylist())
    if not is_workbook(table.file):
        text = read_text(table.file, settings.encoding, strict=settings.strict).text
        if is_json(table.file, text):
            return [record for _, record in records_of(text)]
    if len(set(table.names)) < len(table.names):
        raise Unreadable("has columns that share a name, which only CSV and TSV can hold.")
    return list(pa.table(table.columns, table.names).to_pylist())


def _write_records(
    draft: Path, table: Table, added: dict[str, np.ndarray], settings: ReadingSettings
) -> None:
    with draft.open("w", encoding="utf-8") as stream:
        for record, predictions in zip(_records(table, settings), pa.table(added).to_pylist(), strict=True):
            stream.write(json.dumps(record | predictions, ensure_ascii=False, default=str) + "\n")


def _write_parquet(
    draft: Path, table: Table, added: dict[str, np.ndarray], settings: ReadingSettings
) -> None:
    if is_parquet(table.file):
        stored = read_table(table.file)
    else:
        try:
            stored = pa.Table.from_struct_array(pa.array(_records(table, settings)))
        except pa.ArrowException:  # a key whose values differ in type
            stored = pa.table(table.columns, table.names)
    for name, values in added.items():
        stored = stored.append_column(name, pa.array(values))
    pq.write_table(stored, draft)
