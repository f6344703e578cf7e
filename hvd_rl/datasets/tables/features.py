"""Encodes the cells of given features as observation vectors, in which NaN stands for a missing value."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from hvd_rl.datasets.guards import listing, require_memory
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.tables.categories import indices_among
from hvd_rl.datasets.tables.cells import MISSING, flag_values, numbers, only_numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.units import amounts_in
from hvd_rl.specs.spaces import Feature, Field, ObservationSpec

_BLOCK_ROWS = 1 << 14
_FLAG_LETTERS = frozenset("yntf")  # for a feature that was true or false in the log


def spec_of(features: Sequence[Feature]) -> ObservationSpec:
    """Returns the spec of the one vector that holds these features."""
    width = sum(feature.width for feature in features)
    return ObservationSpec((Field((), (width,), "float32"),), tuple(features))


def first_elements(features: Sequence[Feature]) -> np.ndarray:
    """Returns where each feature starts in the vector."""
    return np.cumsum([0, *(feature.width for feature in features)])[:-1]


def feature_of_element(features: Sequence[Feature]) -> np.ndarray:
    """Returns, for each element of the vector, the index of its feature."""
    return np.repeat(np.arange(len(features)), [feature.width for feature in features])


def require_memory_for_vectors(sheets: Sheets, features: Sequence[Feature]) -> None:
    require_memory("the table of features", (len(sheets), sum(feature.width for feature in features)), 4)


def feature_values(sheets: Sheets, feature: Feature, name: str, notes: Notes) -> np.ndarray:
    """Returns each row's number or category index from the column `name`, with NaN where it is missing."""
    if feature.categories:
        return _category_indices(sheets, feature, name, notes)
    advice = " If the column holds categories, list it in dataset.columns.categorical."
    if feature.unit:
        return amounts_in(sheets, name, feature.unit, advice)
    if numbers(sheets, name).is_text.any() and sheets.among(name, MISSING | _FLAG_LETTERS).all():
        return flag_values(sheets, name)
    return only_numbers(sheets, name, advice)


def encode(
    sheets: Sheets,
    features: Sequence[Feature],
    columns: Sequence[str],
    notes: Notes,
    order: np.ndarray | None = None,
) -> np.ndarray:
    """Returns float32 vectors [rows, width], with categories one-hot and the rows in the given order.

    `columns` names the column to read for each feature.
    """
    require_memory_for_vectors(sheets, features)
    pa.default_memory_pool().release_unused()  # NumPy cannot use what Arrow has freed.
    values = np.empty((len(features), len(sheets)), np.float32)
    for index, (feature, name) in enumerate(zip(features, columns, strict=True)):
        values[index] = feature_values(sheets, feature, name, notes)
        if order is not None:
            values[index] = values[index][order]

    source = feature_of_element(features)
    one_hot = np.flatnonzero([bool(features[index].categories) for index in source.tolist()])
    category_of_element = (np.arange(len(source)) - first_elements(features)[source])[one_hot, None]
    vectors = np.empty((len(sheets), len(source)), np.float32)
    # Transposing a whole column at a time would miss the CPU's cache.
    for start in range(0, len(sheets), _BLOCK_ROWS):
        block = values[source, start : start + _BLOCK_ROWS]
        indices = block[one_hot]
        block[one_hot] = np.where(np.isnan(indices), indices, indices == category_of_element)
        vectors[start : start + _BLOCK_ROWS] = block.T
    return vectors


def _category_indices(sheets: Sheets, feature: Feature, name: str, notes: Notes) -> np.ndarray:
    cells, cell_of_row = sheets.distinct(name)
    indices = indices_among(cells, feature.categories)
    unseen = (indices < 0) & np.array([cell.casefold() not in MISSING for cell in cells], bool)
    if unseen.any():
        notes.warn(
            f"{sheets.first.file}: in {unseen[cell_of_row].sum():,} of {len(sheets):,} rows, `{name}` is a "
            "category that the policy has not seen, which counts as a missing value: "
            f"{listing((cells[index] for index in np.flatnonzero(unseen)), 5)}."
        )
    return np.where(indices < 0, np.nan, indices).astype(np.float32)[cell_of_row]


def missing_features(vectors: np.ndarray, features: Sequence[Feature]) -> np.ndarray:
    """Returns which values the vectors lack, as bool [rows, features]."""
    return np.isnan(vectors)[:, first_elements(features)]


def note_missing(file: Path, missing: np.ndarray, features: Sequence[Feature], notes: Notes) -> None:
    """Counts the values that are `missing` [rows, features], and warns of what the policy gets instead."""
    totals = missing.sum(axis=0).tolist()
    counts = {feature: count for feature, count in zip(features, totals, strict=True) if count}
    notes.missing.update({feature.name: count for feature, count in counts.items()})
    for nullable, outcome in [(True, "the policy is told so"), (False, "the training log's mean stands in")]:
        texts = [
            f"{feature.name} in {count:,}"
            for feature, count in counts.items()
            if feature.nullable == nullable
        ]
        if texts:
            notes.warn(
                f"{file}: of {len(missing):,} rows, some lack a value, and {outcome}: {listing(texts)}."
            )
