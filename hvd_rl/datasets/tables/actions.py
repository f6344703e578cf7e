"""Reads the cells of action columns, once it is known whether they hold numbers, labels or quantities."""

import re
from collections.abc import Sequence

import numpy as np

from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.tables.action_parts import in_element_order
from hvd_rl.datasets.tables.categories import indices_among
from hvd_rl.datasets.tables.cells import MISSING, numbers, only_numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.specs.spaces import ActionSpec

NO_ACTION = MISSING - {"none", "-"}  # Those two are usual labels for doing nothing.


def action_values(sheets: Sheets, names: Sequence[str], action: ActionSpec | None) -> np.ndarray:
    """Returns each row's action as floats, with NaN where it is missing.

    Whole numbers, which have no spec, and indices of labels have the shape [rows]. Any other actions have
    [rows, elements].
    """
    if action is None:
        return only_numbers(sheets, names[0])
    if action.labels:
        return _label_indices(sheets, names[0], action.labels)
    if action.parts or action.counts:
        names = in_element_order(names, action)
    columns = zip(names, action.element_specs, strict=True)
    return np.stack([_element_values(sheets, name, element) for name, element in columns], axis=1)


def _element_values(sheets: Sheets, name: str, element: ActionSpec) -> np.ndarray:
    if element.labels:
        return _label_indices(sheets, name, element.labels)
    values = only_numbers(sheets, name)
    if element.discrete:
        unknown = ~element.includes(values) & ~np.isnan(values)
        if unknown.any():
            raise sheets.error(
                unknown.argmax(), name, f", which is not among the actions {listing(element.names)}."
            )
    return values


def _label_indices(sheets: Sheets, name: str, labels: Sequence[str]) -> np.ndarray:
    cells, cell_of_row = sheets.distinct(name)
    missing = np.array([cell.casefold() in NO_ACTION and cell not in labels for cell in cells])[cell_of_row]
    indices = indices_among(cells, labels)[cell_of_row].astype(float)
    for index, label in enumerate(labels):
        # A label that is a number matches by value: 0,50 is the label 0.5, and a float32 0.1 the label 0.10.
        if re.fullmatch(r"[-+]?\d*\.?\d+", label):
            values = numbers(sheets, name).values
            exact = float(label)
            rounded = np.float32(exact) if exact % 1 else exact
            indices[(indices < 0) & ((values == exact) | (values == rounded))] = index
    unknown = (indices < 0) & ~missing
    if unknown.any():
        raise sheets.error(unknown.argmax(), name, f", which is not among the actions {listing(labels)}.")
    return np.where(missing, np.nan, indices)
