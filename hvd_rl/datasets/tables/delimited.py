"""CSV and its relatives as people save them: any encoding and delimiter, with titles and empty rows."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.tables.table import TEXT, Table, name_key

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DELIMITERS = ",;\t| "
_HEADER_WITHIN_LINES = 100
_BATCH_ROWS = 256  # few enough that the rows are freed before the garbage collector looks at them
_BLOCK_BYTES = 1 << 20
_MEMORY_PER_BYTE = 6  # cells, their offsets, and the numbers made from them


def _open_bytes(file: Path) -> Any:
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return gzip.open(file) if zipped else file.open("rb")


def open_text(file: Path, encoding: str | None, warnings: list[str]) -> IO[str]:
    """Looks through the whole file first, since the one letter that tells may be in its last row."""
    with _open_bytes(file) as stream:
        head = stream.read(4096)
    shown = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    if not shown and head.count(0) > len(head) // 4:
        shown = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    for candidate in [given] if (given := encoding or shown) else ["utf-8", "cp1252"]:
        if (line := _first_bad_line(file, candidate)) is None:
            if candidate == "cp1252" and not given:
                warnings.append(f"{file}: is not UTF-8, and is read as Windows-1252. See dataset.encoding.")
            return io.TextIOWrapper(_open_bytes(file), candidate, newline="")
    raise Unreadable(
        f"near line {line}: is not {given or 'UTF-8'} text. It is damaged, is in no known format, "
        "or needs dataset.encoding."
    )


def _first_bad_line(file: Path, encoding: str) -> int | None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise Unreadable(f"dataset.encoding is {encoding}, which is not a known text encoding.") from None
    decoder, line, size = codecs.getincrementaldecoder(encoding)(), 1, 0
    with _open_bytes(file) as stream:
        while True:
            block = stream.read(_BLOCK_BYTES)
            size += len(block)
            require_memory("the table, which is sorted in memory,", [size], _MEMORY_PER_BYTE)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                return line + block[: getattr(error, "start", 0)].count(b"\n")
            if "\0" in text:
                return line + text[: text.index("\0")].count("\n")
            if not block:
                return None
            line += text.count("\n")


def read_delimited(file: Path, stream: IO[str], expected: set[str]) -> Table:
    """The header is the row with the most names whose `name_key` is `expected`."""
    head = [line.removeprefix("\ufeff") for line in islice(stream, _HEADER_WITHIN_LINES)]
    delimiter, skipped = _find_header(head, expected)
    lines: Iterable[str] = chain(head[skipped:], stream)
    rows = _rows(lines, delimiter, skipped)
    header = [cell.strip() for cell in next(rows, (0, []))[1]]
    pieces: list[list[pa.Array]] = [[pa.array([], TEXT)] for _ in header]
    numbers: list[int] = []
    data = _data_rows(rows, header, delimiter)
    while batch := list(islice(data, _BATCH_ROWS)):
        numbers += [line for line, _ in batch]
        for piece, cells in zip(pieces, zip(*(cells for _, cells in batch), strict=True), strict=True):
            piece.append(pc.utf8_trim_whitespace(pa.array(cells, TEXT)))
    names = [" ".join(name.split()) for name in header]
    if names:  # numpy.savetxt writes its header as a comment
        names[0] = re.sub(r"^#\s*(?=\S)", "", names[0])
    return Table(file, names, list(map(pa.concat_arrays, pieces)), np.array(numbers), delimiter=delimiter)


def _find_header(head: list[str], expected: set[str]) -> tuple[str, int]:
    best, found = (0, 0.0), (",", 0)
    for delimiter in _DELIMITERS:
        rows = [_cells(line, delimiter) for line in head]
        widths = [len(cells) for cells in rows if any(cells)] or [0]
        usual = max(sorted(set(widths), reverse=True), key=widths.count)
        for number, cells in enumerate(rows):
            known = len({name_key(cell.lstrip("#")) for cell in cells} & expected)
            fits = len(cells) == usual > 1
            if delimiter == " " and not fits:  # any title has spaces
                continue
            score = known, fits * (widths.count(usual) - 0.5 * (delimiter == " "))
            if any(cells) and score > best:
                best, found = score, (delimiter, number)
    return found


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(
            csv.reader(
                [line.strip() if delimiter == " " else line], delimiter=delimiter, skipinitialspace=True
            ),
            [],
        )
    except csv.Error:
        return []


def _rows(lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    last = ""

    def tidied() -> Iterator[str]:
        nonlocal last
        for last in lines:
            line = last.lstrip("\ufeff").rstrip("\x1a")
            # A strict reader refuses the padding between a closing quote and the delimiter.
            if '" ' in line and delimiter != " ":
                line = padding.sub(r"\1", line)
            yield line.strip() + "\n" if delimiter == " " else line

    mark = re.escape(delimiter)
    padding = re.compile(rf'((?:^|(?<={mark})) *"(?:[^"]|"")*")(?: +(?={mark}|\r|\n|$))?')
    reader = csv.reader(tidied(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line, width = skipped + 1, 0
    try:
        for cells in reader:
            width = width or len(cells)
            if 0 < len(cells) < width and not last.endswith(("\n", "\r", "\x1a")) and not _is_filler(cells):
                raise Unreadable(
                    f"line {line}: ends after {len(cells)} of {width} cells. Is the file cut short?"
                )
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(
            f"line {line}: has a quote that is not closed, or is not a table ({error})."
        ) from None


def _is_filler(cells: list[str]) -> bool:
    """An empty row, or a comment."""
    return not "".join(cells).strip() or (cells[0].startswith("#") and not "".join(cells[1:]).strip())


def _data_rows(
    rows: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    width = len(header)
    for line, cells in rows:
        if _is_filler(cells) or (cells[0].startswith("# ") and len(cells) != width):
            continue
        # Files that were joined end to end repeat their header.
        if cells[-1].strip() == header[-1] and [cell.strip() for cell in cells] == header:
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            hint = " A cell with a comma in it needs quotes." if delimiter == "," else ""
            raise Unreadable(f"line {line}: has {len(cells)} cells, but the header has {width}.{hint}")
        yield line, cells if len(cells) == width else (cells + [""] * width)[:width]
