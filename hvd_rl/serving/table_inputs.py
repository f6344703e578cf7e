"""Makes a policy's inputs from the rows of a table, in a file or in memory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.config.frames import arrow_table
from hvd_rl.config.reading import ColumnSettings
from hvd_rl.datasets.guards import listing, reading
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.allowed import find_allowed_columns
from hvd_rl.datasets.schema.columns import expand
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.features import encode, first_elements, missing_features, note_missing, spec_of
from hvd_rl.datasets.tables.masks import read_masks
from hvd_rl.datasets.tables.nested import from_arrow, with_vectors_spread
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import Feature, TaskSpec

_IN_MEMORY = Path("the table")


class TableInputs(NamedTuple):
    """What a policy needs to act on each row."""

    observations: np.ndarray  # [rows, width] float32
    mask: np.ndarray | None  # [rows, actions]


def table_inputs(
    table: Table, task: TaskSpec, given: ColumnSettings, trained: ColumnSettings, notes: Notes
) -> TableInputs:
    """Returns the inputs in a parsed file. `given` describes this table, and `trained` the policy's log."""
    sheets = Sheets([table])
    features = task.observation.features or _features_of_env_policy(table, task, given)
    observations = encode(sheets, features, [feature.name for feature in features], notes)
    missing = missing_features(observations, features)
    if missing.any() and not task.observation.features:
        row, index = np.argwhere(missing)[0]
        raise sheets.error(row, features[index].name, ", and a policy from an env needs every value.")
    note_missing(table.file, missing, features, notes)
    return TableInputs(observations, _mask(sheets, task, given, trained, notes))


def frame_inputs(
    frame: Any, task: TaskSpec, trained: ColumnSettings, warn: Callable[[str], None], *, masks: bool
) -> TableInputs:
    """Returns the inputs in a DataFrame or the like. Its column of allowed actions is read only with `masks`."""
    notes = Notes()
    features = task.observation.features
    with reading(_IN_MEMORY):
        table = with_vectors_spread(from_arrow(_IN_MEMORY, arrow_table(frame)))
        absent = [feature.name for feature in features if not table.has(feature.name)]
        if absent:
            vectors = np.asarray(frame)
            if vectors.dtype.kind in "biuf" and vectors.shape[1:] == task.observation.fields[0].shape:
                warn(
                    f"The table has no {listing(absent)}, so its columns are taken as the observation, in order."
                )
                return TableInputs(vectors, None)
        sheets = Sheets([table])
        observations = encode(sheets, features, [feature.name for feature in features], notes)
        # The policy learned what it means that a nullable feature is missing.
        unexpected = missing_features(observations, features) & [not feature.nullable for feature in features]
        note_missing(table.file, unexpected, features, notes)
        mask = _mask(sheets, task, ColumnSettings(), trained, notes) if masks and len(table) else None
    for warning in notes.warnings:
        warn(warning)
    return TableInputs(observations, mask)


def far_features(features: Sequence[Feature], far: np.ndarray) -> list[str]:
    """Returns the numeric features that are `far` [rows, width] from the log's values in a tenth of the rows."""
    shares = far[:, first_elements(features)].sum(axis=0) / max(len(far), 1)
    return [
        feature.name
        for feature, share in zip(features, shares, strict=True)
        if share >= 0.1 and not feature.categories
    ]


def _features_of_env_policy(table: Table, task: TaskSpec, given: ColumnSettings) -> tuple[Feature, ...]:
    """Returns the columns that the user named for the elements of an env's observation vector."""
    field, *other_fields = task.observation.fields
    features = tuple(map(Feature, expand(table, given.features or [], "features")))
    if other_fields or field.path or field.shape != spec_of(features).fields[0].shape:
        raise InputError(
            f"The policy takes {task.observation.describe()}, and was not trained on a table. "
            "For a vector, name a column for each element, in order: columns.features=[first,second]."
        )
    return features


def _mask(
    sheets: Sheets, task: TaskSpec, given: ColumnSettings, trained: ColumnSettings, notes: Notes
) -> np.ndarray | None:
    """Returns the actions that each row allows, or None if the table does not say."""
    file = sheets.first.file
    action = task.action
    if not action.discrete:
        if given.allowed:
            raise InputError(f"{file}: columns.allowed lists actions, but the policy's are not discrete.")
        return None

    name_in_log = trained.allowed or task.allowed_column
    names = _allowed_columns(sheets, task, given, name_in_log)
    if not names:
        if task.masked:
            notes.warn(
                f"{file}: has no column `{name_in_log or 'allowed'}`, so any action may be chosen. "
                "In the policy's training, each row said which were allowed."
            )
        return None
    mask = read_masks(sheets, names, action, notes)
    allows_none = ~mask.any(axis=1)
    if allows_none.any():
        problem = f", and allows none of the actions {listing(action.names)}."
        raise sheets.error(allows_none.argmax(), names[0], problem)
    return mask


def _allowed_columns(sheets: Sheets, task: TaskSpec, given: ColumnSettings, name_in_log: str) -> list[str]:
    """Returns the column that the user names, else the one that the log had, else one with a usual name."""
    table = sheets.first
    if given.allowed:
        return expand(table, [given.allowed], "allowed")
    if name_in_log and name_key(name_in_log) in {name_key(name).split("[")[0] for name in table.names}:
        return expand(table, [name_in_log], "allowed")
    taken = set(map(name_key, [*given.ignore, *(feature.name for feature in task.observation.features)]))
    free = [name for name in table.names if name_key(name) not in taken]
    allowed = find_allowed_columns(sheets, free, lambda: task.action.names, expected=task.masked)
    return allowed.names if allowed else []
