"""Reads columns whose numbers have a unit in every cell, such as `5 kg` or `EUR 12.50`."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hvd_rl.datasets.tables.cells import MISSING, is_plain_number, numbers, only_numbers
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import TEXT, Sheets, Table

_CURRENCIES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|RUB|R\\$|US\\$|Rs\\.?|kr\\.?"
_NUMBER = r"[-+\u2212]?(?:\d(?:[\d.,'\s]*\d)?|[.,]\d+)(?:[eE][-+]?\d+)?"
_UNIT_AFTER = re.compile(rf"(?P<number>{_NUMBER})\s*(?P<unit>(?:[^\W\d_]|[°‰₽₩₺₪℃℉])[\w°/^·*.%]{{0,15}})")
_UNIT_BEFORE = re.compile(rf"(?P<unit>{_CURRENCIES})\s*(?P<number>{_NUMBER})")
# Several of these in one column are amounts in mixed units. Other endings, as in `1A` and `2B`, may be codes.
_MEASURE = re.compile(
    r"[mµμk]?g|t|lbs?|oz|[mck]?m|in|ft|mi|[mc]?[lL]|[mµμn]?s|sec|min|hr?|[kKMGT]i?B|[mkMG]?(?:W|Wh|Hz|V|Pa)|"
    rf"°[CF]|km/h|m/s|mph|bar|psi|{_CURRENCIES}"
)
_LEAST_SHARE = 0.9  # of a column's different texts. The rest are then mistakes among amounts, not categories.


def unit_of(sheets: Sheets, name: str) -> str:
    """Returns the unit of a column of amounts, or "" for any other column. Raises `InputError` for mixed units."""
    if not numbers(sheets, name).is_text.any():
        return ""
    cells, cell_of_row = sheets.distinct(name)
    texts = [cell for cell in cells if cell.casefold() not in MISSING and not is_plain_number(cell)]
    first_cells: dict[str, str] = {}  # by unit
    amounts = 0
    for cell in texts:
        if match := _amount(cell):
            first_cells.setdefault(_singular(match["unit"]), cell)
            amounts += 1
    if not amounts or amounts < _LEAST_SHARE * len(texts):
        return ""
    unit, *other_units = first_cells
    if not other_units:
        return unit
    if not all(map(_MEASURE.fullmatch, first_cells)):
        return ""
    row = (cell_of_row == cells.index(first_cells[other_units[0]])).argmax()
    raise sheets.error(
        row,
        name,
        f", but other rows are in {unit}. Write all in one unit, or if they are categories, list the column in "
        "dataset.columns.categorical.",
    )


def amounts_in(sheets: Sheets, name: str, unit: str, advice: str = "") -> np.ndarray:
    """Works like `only_numbers`, for a column whose numbers may have this unit and no other."""
    bare = Sheets([_without_unit(table, name, unit) for table in sheets.tables])
    return only_numbers(bare, name, f" The column is in {unit}.{advice}")


def _amount(cell: str) -> re.Match[str] | None:
    match = _UNIT_AFTER.fullmatch(cell) or _UNIT_BEFORE.fullmatch(cell)
    return match if match and is_plain_number(match["number"]) else None


def _singular(unit: str) -> str:
    """Returns `day` for `days`, and leaves symbols such as `ms` and `m/s` as they are."""
    return unit.removesuffix("s") if unit.isalpha() and len(unit) > 2 else unit


def _without_unit(table: Table, name: str, unit: str) -> Table:
    if table.typed(name).type != TEXT:
        return table
    encoded = table.column(name).dictionary_encode()
    bare_cells = []
    for cell in encoded.dictionary.to_pylist():
        match = _amount(cell)
        bare_cells.append(match["number"] if match and _singular(match["unit"]) == unit else cell)
    bare = pa.array(bare_cells, TEXT).take(encoded.indices)
    columns = [
        bare if name_key(other) == name_key(name) else column
        for other, column in zip(table.names, table.columns, strict=True)
    ]
    return replace(table, columns=columns)
