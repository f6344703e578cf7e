"""Loads one file as a `Table`, with the parser for its format."""

import gzip
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.config.text_files import WESTERN, plausible_encodings
from hvd_rl.datasets.codecs.arrow_arrays import read_table
from hvd_rl.datasets.guards import Unreadable, reading, require_memory
from hvd_rl.datasets.recognition import is_parquet, is_workbook
from hvd_rl.datasets.tables.delimited import line_at, read_delimited
from hvd_rl.datasets.tables.json_records import is_json, read_json_records
from hvd_rl.datasets.tables.margins import require_header, without_margins
from hvd_rl.datasets.tables.nested import from_arrow
from hvd_rl.datasets.tables.predictions import without_formula_guards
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
            table = read_workbook(file, settings, expected)
        else:
            text, guessed_encoding = read_text(file, settings.encoding, strict=settings.strict)
            if is_json(file, text):
                return read_json_records(file, text)
            table = read_delimited(file, text, expected)
            table = replace(table, decimal=settings.decimal, guessed_encoding=guessed_encoding)
            if settings.strict and "'" in text:
                table = without_formula_guards(table)
        require_header(table, expected)
        return without_margins(table)


def read_text(file: Path, given_encoding: str | None, *, strict: bool = True) -> DecodedText:
    """Returns the text of a plain or gzipped file. Raises `Unreadable` if it is not text.

    Unless the reading is `strict`, every code page is taken for the Western one.
    """
    data = _read_bytes(file)
    encoding, *rivals = [given_encoding] if given_encoding else plausible_encodings(data)
    is_code_page = not given_encoding and not encoding.startswith("utf")
    if is_code_page and not strict:
        encoding = WESTERN
    elif is_code_page and rivals and b"\0" not in data:
        raise _unknown_code_page(data, [encoding, *rivals])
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
    return DecodedText(text, guessed_encoding=is_code_page)


def _unknown_code_page(data: bytearray, encodings: list[str]) -> Unreadable:
    """Returns a refusal that shows, under each encoding, the first word on which the likeliest two differ."""
    words = (match[0] for match in re.finditer(rb'[^\s,;"]{0,20}[\x80-\xff][^\s,;"]{0,20}', data))
    first, second = encodings[:2]
    word = next(
        (word for word in words if word.decode(first, "replace") != word.decode(second, "replace")), b""
    )
    choices = [
        f"dataset.encoding={encoding} for {word.decode(encoding, 'replace')!r}" for encoding in encodings[:4]
    ]
    return Unreadable(
        f"is not UTF-8, and its text does not show its code page. Save it as UTF-8, or set {', or '.join(choices)}."
    )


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
