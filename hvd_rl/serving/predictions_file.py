"""Writes a table again with further columns, in batches, so that a long one needs no more memory than a short one."""

import codecs
import contextlib
import csv
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hvd_rl.atomic import staged
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.arrow_arrays import read_table
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.recognition import is_parquet, is_workbook
from hvd_rl.datasets.tables.cells import marks_shown
from hvd_rl.datasets.tables.json_records import is_json, records_of
from hvd_rl.datasets.tables.loading import load_table, read_text
from hvd_rl.datasets.tables.predictions import FORMULA_SIGNS
from hvd_rl.datasets.tables.table import TEXT, Table, as_text
from hvd_rl.errors import InputError
from hvd_rl.serving.table_inputs import TableInputs

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_BATCH_CELLS = 200_000
# The columns that some policy added, joined by NUL.
_EARLIER_PREDICTIONS = re.compile(r"(predicted_)*action(\0(predicted_)*q_[^\0]*)+")
_Q_COLUMN = re.compile(r"(predicted_)*q_.*")
_SIGNED_NUMBER = re.compile(r"[-+][$€£]?[\d.,' \xa0\u202f]*([eE][-+]?\d+)?[%€]?")

Columns = Mapping[str, np.ndarray]
_Batches = Iterator[tuple[pa.Table, Columns]]  # the table's own rows, and what is added to them


def require_usable(out: Path, source: Path) -> None:
    with reading(out):
        if out.exists() and out.samefile(source):
            raise Unreadable("is the table that is being read. Give the output another name.")
        if out.suffix.lower() not in _SUFFIXES or out.is_dir():
            raise Unreadable(f"must be a file whose name ends in one of {', '.join(_SUFFIXES)}.")


def inert(cell: str) -> str:
    """Returns the cell with an apostrophe before it if a spreadsheet would otherwise run it as a formula."""
    is_formula = cell.lstrip().startswith(tuple(FORMULA_SIGNS)) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


class PredictionsFile(contextlib.ExitStack):
    """Its format is that of the ending of `out`. The `decisions` that it gets take the place of `filled` columns."""

    def __init__(
        self, out: Path, table: Table, settings: ReadingSettings, decisions: list[str], filled: list[str]
    ) -> None:
        super().__init__()
        _require_replaceable(out, [name for name in table.names if name not in filled], decisions)
        self._out = out
        self._suffix = out.suffix.lower()
        self._delimiter = "\t" if self._suffix == ".tsv" else table.delimiter.strip() or ","
        marks = [table.decimal] if table.decimal else marks_shown(table.columns)
        self._decimal_mark = "," if marks == [","] or (not marks and self._delimiter == ";") else "."
        self._encoding = _output_encoding(table)
        self._rows: pa.Table | None = _rows_to_write(table, self._suffix, settings, filled)

    def set_aside(self, inputs: TableInputs, *, whole: bool) -> None:
        """Moves the rows and the policy's inputs to temporary files, in batches unless they are needed `whole`."""
        rows = self._rows
        assert rows is not None
        cells_per_row = rows.num_columns + inputs.observations.shape[1]
        size = len(rows) if whole else max(1, _BATCH_CELLS // cells_per_row)
        self._rows_file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._inputs_file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._has_masks = inputs.mask is not None
        with pa.ipc.new_stream(self._rows_file, rows.schema) as writer:
            for start in range(0, len(rows), size):
                writer.write_table(rows.slice(start, size).combine_chunks())
                for array in inputs:
                    if array is not None:
                        np.save(self._inputs_file, array[start : start + size])
        self._rows = None

    def write(self, decide: Callable[[TableInputs], Columns]) -> None:
        pa.default_memory_pool().release_unused()
        batches = self._batches(decide)
        batches = itertools.chain([next(batches)], batches)  # Loading the policy may fail.
        with staged(self._out) as draft:
            match self._suffix:
                case ".parquet":
                    _write_parquet(draft, batches)
                case ".jsonl":
                    _write_records(draft, batches)
                case _:
                    self._write_delimited(draft, batches)

    def _batches(self, decide: Callable[[TableInputs], Columns]) -> _Batches:
        self._rows_file.seek(0)
        self._inputs_file.seek(0)
        for batch in pa.ipc.open_stream(self._rows_file):
            observations = np.load(self._inputs_file)
            mask = np.load(self._inputs_file) if self._has_masks else None
            yield pa.Table.from_batches([batch]), decide(TableInputs(observations, mask))

    def _write_delimited(self, draft: Path, batches: _Batches) -> None:
        """Writes CSV or TSV, with the source's decimal mark."""
        with draft.open("w", encoding=self._encoding, newline="") as stream:
            writer = csv.writer(stream, delimiter=self._delimiter)
            for number, (rows, added) in enumerate(batches):
                if not number:
                    writer.writerow(map(inert, [*rows.column_names, *added]))
                columns = [column.to_pylist() for column in rows.columns]
                for values in added.values():
                    texts = list(map(str, values))
                    is_float = values.dtype.kind == "f"
                    columns.append(
                        [text.replace(".", self._decimal_mark) for text in texts] if is_float else texts
                    )
                writer.writerows(map(inert, row) for row in zip(*columns, strict=True))


def _require_replaceable(out: Path, source_names: list[str], decisions: list[str]) -> None:
    """Raises `InputError` if `out` holds anything but earlier predictions: this table's columns, and a policy's."""
    if not out.exists() or not out.stat().st_size:
        return
    names = []
    with contextlib.suppress(InputError):
        names = load_table(out, ReadingSettings(), set()).names
    known = set(source_names)
    other_names = [name for name in names if name not in known]
    has_source_columns = len(names) - len(other_names) >= len(source_names)
    its_decisions = [name for name in other_names if not _Q_COLUMN.fullmatch(name)]
    has_predictions = its_decisions == decisions or _EARLIER_PREDICTIONS.fullmatch("\0".join(other_names))
    if not (has_source_columns and has_predictions):
        raise InputError(
            f"{out}: already exists, and holds no predictions for such a table. Remove it, or choose another name."
        )


def _output_encoding(table: Table) -> str:
    """Returns UTF-8, with a byte-order mark for a program that wrote one or wrote Windows-1252, and so needs it."""
    with table.file.open("rb") as source:
        has_mark = source.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))
    return "utf-8-sig" if has_mark or table.guessed_encoding else "utf-8"


def _rows_to_write(table: Table, suffix: str, settings: ReadingSettings, left_out: list[str]) -> pa.Table:
    """Returns the rows with the types that their file gave them, as far as the output's format has types.

    For JSON Lines they are one column of JSON, since records may differ in their keys.
    """

    def without(rows: pa.Table) -> pa.Table:
        return rows.select([index for index, name in enumerate(rows.column_names) if name not in left_out])

    if suffix in (".csv", ".tsv"):
        return without(pa.table(list(map(as_text, table.columns)), table.names))
    rows = read_table(table.file) if is_parquet(table.file) else pa.table(table.columns, table.names)
    records = None
    if not is_parquet(table.file):
        text = (
            ""
            if is_workbook(table.file)
            else read_text(table.file, settings.encoding, strict=settings.strict).text
        )
        if text and is_json(table.file, text):
            records = (record for _, record in records_of(text))
        elif len(set(table.names)) < len(table.names):
            raise Unreadable("has columns that share a name, which only CSV and TSV can hold.")
    if suffix == ".jsonl":
        records = records or (record for batch in rows.to_batches(4096) for record in batch.to_pylist())
        lines = (json.dumps(record, ensure_ascii=False, default=str) for record in records)
        return pa.table([pa.array(lines, TEXT)], ["record"])
    if records:
        with contextlib.suppress(pa.ArrowException):  # a key whose values differ in type
            rows = pa.Table.from_struct_array(pa.array(list(records)))
    return without(rows)


def _write_records(draft: Path, batches: _Batches) -> None:
    with draft.open("w", encoding="utf-8") as stream:
        for rows, added in batches:
            for line, predictions in zip(
                rows["record"].to_pylist(), pa.table(dict(added)).to_pylist(), strict=True
            ):
                stream.write(json.dumps(json.loads(line) | predictions, ensure_ascii=False) + "\n")


def _write_parquet(draft: Path, batches: _Batches) -> None:
    with contextlib.ExitStack() as stack:
        writer = None
        for rows, added in batches:
            for name, values in added.items():
                rows = rows.append_column(name, pa.array(values))
            writer = writer or stack.enter_context(pq.ParquetWriter(draft, rows.schema))
            writer.write_table(rows)
