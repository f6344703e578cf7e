"""Loads one file as a `Table`, with the parser for its format."""

import gzip
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.config.text_files import encoding_of
from hvd_rl.datasets.codecs.arrow_arrays import read_table
from hvd_rl.datasets.guards import Unreadable, reading, require_memory
from hvd_rl.datasets.recognition import is_parquet, is_workbook
from hvd_rl.datasets.tables.delimited import line_at, read_delimited
from hvd_rl.datasets.tables.json_records import is_json, read_json_records
from hvd_rl.datasets.tables.margins import without_margins
from hvd_rl.datasets.tables.nested import from_arrow
from hvd_rl.datasets.tables.table import Table, require_width
from hvd_rl.datasets.tables.workbooks import read_workbook

_BLOCK_BYTES = 1 << 20
_MEMORY_PER_BYTE = 6  # cells, their offsets, and the numbers made from them
_MAX_LINE_BYTES = 64 << 20
_GZIP_SIGNATURE = b"\x1f\x8b"


class DecodedText(NamedTuple):
    """The contents of a text file."""

    text: str
    guessed_encoding: bool


def load_table(file: Path, settings: ReadingSettings, expected: set[str]) -> Table:
    """Returns the file's table. `expected` holds the `name_key` of names that mark the header row."""
    with reading(file):
        if is_parquet(file):
            require_width(pq.read_metadata(file).num_columns)
            return from_arrow(file, read_table(file))
        if is_workbook(file):
            return without_margins(read_workbook(file, settings, expected))

        text, guessed_encoding = read_text(file, settings.encoding)
        warnings = []
        if guessed_encoding:
            warnings.append(f"{file}: is not UTF-8, and is read as Windows-1252. See dataset.encoding.")
        if is_json(file, text):
            return replace(read_json_records(file, text), warnings=warnings)
        table = read_delimited(file, text, expected)
        table = replace(table, decimal=settings.decimal, warnings=warnings, guessed_encoding=guessed_encoding)
        return without_margins(table)


def read_text(file: Path, given_encoding: str | None) -> DecodedText:
    """Returns the text of a plain or gzipped file. Raises `Unreadable` if it is not text."""
    data = _read_bytes(file)
    encoding = given_encoding or encoding_of(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise Unreadable(f"dataset.encoding is {encoding}, which is not a known text encoding.") from None
    except UnicodeDecodeError as error:
        raise _not_text(data[: error.start].decode(encoding, "replace"), given_encoding) from None
    if "\0" in text:
        raise _not_text(text, given_encoding)

    # Files that were joined end to end keep their byte-order marks, and DOS ends a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").replace("\r\ufeff", "\r")
    if text.endswith("\x1a"):
        text = text.rstrip("\x1a") + "\n"
    return DecodedText(text, guessed_encoding=encoding == "cp1252" and not given_encoding)


def _not_text(decoded: str, given_encoding: str | None) -> Unreadable:
    """Returns the refusal of a file that is sound only up to the first NUL in `decoded`, or to its end."""
    sound = decoded.partition("\0")[0]
    return Unreadable(
        f"near line {line_at(sound, len(sound))}: is not {given_encoding or 'UTF-8'} text. "
        "It is damaged, is in no known format, or needs dataset.encoding."
    )


def _read_bytes(file: Path) -> bytearray:
    """Reads the file in blocks, so that one that is too large, or one endless line, is refused early."""
    data = bytearray()
    line_start = 0
    with file.open("rb") as raw:
        stream = gzip.open(raw) if raw.peek().startswith(_GZIP_SIGNATURE) else raw  # noqa: SIM115
        while block := stream.read(_BLOCK_BYTES):
            data += block
            require_memory("the table, which is sorted in memory,", [len(data)], _MEMORY_PER_BYTE)
            # An array of records is often one line, so there the limit is on a record.
            line_ends = b"\r\n}" if re.match(rb"\W*\[\W*\{", data[:256]) else b"\r\n"
            line_start = max(line_start, *(data.rfind(end, -len(block)) + 1 for end in line_ends))
            if len(data) - line_start > _MAX_LINE_BYTES:
                line = 1 + max(data.count(b"\n"), data.count(b"\r"))
                raise Unreadable(f"line {line}: is longer than 64 MiB, the limit for a row of a table.")
    return data
