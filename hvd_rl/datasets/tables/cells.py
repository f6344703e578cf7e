"""Reads the text of cells as numbers and flags, however people and spreadsheets write them."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.tables.table import Numbers, Sheets, Table, is_number
from hvd_rl.errors import InputError

MISSING = frozenset(
    [
        "",
        "na",
        "n/a",
        "#n/a",
        "#div/0!",
        "#num!",
        "#null!",
        "<na>",
        "nan",
        "nat",
        "null",
        "none",
        "\\n",
        "-",
        "?",
    ]
)
TRUE = frozenset(["true", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "yes"])
FALSE = frozenset(["false", "falsch", "faux", "falso", "onwaar", "no"])
_FLAGS = dict.fromkeys([*TRUE, "t", "y", "x"], 1.0) | dict.fromkeys([*FALSE, "f", "n"], 0.0)

# Signs, brackets, currencies and percent signs, which may stand around the digits.
_PREFIX = r"[-+\x{2212}(\s$€£¥₹]*"
_SUFFIX = r"[\s\x{a0}\x{202f}$€£¥₹%)-]*$"
# The minus sign, and the full-width forms of ASCII that East Asian keyboards type.
_PLAIN_CHARACTERS = {0x2212: "-", **{code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}}
_DECIMAL_MARKS = (".", ",")
_THOUSANDS_MARK = {".": ",", ",": "."}


def _proof_of(mark: str) -> str:
    """Returns a pattern for the numbers that can be read only with this decimal mark."""
    decimal = re.escape(mark)
    separator = rf"[{re.escape(_THOUSANDS_MARK[mark])} '\x{{a0}}\x{{202f}}]"
    forms = (
        rf"\d*{decimal}(\d{{0,2}}|\d{{4,}})",  # 1.5 and 1.2345: not three digits after the mark
        rf"(0?|\d{{4,}}){decimal}\d+",  # 0.123 and 1234.567: no group of thousands before it
        rf"\d+{decimal}\d+[eE][-+]?\d+",  # 1.234e5
        rf"\d{{1,3}}({separator}\d{{2,3}})*{separator}\d{{3}}{decimal}\d+",  # 1,234.567
    )
    return rf"^{_PREFIX}({'|'.join(forms)}){_SUFFIX}"


# Each of these has a pattern for each decimal mark.
_PROOF = {mark: _proof_of(mark) for mark in _DECIMAL_MARKS}
_AMBIGUOUS = {  # 1.234
    mark: rf"^{_PREFIX}[1-9]\d{{0,2}}{re.escape(mark)}\d{{3}}{_SUFFIX}" for mark in _DECIMAL_MARKS
}
_MILLIONS = {  # 1,234,567
    mark: rf"^{_PREFIX}[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}}){{2,}}{_SUFFIX}"
    for mark, thousands in _THOUSANDS_MARK.items()
}
_UNSIGNED_NUMBER = {
    mark: re.compile(
        rf"(?P<whole>[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{2,3}})*[{thousands} '\u2019]\d{{3}}|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<power>[eE][-+]?\d+)?"
    )
    for mark, thousands in _THOUSANDS_MARK.items()
}


def numbers(sheets: Sheets, name: str) -> Numbers:
    """Returns a column's numbers, and which of its cells are text. TRUE and FALSE count as 1 and 0."""
    if name not in sheets.parsed_numbers:
        parts = [_table_numbers(table, name) for table in sheets.tables]
        sheets.parsed_numbers[name] = _concatenated(parts)
    return sheets.parsed_numbers[name]


def only_numbers(sheets: Sheets, name: str, advice: str = "") -> np.ndarray:
    """Returns a column's numbers, with NaN where a cell is missing.

    Raises `InputError` for a number that float32 cannot hold, and for text, in which case it ends with `advice`.
    """
    values, is_text = numbers(sheets, name)
    if is_text.any():
        raise sheets.error(is_text.argmax(), name, f", which is not a number.{advice}")
    huge = np.abs(values) > np.finfo(np.float32).max
    if huge.any():
        raise sheets.error(huge.argmax(), name, ", which is not a finite float32.")
    return values


def flag_values(sheets: Sheets, name: str) -> np.ndarray:
    """Returns 1 or 0 for each row, or NaN where the cell is missing. Raises `InputError` for anything else."""
    cells, cell_of_row = sheets.distinct(name)
    values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        value = _FLAGS.get(cell.casefold(), _parse_number(cell.replace(",", "."), "."))
        if value is None or not (value in (0, 1) or np.isnan(value)):
            raise sheets.error((cell_of_row == index).argmax(), name, "; a flag is 0 or 1, or true or false.")
        values[index] = value
    return values[cell_of_row]


def python_values(sheets: Sheets, name: str) -> np.ndarray:
    """Returns a column as objects for the user's code: numbers, bools for true and false, or else texts and None."""
    cells, cell_of_row = sheets.distinct(name)
    words = {cell.casefold() for cell in cells} - {""}
    if words <= {"true", "false"}:
        return np.array([cell.casefold() == "true" if cell else None for cell in cells], object)[cell_of_row]
    with suppress(InputError):
        values, is_text = numbers(sheets, name)
        if not is_text.any() and not words & {"yes", "no"}:
            return values.astype(int if (values % 1 == 0).all() else float).astype(object)
    return np.array([cell or None for cell in cells], object)[cell_of_row]


def is_plain_number(cell: str) -> bool:
    """Returns whether the cell can be read as a number with either decimal mark."""
    return any(_parse_number(cell, mark) is not None for mark in _DECIMAL_MARKS)


def marks_shown(columns: list[pa.Array]) -> list[str]:
    """Returns the decimal marks that some number in these columns can only be read with."""
    text_columns = [cells for cells in columns if not is_number(cells.type)]
    for patterns in (_PROOF, _MILLIONS):
        marks = [
            mark
            for mark in _DECIMAL_MARKS
            if any(_any_matches(cells, patterns[mark]) for cells in text_columns)
        ]
        if marks:
            return marks
    return []


def _concatenated(parts: list[Numbers]) -> Numbers:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    return Numbers(values, np.concatenate([part.is_text for part in parts]))


def _table_numbers(table: Table, name: str) -> Numbers:
    cells = table.typed(name)
    no_text = np.zeros(len(cells), bool)
    if is_number(cells.type):
        return Numbers(cells.to_numpy(zero_copy_only=False).astype(float), no_text)
    mark = table.decimal or _decimal_mark(table, name)
    if mark == "." or not _any_matches(cells, r"\."):
        with suppress(pa.ArrowInvalid):
            # A sample goes first, because Arrow is slow to fail: it words an error for every cell of text.
            _cast_to_numbers(cells[:100], mark)
            return Numbers(_cast_to_numbers(cells, mark), no_text)
    encoded = cells.dictionary_encode()
    parsed = [_parse_number(cell, mark) for cell in encoded.dictionary.to_pylist()]
    is_text = np.array([value is None for value in parsed], bool)
    cell_of_row = encoded.indices.to_numpy()
    if not is_text.any():
        _require_one_currency(table, name, encoded.dictionary)
    return Numbers(np.array(parsed, float)[cell_of_row], is_text[cell_of_row])


def _require_one_currency(table: Table, name: str, distinct_cells: pa.Array) -> None:
    signs = [sign for sign in "$€£¥₹" if pc.any(pc.match_substring(distinct_cells, sign)).as_py()]
    if len(signs) > 1:
        cells = table.column(name)
        row = pc.index(pc.match_substring(cells, signs[1]), True).as_py()
        raise InputError(
            f"{table.place(row)}: `{name}` is {cells[row].as_py()!r}, but other rows are in {signs[0]}. "
            "Write all in one currency, or leave the column out with dataset.columns.ignore."
        )


def _cast_to_numbers(cells: pa.Array, mark: str) -> np.ndarray:
    """Parses a column of undecorated numbers in one call, or raises `ArrowInvalid`."""
    with_points = cells if mark == "." else pc.replace_substring(cells, ",", ".")
    values = pc.if_else(pc.equal(cells, ""), None, with_points).cast(pa.float64())
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _any_matches(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _decimal_mark(table: Table, name: str) -> str:
    """Returns the decimal mark of a column. If it only has numbers such as 1,234, the other columns decide."""
    cells = table.column(name)
    has_commas = pc.any(pc.match_substring(cells, ",")).as_py()
    has_points = pc.any(pc.match_substring(cells, ".")).as_py()
    if not has_commas and (not has_points or _any_matches(cells[:100], r"^-?\d*\.(\d\d?|\d{4,})$")):
        return "."  # The usual column is spared the slow patterns.

    column_marks = marks_shown([cells])
    if len(column_marks) == 2:
        return max(
            column_marks, key=lambda mark: pc.sum(pc.match_substring_regex(cells, _PROOF[mark])).as_py()
        )
    if column_marks:
        return column_marks[0]
    ambiguous_marks = [mark for mark in _DECIMAL_MARKS if _any_matches(cells, _AMBIGUOUS[mark])]
    if not ambiguous_marks:
        return "."

    if table.shown_marks is None:
        table.shown_marks = marks_shown(table.columns)
    if len(table.shown_marks) == 1:
        return table.shown_marks[0]
    if ambiguous_marks == ["."] and table.delimiter != ";" and not table.shown_marks:
        return "."
    row = pc.index(pc.match_substring_regex(cells, _AMBIGUOUS[ambiguous_marks[0]]), True).as_py()
    raise InputError(
        f"{table.place(row)}: `{name}` is {cells[row].as_py()!r}, where the mark may set off thousands "
        'or decimals. Set dataset.decimal to "." or ",".'
    )


def _parse_number(cell: str, mark: str) -> float | None:
    """Returns the number in a cell, NaN if it stands for a missing value, or None if it is other text."""
    text = cell.casefold()
    if text in MISSING:
        return np.nan
    if text in TRUE or text in FALSE:
        return float(text in TRUE)
    # NumPy's repr of a scalar, and a spreadsheet's ways of keeping a number as text.
    if wrapped := re.fullmatch(r"np\.\w+\((.*)\)|=\"(.*)\"|'(.*)", text):
        text = wrapped[wrapped.lastindex or 0]
    text = re.sub(r"\s+", " ", text.translate(_PLAIN_CHARACTERS))
    if re.fullmatch(r"[$€£¥₹] ?-|- ?[$€£¥₹]", text):  # Excel's accounting format
        return 0.0
    text = re.sub(r"[$€£¥₹]", "", text).strip()

    divisor = 1
    if negative := re.fullmatch(r"\((.*)\)|-(.*)|(.*)-", text):
        text = negative[negative.lastindex or 0]
        divisor = -1
    elif text.startswith("+"):
        text = text[1:]
    if text.endswith("%"):
        text = text[:-1]
        divisor *= 100
    if text in ("inf", "infinity"):
        return np.inf

    match = _UNSIGNED_NUMBER[mark].fullmatch(text.strip())
    if not match or not (match["whole"] or match["fraction"]):
        return None
    whole = re.sub(r"\D", "", match["whole"])
    return float(f"{whole}.{match['fraction'] or 0}{match['power'] or ''}") / divisor
