"""A table's actions: numbers, text labels or quantities; and the logger's probability of each."""

import re
from collections.abc import Sequence

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.tables.categories import composed, indices_among, merged
from hvd_rl.datasets.tables.cells import MISSING, numbers, only_numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec

NO_ACTION = MISSING - {"none", "-"}
_STRAY_SHARE = 0.02


def read_actions(
    sheets: Sheets, names: Sequence[str], labels: Sequence[str], settings: ReadingSettings, notes: Notes
) -> tuple[np.ndarray, ActionSpec | None]:
    """[rows] numbers or label indices, or [rows, columns] quantities, with NaN where one is missing.

    Whole numbers state no spec. `labels` are the text actions, if those are known.
    """
    if len(names) > 1 or settings.continuous_actions:
        advice = " An action of several columns is made of quantities." * (len(names) > 1)
        values = np.stack([only_numbers(sheets, name, advice) for name in names], axis=1)
        return values, box_action([len(names)])
    if len(set(labels)) < len(labels):
        raise InputError(f"dataset.action_labels names an action twice: {listing(labels)}.")
    if not (labels := labels or _own_labels(sheets, names[0], notes)):
        values = only_numbers(sheets, names[0])
        if (fractional := values % 1 > 0).any():
            if fractional.mean() < _STRAY_SHARE:
                advice = "If the actions are quantities, set dataset.continuous_actions=true."
                raise sheets.error(fractional.argmax(), names[0], f", among whole numbers. {advice}")
            return values[:, None], box_action([1])
        if (huge := np.abs(values) >= 2**31).any():
            advice = "List the codes in dataset.action_labels, or set dataset.continuous_actions=true."
            raise sheets.error(huge.argmax(), names[0], f", too large for an action's number. {advice}")
        return values, None
    return _label_indices(sheets, names[0], labels), ActionSpec(len(labels), labels=tuple(labels))


def _own_labels(sheets: Sheets, name: str, notes: Notes) -> tuple[str, ...]:
    """Empty if the actions are numbers."""
    values, other = numbers(sheets, name)
    worded = sheets.among(name, frozenset(["yes", "no"]))
    counted = ~np.isnan(values) & ~worded
    if counted.any() and other.any():
        kind, odd = ("words", counted) if counted.sum() < other.sum() else ("numbers", other)
        advice = f", but other rows have {kind}. If all are labels, list them in dataset.action_labels."
        raise sheets.error(odd.argmax(), name, advice)
    if not (other | worded).any():
        return ()
    cells = sheets.distinct(name)[0]
    return merged(sheets, name, sorted({composed(c) for c in cells if c.casefold() not in NO_ACTION}), notes)


def _label_indices(sheets: Sheets, name: str, labels: Sequence[str]) -> np.ndarray:
    cells, rows = sheets.distinct(name)
    missing = np.array([cell.casefold() in NO_ACTION and cell not in labels for cell in cells])[rows]
    indices = indices_among(cells, labels)[rows].astype(float)
    for index, label in enumerate(labels):
        if re.fullmatch(r"[-+]?\d*\.?\d+", label):  # 0,50 is the label 0.5, and a float32 0.1 the label 0.10
            value, values = float(label), numbers(sheets, name).values
            rounded = np.float32(value) if value % 1 else value
            indices[(indices < 0) & ((values == value) | (values == rounded))] = index
    if (unknown := (indices < 0) & ~missing).any():
        raise sheets.error(unknown.argmax(), name, f", which is not among the actions {listing(labels)}.")
    return np.where(missing, np.nan, indices)


def read_propensities(
    sheets: Sheets, name: str, steps: np.ndarray, notes: Notes, *, density: bool, named: bool
) -> np.ndarray | None:
    """None unless each of the `steps` has one. Only in a column that the user `named` is a wrong one an error."""
    values = only_numbers(sheets, name)
    if (
        wrong := steps & ((values.astype(np.float32) <= 0) | (values > (np.inf if density else 1 + 1e-6)))
    ).any():
        rule = "density at its action is above 0" if density else "probability of its action is in (0, 1]"
        error = sheets.error(wrong.argmax(), name, f", but the logger's {rule}.")
        if named:
            raise error
        notes.warn(f"{error} The column is not used.")
        return None
    if (lost := steps & np.isnan(values)).any():
        problem = f" ({lost.sum():,} such rows). Importance sampling needs every propensity, so none is used."
        notes.warn(str(sheets.error(lost.argmax(), name, problem)))
        return None
    return values.astype(np.float32)
