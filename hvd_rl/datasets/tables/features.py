"""Turns a table's cells into observation vectors and actions."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from hvd_rl.datasets.guards import listing, require_memory
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.tables.cells import FALSE, MISSING, TRUE, numbers, only_numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.times import looks_like_time
from hvd_rl.datasets.values import DISCRETE_ONLY
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import Feature, Field, ObservationSpec

_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 50  # beyond this, text that hardly repeats is a name or a remark
_NO_ACTION = MISSING - {"none", "-"}
_LEAVE_OUT = " Leave it out with dataset.columns.ignore, or list it in dataset.columns.categorical."


def spec_of(features: Sequence[Feature]) -> ObservationSpec:
    return ObservationSpec((Field((), (sum(map(width_of, features)),), "float32"),), tuple(features))


def width_of(feature: Feature) -> int:
    return len(feature.categories) or 1


def describe_feature(
    sheets: Sheets, name: str, successor: str | None, categorical: bool, notes: Notes
) -> Feature:
    """Numbers, or else categories. A few words among numbers are mistakes, which `encode` then reports."""
    if not categorical:
        values, other = numbers(sheets, name)
        if not other.any() and np.isnan(values).all():
            raise InputError(
                f"{sheets.tables[0].file}: `{name}` has no values. Leave it out with dataset.columns.ignore."
            )
        if not other.any():
            return Feature(name)
    cells, rows = sheets.distinct(name)
    if not categorical:
        worded = sheets.among(name, TRUE | FALSE)
        if 2 * (~np.isnan(values) & ~worded).sum() >= other.sum():
            return Feature(name)
        row = other.argmax()
        if looks_like_time(cells[rows[row]]):
            raise sheets.error(row, name, f", a date or time, which is no feature.{_LEAVE_OUT}")
        if len(cells) > _MOST_CATEGORIES or len(cells) > max(_FEW_CATEGORIES, len(rows) // 2):
            raise sheets.error(row, name, f", one of {len(cells):,} different texts.{_LEAVE_OUT}")
        if all(re.match(r"[-+]?\d+[.,]\d", cell) for cell in cells if cell):
            raise sheets.error(row, name, f", which is not a plain number.{_LEAVE_OUT}")
    cells += sheets.distinct(successor)[0] if successor else []
    names = sorted({_composed(cell) for cell in cells} - {""})
    return Feature(name, tuple(names) if categorical else _merged(sheets, name, names, notes))


def _composed(cell: str) -> str:
    return unicodedata.normalize("NFC", cell)


def _loose(cell: str) -> str:
    return " ".join(_composed(cell).casefold().split())


def _merged(sheets: Sheets, name: str, texts: list[str], notes: Notes) -> tuple[str, ...]:
    """Texts that differ only in letter case are one, under the spelling that sorts last."""
    spellings = {_loose(text): text for text in texts}
    if other := next((text for text in texts if spellings[_loose(text)] != text), None):
        notes.warn(
            f"{sheets.tables[0].file}: in `{name}`, {other!r} is read as {spellings[_loose(other)]!r}."
        )
    return tuple(spellings[key] for key in sorted(spellings))


def _indices(cells: list[str], known: Sequence[str]) -> np.ndarray:
    """Each cell's position among the known texts, or -1. Only an unmatched spelling is bent to fit."""
    exact = {text: index for index, text in enumerate(known)}
    loose = {_loose(text): index for text, index in exact.items()}
    if len(loose) < len(exact):
        loose = {}
    return np.array([exact.get(_composed(cell), loose.get(_loose(cell), -1)) for cell in cells], np.int64)


def encode(sheets: Sheets, features: Sequence[Feature], columns: Sequence[str]) -> np.ndarray:
    """[rows, width] float32, with NaN for an empty cell. Each feature is read from its one of `columns`."""
    shape = len(sheets), sum(map(width_of, features))
    require_memory("the table of features", shape, 4)
    vectors, start = np.zeros(shape, np.float32), 0
    for feature, name in zip(features, columns, strict=True):
        block = vectors[:, start : (start := start + width_of(feature))]
        if not feature.categories:
            advice = " If the column holds categories, list it in dataset.columns.categorical."
            block[:, 0] = only_numbers(sheets, name, advice)
            continue
        cells, rows = sheets.distinct(name)
        indices, empty = (
            _indices(cells, feature.categories)[rows],
            np.array([not cell for cell in cells], bool)[rows],
        )
        if (unknown := (indices < 0) & ~empty).any():
            raise sheets.error(
                unknown.argmax(), name, f"; the policy knows only {listing(feature.categories)}."
            )
        block[np.arange(len(rows)), indices] = 1
        block[empty] = np.nan
    return vectors


def column_at(features: Sequence[Feature], columns: Sequence[str], element: int | np.integer) -> str:
    """The column that an element of the vector came from."""
    return columns[
        int(np.searchsorted(np.cumsum([width_of(feature) for feature in features]), element, "right"))
    ]


def encode_actions(
    sheets: Sheets, name: str, labels: Sequence[str], notes: Notes
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's number or label index, NaN if it has none; and the labels, which may be given."""
    cells, rows = sheets.distinct(name)
    missing = np.array([cell.casefold() in _NO_ACTION and cell not in labels for cell in cells])[rows]
    values, other = numbers(sheets, name)
    if len(set(labels)) < len(labels):
        raise InputError(f"dataset.action_labels names an action twice: {listing(labels)}.")
    if not labels:
        worded = sheets.among(name, frozenset(["yes", "no"]))
        counted = ~np.isnan(values) & ~worded
        if counted.any() and other.any():
            advice = ", but other rows have numbers. If all are labels, list them in dataset.action_labels."
            if counted.sum() < other.sum():
                advice = ", but other rows have words. If all are labels, list them in dataset.action_labels."
                other = counted
            raise sheets.error(other.argmax(), name, advice)
        if not (other | worded).any():
            if (
                wrong := ~np.isnan(values) & ((values != np.floor(values)) | (np.abs(values) >= 2**31))
            ).any():
                advice = "If it takes only a few values, list them in dataset.action_labels."
                raise sheets.error(wrong.argmax(), name, f", which is continuous. {DISCRETE_ONLY} {advice}")
            return values, ()
        texts = sorted({_composed(cell) for cell in cells if cell.casefold() not in _NO_ACTION})
        labels = _merged(sheets, name, texts, notes)
    indices = _indices(cells, labels)[rows].astype(float)
    numeric = {
        float(label): index for index, label in enumerate(labels) if re.fullmatch(r"[-+]?\d*\.?\d+", label)
    }
    for value, index in numeric.items():  # 0,50 is the label 0.5, and a float32 0.1 is the label 0.10
        rounded = np.float32(value) if value % 1 else value
        indices[(indices < 0) & ((values == value) | (values == rounded))] = index
    if (unknown := (indices < 0) & ~missing).any():
        raise sheets.error(unknown.argmax(), name, f", which is not among the actions {listing(labels)}.")
    return np.where(missing, np.nan, indices), tuple(labels)
