"""Makes a policy's inputs from the rows of a table, in a file or in memory."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.config.frames import arrow_table
from hvd_rl.config.reading import ColumnSettings
from hvd_rl.datasets.guards import listing, reading
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.allowed import find_allowed_columns
from hvd_rl.datasets.schema.columns import expand
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.roles import given_names
from hvd_rl.datasets.tables.actions import NO_ACTION
from hvd_rl.datasets.tables.cells import MISSING
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.features import encode, missing_features, spec_of
from hvd_rl.datasets.tables.masks import CellLists, read_masks
from hvd_rl.datasets.tables.nested import from_arrow, with_vectors_spread
from hvd_rl.datasets.tables.table import Sheets, Table
from hvd_rl.errors import InputError
from hvd_rl.serving.feature_checks import FeatureChecks
from hvd_rl.serving.waivers import MASK_OPTIONAL
from hvd_rl.specs.spaces import Feature, TaskSpec

IN_MEMORY = Path("the table")


class TableInputs(NamedTuple):
    """What a policy needs to act on each row."""

    observations: np.ndarray  # [rows, width] float32
    mask: np.ndarray | None  # [rows, actions]; None allows every action


class TableReader:
    """Reads tables for one policy, and refuses what it would have to guess. `trained` describes the policy's log."""

    def __init__(
        self,
        task: TaskSpec,
        trained: ColumnSettings,
        checks: FeatureChecks,
        *,
        mask_optional: bool = False,
        log_columns: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.task = task
        self.trained = trained
        # The log's names for its `action` and its `propensity`, where they are known.
        given = {role.value: given_names(trained, role) for role in (Role.ACTION, Role.PROPENSITY)}
        self.log_columns = log_columns or given
        self._checks = checks
        self._mask_optional = mask_optional

    def of_table(self, table: Table, given: ColumnSettings, notes: Notes) -> TableInputs:
        """Returns the inputs in a parsed file, which `given` describes."""
        sheets = Sheets([table])
        if self.task.observation.features:
            columns = self.feature_columns(table, given)
            observations = self._observations(sheets, columns, notes)
        else:
            columns = expand(table, given.features or [], "features")
            observations = self._env_observations(sheets, columns, notes)
        return TableInputs(observations, self._mask(sheets, given, columns, notes))

    def of_frame(self, frame: Any, warn: Callable[[str], None], *, masks: bool) -> TableInputs:
        """Returns the inputs in a DataFrame or the like. Its column of allowed actions is read only with `masks`."""
        notes = Notes()
        given = ColumnSettings()
        with reading(IN_MEMORY):
            table = with_vectors_spread(from_arrow(IN_MEMORY, arrow_table(frame)))
            sheets = Sheets([table])
            columns = self.feature_columns(table, given)
            observations = self._observations(sheets, columns, notes)
            mask = self._mask(sheets, given, columns, notes) if masks and len(table) else None
        for warning in notes.warnings:
            warn(warning)
        return TableInputs(observations, mask)

    # Features

    def feature_columns(self, table: Table, given: ColumnSettings) -> list[str]:
        """Returns the column of each of the policy's features.

        A column in `given.features` that has a feature's name is that feature. The others stand, in order, for
        the features that are left.
        """
        names = [feature.name for feature in self.task.observation.features]
        if not given.features:
            _require_columns(table, names)
            return names
        listed = expand(table, given.features, "features")
        if len(listed) != len(names):
            raise InputError(
                f"{table.file}: columns.features names {len(listed):,} columns, and the policy has "
                f"{len(names):,} features. Name a column for each, in order: {listing(names, 30)}."
            )
        name_keys = set(map(name_key, names))
        listed_keys = set(map(name_key, listed))
        renamed = iter(column for column in listed if name_key(column) not in name_keys)
        return [name if name_key(name) in listed_keys else next(renamed, name) for name in names]

    def _observations(self, sheets: Sheets, columns: list[str], notes: Notes) -> np.ndarray:
        features = self.task.observation.features
        observations = encode(sheets, features, columns, notes)
        unseen = missing_features(observations, features)
        for index in np.flatnonzero(unseen.any(axis=0)):
            if features[index].categories:
                unseen[:, index] &= ~sheets.among(columns[index], MISSING)
            else:
                unseen[:, index] = False
        if fault := self._checks.first_fault(observations, unseen):
            raise sheets.error(fault.row, columns[fault.feature], fault.problem)
        return observations

    def _env_observations(self, sheets: Sheets, columns: list[str], notes: Notes) -> np.ndarray:
        """Returns an env's observation vectors, from the columns that the user named for their elements."""
        spec = self.task.observation
        field, *other_fields = spec.fields
        features = tuple(map(Feature, columns))
        if other_fields or field.path or field.shape != spec_of(features).fields[0].shape:
            raise InputError(
                f"The policy takes {spec.describe()}, and was not trained on a table. "
                "For a vector, name a column for each element, in order: columns.features=[first,second]."
            )
        observations = encode(sheets, features, columns, notes)
        missing = missing_features(observations, features)
        if missing.any():
            row, index = np.argwhere(missing)[0]
            raise sheets.error(row, columns[index], ", and a policy from an env needs every value.")
        if self._checks.features and (fault := self._checks.first_fault(observations)):
            raise sheets.error(fault.row, columns[fault.feature], fault.problem)
        return observations

    # Allowed actions

    def _mask(
        self, sheets: Sheets, given: ColumnSettings, feature_columns: list[str], notes: Notes
    ) -> np.ndarray | None:
        """Returns the actions that each row allows, or None if the table does not say and need not."""
        file = sheets.first.file
        action = self.task.action
        if not action.discrete:
            if given.allowed:
                raise InputError(f"{file}: columns.allowed lists actions, but the policy's are not discrete.")
            if self.task.masked and not self._mask_optional:
                raise InputError(
                    f"{file}: the policy was trained with masks, which a table can state only for Discrete actions. "
                    f"Pass them to `act` as mask=. If every action is allowed, {MASK_OPTIONAL}."
                )
            return None

        name_in_log = self.trained.allowed or self.task.allowed_column
        names = self._allowed_columns(sheets, given, name_in_log, feature_columns)
        if not names:
            if self.task.masked and not self._mask_optional:
                renaming = "rename it" if file == IN_MEMORY else "give that as columns.allowed=NAME"
                raise InputError(
                    f"{file}: has no column `{name_in_log or 'allowed'}`, and in the policy's training each row "
                    f"said which actions it allowed. If the column has another name, {renaming}. If every action "
                    f"is allowed, {MASK_OPTIONAL}."
                )
            return None

        self._require_listed_actions(sheets, names)
        mask = read_masks(sheets, names, action, notes)
        allows_none = np.asarray(~mask.any(axis=1))
        if allows_none.any():
            raise self._allows_none(sheets, allows_none, names[0])
        return mask

    def _allowed_columns(
        self, sheets: Sheets, given: ColumnSettings, name_in_log: str, feature_columns: list[str]
    ) -> list[str]:
        """Returns the column that the user names, else the one that the log had, else one with a usual name."""
        table = sheets.first
        if given.allowed:
            return expand(table, [given.allowed], "allowed")
        if name_in_log and name_key(name_in_log) in {name_key(name).split("[")[0] for name in table.names}:
            return expand(table, [name_in_log], "allowed")
        taken = set(map(name_key, [*given.ignore, *feature_columns]))
        free = [name for name in table.names if name_key(name) not in taken]
        action = self.task.action
        named = find_allowed_columns(sheets, free, lambda: action.names, expected=True)
        if named is None:
            return []
        if self.task.masked:
            return named.names
        if shown := find_allowed_columns(sheets, free, lambda: action.names, expected=False):
            return shown.names
        # Rows that allow one action each are no evidence in a log, but a batch may have only such rows.
        entries = CellLists(sheets, named.names, action.names).entries
        return named.names if entries and set(entries) <= set(action.labels) else []

    def _require_listed_actions(self, sheets: Sheets, names: Sequence[str]) -> None:
        """Raises `InputError` for an empty list, and for a blank cell unless masks are optional."""
        cells = CellLists(sheets, names, self.task.action.names)
        is_empty = np.array([not entries for entries in cells.lists])[cells.list_of_row]
        # A list that was spread over columns leaves only blanks if it was empty.
        were_lists = names[0].endswith("[0]")
        is_blank = is_empty & sheets.among(names[0], NO_ACTION) & (not were_lists)
        if (is_empty & ~is_blank).any():
            raise self._allows_none(sheets, is_empty & ~is_blank, names[0])
        if is_blank.any() and not self._mask_optional:
            problem = (
                f" ({is_blank.sum():,} such rows). List the actions that the row allows. If a blank allows "
                f"every action, {MASK_OPTIONAL}."
            )
            raise sheets.error(is_blank.argmax(), names[0], problem)

    def _allows_none(self, sheets: Sheets, rows: np.ndarray, name: str) -> InputError:
        problem = (
            f", and allows none of the actions {listing(self.task.action.names)}. Leave out the rows that "
            f"have nothing to choose from ({rows.sum():,})."
        )
        return sheets.error(rows.argmax(), name, problem)


def _require_columns(table: Table, names: list[str]) -> None:
    """Raises `InputError` unless the table has a column of each name. Its place alone does not tell a column."""
    absent = [name for name in names if not table.has(name)]
    if not absent:
        return
    if table.file == IN_MEMORY:
        advice = "If it has another name, rename it."
    else:
        template = listing(("NAME" if name in absent else name for name in names), 30).replace(", ", ",")
        advice = f"If it has another name, give that as 'columns.features=[{template}]'."
    raise InputError(f"{table.no_such_column(absent[0])} The policy finds its features by name. {advice}")
