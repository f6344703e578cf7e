"""Gives each column of a table its role, from the settings and the header. `assign_roles` has the rules in order."""

import re

import numpy as np

from hvd_rl.config.reading import ColumnSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.allowed import find_allowed_columns, next_allowed_columns, unreadable_mask
from hvd_rl.datasets.schema.end_rules import keeps_boundary_rows
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.fitting import (
    advice_for_feature,
    advice_for_reward,
    fits,
    holds_propensities,
    is_negated_flag,
)
from hvd_rl.datasets.schema.roles import (
    END_FLAGS,
    SETTING_OF,
    Roles,
    given_names,
    require_one_setting,
    setting_evidence,
)
from hvd_rl.datasets.schema.usual_names import Container, Match, best_matches, further_matches, usual_names
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.column_names import list_name, name_key
from hvd_rl.datasets.tables.combining import ExpectedNames
from hvd_rl.datasets.tables.margins import is_index_column
from hvd_rl.datasets.tables.table import Sheets, Table, as_text
from hvd_rl.datasets.tables.times import looks_like_time
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import TaskSpec

# The roles that a name is enough for, in the order in which they choose among the columns.
_ROLES_BY_NAME = (
    Role.EPISODE,
    Role.STEP,
    Role.TIME,
    Role.ACTION,
    Role.REWARD,
    *END_FLAGS,
    Role.PROPENSITY,
)
_ROLES_BY_SETTING = (*_ROLES_BY_NAME, Role.COST)
# Those whose further names count if the values fit. A goes-on flag may depend on the marks before it.
_ROLES_BY_FIT = (
    Role.EPISODE,
    Role.STEP,
    Role.TIME,
    Role.ACTION,
    Role.REWARD,
    Role.TERMINATED,
    Role.TRUNCATED,
    Role.DONE,
    Role.EPISODE_START,
    Role.STEP_TYPE,
    Role.NEXT_STEP_TYPE,
    Role.CONTINUES,
)


def assign_roles(
    sheets: Sheets,
    settings: ColumnSettings,
    policy_features: list[str],
    notes: Notes,
    *,
    expect_masks: bool = False,
    is_log: bool = True,
    strict: bool = True,
) -> Roles:
    """Returns every column's first role. Each rule takes its columns from those that the rules above left free.

    A feature may still lose that role for its values, in step 4 of `infer_schema`.

    `policy_features` are those of a trained policy, and take the place of `settings.features`.
    Only a table that `is_log` has to have actions and rewards. Only a `strict` reading knows the further names.
    """
    rules = _Rules(sheets, settings, notes, strict)
    rules.follow_settings(policy_features)
    rules.find_action_elements()
    rules.match_usual_names()
    if strict:
        rules.match_further_names()
    if is_log:
        rules.require_action_and_reward()
        rules.find_propensities()
    rules.find_allowed_actions(expect_masks)
    rules.find_clock()
    rules.choose_between_step_and_time()
    rules.find_successors()
    rules.take_rest_as_features()
    rules.pair_successors()
    rules.leave_rest_unused()
    return rules.roles


class _Rules:
    """The rules of `assign_roles`, and the state that they share."""

    def __init__(self, sheets: Sheets, settings: ColumnSettings, notes: Notes, strict: bool) -> None:
        self.strict = strict
        self.sheets = sheets
        self.table = sheets.first
        self.settings = settings
        self.notes = notes
        self.roles = Roles()
        self.free = list(self.table.names)
        self.features_are_chosen = False
        self.known_before = expand(self.table, settings.known_before, "known_before")
        self.given_successors: list[str] = []
        self.successors_by_key: dict[str, str] = {}  # by the `name_key` of the column that they follow

    def take(self, role: Role, names: list[str], evidence: Evidence) -> None:
        self.roles.assign(role, names, evidence)
        taken = set(names)
        self.free = [name for name in self.free if name not in taken]

    def follow_settings(self, policy_features: list[str]) -> None:
        """A column that `dataset.columns` names has that role, and so has a trained policy's feature."""
        self._assign_given(Role.UNUSED)
        if policy_features:
            self.roles.assign(
                Role.FEATURE, policy_features, Evidence(Basis.POLICY, "a feature of the policy")
            )
        else:
            self._assign_given(Role.FEATURE)
        self.features_are_chosen = bool(policy_features) or self.settings.features is not None
        self._assign_given(Role.ACTION)
        self._assign_given(Role.ALLOWED)
        self.given_successors = expand(self.table, self.settings.next_features or [], "next_features")
        require_one_setting(self.settings)
        for role in _ROLES_BY_SETTING:
            if role is Role.ACTION:  # It alone may be several columns.
                continue
            for name in given_names(self.settings, role):
                self.roles.assign(
                    role, [_spelling(self.table, name, SETTING_OF[role])], setting_evidence(role)
                )

        named = [name for role in (*_ROLES_BY_SETTING, Role.ALLOWED) for name in self.roles.columns(role)]
        named += self.given_successors
        for name in named:
            if named.count(name) > 1:
                raise InputError(f"{self.table.file}: dataset.columns gives `{name}` two meanings.")
        taken = set(
            map(
                name_key, [*named, *self.known_before, *self.roles.features, *self.roles.columns(Role.UNUSED)]
            )
        )
        self.free = [name for name in self.free if name_key(name) not in taken]

    def _assign_given(self, role: Role) -> None:
        names = expand(self.table, given_names(self.settings, role), SETTING_OF[role])
        self.roles.assign(role, names, setting_evidence(role))

    def find_action_elements(self) -> None:
        """`action[0]` and `action[1]`, or `action_0` and `action_1`, are one action, unless a column is that alone."""
        whole_action = set(map(name_key, usual_names(Role.ACTION, Container.TABLE))) - {"action[0]"}
        if Role.ACTION in self.roles or whole_action & set(map(name_key, self.free)):
            return
        elements = [
            name for name in self.free if re.fullmatch(r"actions?(\[\d+\])+|action\d+", name_key(name))
        ]
        self.take(Role.ACTION, elements, Evidence(Basis.USUAL_NAME, "action[N]"))

    def match_usual_names(self) -> None:
        """A role that no setting names goes to the column with its most usual name."""
        for role in _ROLES_BY_NAME:
            if self.roles.is_settled(role):
                continue
            match = self._only_match(role)
            if match and (role is not Role.PROPENSITY or self._holds_probabilities(match.name)):
                self.take(role, [match.name], match.evidence)

    def match_further_names(self) -> None:
        """A name such as `is_first` or `not_done` gives its role to a column whose values fit."""
        for role in _ROLES_BY_FIT:
            if self.roles.is_settled(role):
                continue
            if role is Role.NEXT_STEP_TYPE and Role.STEP_TYPE not in self.roles:
                continue
            matches = further_matches(role, self.free, Container.TABLE)
            if match := next((match for match in matches if self._fits(role, match.name)), None):
                self.take(role, [match.name], match.evidence)

    def _fits(self, role: Role, name: str) -> bool:
        if role in (Role.EPISODE, Role.ACTION):
            return True
        values, is_text = numbers(self.sheets, name)
        if role is Role.TIME:  # A `month` of numbers or of names is a feature.
            is_categorical = name in expand(self.table, self.settings.categorical, "categorical")
            return bool(is_text.all()) and not is_categorical and looks_like_time(self._first_cell(name))
        if is_text.any() or not fits(role, values):
            return False
        if role is Role.CONTINUES:  # Otherwise `adopt_goes_on_flag` decides, once the rows are in order.
            return is_negated_flag(name) or keeps_boundary_rows(self.roles)
        if role in (Role.EPISODE_START, Role.DONE) and Role.EPISODE in self.roles:
            ids, _ = self.sheets.distinct(self.roles[Role.EPISODE])
            return bool(np.count_nonzero(values == 1) <= len(ids))
        return True

    def find_propensities(self) -> None:
        """A column such as `probability` holds the propensities if the actions bear that out."""
        if Role.PROPENSITY in self.roles or not self.strict:
            return
        file = self.table.file
        for name, _ in best_matches(Role.PROPENSITY, self.free, Container.TABLE):
            if not self.features_are_chosen and not np.isnan(numbers(self.sheets, name).values).all():
                self.notes.doubt(
                    f"{file}: `{name}` is named like a propensity, but holds no probabilities from 0 to 1. Write "
                    f"them so, or leave it out with dataset.columns.ignore=[{name}]. {advice_for_feature(name)}"
                )
        for match in further_matches(Role.PROPENSITY, self.free, Container.TABLE):
            values, is_text = numbers(self.sheets, match.name)
            if is_text.any() or np.isnan(values).all():
                continue
            actions = None if self._has_quantities() else self.sheets.distinct(self.roles[Role.ACTION])[1]
            if holds_propensities(match.name, values, actions, str(file), self.notes):
                self.take(Role.PROPENSITY, [match.name], match.evidence)
                return

    def _only_match(self, role: Role) -> Match | None:
        file = self.table.file
        matches = best_matches(role, self.free, Container.TABLE)
        if not matches:
            return None
        if len(matches) > 1:
            setting = "terminated" if role is Role.DONE else SETTING_OF[role]
            raise InputError(
                f"{file}: both `{matches[0].name}` and `{matches[1].name}` could be the {role} column. "
                f"Rename one, or choose with dataset.columns.{setting}."
            )
        if matches[0].name.endswith("[0]") and self.table.has(f"{role}[1]"):
            raise InputError(f"{file}: `{role}` holds several values per row; there must be one.")
        return matches[0]

    def _holds_probabilities(self, name: str) -> bool:
        """Returns False for a score from 0 to 100, which is a feature.

        Values above 1 count only with continuous actions, where they are densities.
        """
        actions = self.roles.columns(Role.ACTION)
        values, is_text = numbers(self.sheets, name)
        if is_text.any() or np.isnan(values).all() or (values < 0).any() or not actions:
            return False
        return not (values > 1.01).any() or self._has_quantities()

    def _has_quantities(self) -> bool:
        actions = self.roles.columns(Role.ACTION)
        return len(actions) > 1 or bool((numbers(self.sheets, actions[0]).values % 1 > 0).any())

    def require_action_and_reward(self) -> None:
        columns = f"its columns are {listing(filter(None, self.table.names), 30)}"
        if Role.ACTION not in self.roles:
            raise InputError(
                f"{self.table.file}: has no `action` column; {columns}. Name it with dataset.columns.action."
            )
        if not self.roles.payoff:
            raise InputError(
                f"{self.table.file}: has no `reward` column; {columns}. {advice_for_reward(self.free)}"
            )

    def find_allowed_actions(self, expect_masks: bool) -> None:
        """A column such as `allowed` holds the legal actions if its cells list some. So does its `next_` twin."""
        actions = self.roles.columns(Role.ACTION)
        if Role.ALLOWED not in self.roles and len(actions) == 1:
            allowed = find_allowed_columns(
                self.sheets,
                self.free,
                lambda: self.sheets.distinct(actions[0])[0],
                expected=expect_masks,
                strict=self.strict,
            )
            if allowed:
                self.take(Role.ALLOWED, allowed.names, allowed.evidence)
            elif self.strict and (doubt := unreadable_mask(self.sheets, self.free)):
                self.notes.doubt(doubt)
        if Role.ALLOWED in self.roles:
            name = self.roles[Role.ALLOWED]
            prefix = self.settings.next_prefix
            evidence = Evidence(Basis.USUAL_NAME, prefix + list_name(name))
            self.take(
                Role.NEXT_ALLOWED, next_allowed_columns(self.table, name, prefix, self.strict), evidence
            )

    def find_clock(self) -> None:
        """Beside `date`, a column `time` that holds times of day is the other half of the timestamp."""
        if name_key(self.roles.column(Role.TIME) or "") != "date":
            return
        name = next((name for name in self.free if name_key(name) == "time"), None)
        if name and ":" in self._first_cell(name) and looks_like_time(self._first_cell(name)):
            self.take(Role.CLOCK, [name], Evidence(Basis.VALUES, "it holds times of day, beside a date"))

    def _first_cell(self, name: str) -> str:
        return self.table.column(name)[0].as_py()

    def choose_between_step_and_time(self) -> None:
        """Steps order the rows rather than times, unless only the time column was named. Neither is a feature."""
        if self.settings.time and not self.settings.step:
            self.roles.leave_out(Role.STEP, self.roles.columns(Role.STEP), setting_evidence(Role.TIME))

    def find_successors(self) -> None:
        """A column such as `next_x` or `x_next` is never a feature, since the policy would see the future."""
        for name in self.free:
            key = _predecessor_key(self.table, name, self.settings.next_prefix)
            if key is not None:
                self.successors_by_key[key] = name
        # This role is provisional. It stays only with those that `pair_successors` finds no feature for.
        evidence = Evidence(Basis.LEFT_OVER, "it is named like a successor, but of no feature")
        self.take(Role.UNUSED, list(self.successors_by_key.values()), evidence)

    def take_rest_as_features(self) -> None:
        """Unless the features were chosen, every column that is still free is one, except for a saved index."""
        file = self.table.file
        if not self.features_are_chosen:
            indexes = [name for name in self.free if is_index_column(self.table, name)]
            self._check_unnamed_values(indexes)
            self.take(
                Role.UNUSED, indexes, Evidence(Basis.VALUES, "it has no name, or only numbers the rows")
            )
            left_over = {*self.free, *self.known_before}
            features = [name for name in self.table.names if name in left_over]
            self.take(Role.FEATURE, features, Evidence(Basis.LEFT_OVER, "it has no other role"))
            self._check_unpaired_successors()
        if Role.FEATURE not in self.roles:
            raise InputError(
                f"{file}: has no column left for the observation's features. For a bandit without context, "
                "add a column that holds 1 in every row."
            )

    def _check_unnamed_values(self, indexes: list[str]) -> None:
        """A first column without a name is a saved index, and one that is mostly empty holds remarks."""
        for key in dict.fromkeys(map(name_key, indexes)):
            for position in self.table.positions[key]:
                column = as_text(self.table.columns[position])
                cells = column.unique().to_pylist()
                if not any(cells) or all(cell.isdecimal() for cell in cells):
                    continue
                problem = f"{self.table.file}: column {position + 1} has no name"
                if position and "" not in cells:
                    self.notes.doubt(f"{problem}. Name it in the header, or delete it.")
                else:
                    self.notes.warn(f"{problem}, and is left out.")

    def _check_unpaired_successors(self) -> None:
        """`next_action` plainly holds the future. `next_payment`, with no `payment` beside it, may not."""
        for key, name in self.successors_by_key.items():
            if not self.table.has(key) and not list_name(key).startswith(("action", "reward")):
                name = list_name(name)
                self.notes.doubt(
                    f"{self.table.file}: `{name}` is named like a successor, but of no column. If it is known only "
                    f"after the action, set dataset.columns.ignore=[{name}]. {advice_for_feature(name)}"
                )

    def pair_successors(self) -> None:
        """A feature's successor is the one that `next_features` lists for it, or else the one named after it."""
        features = self.roles.features
        if self.given_successors and len(self.given_successors) != len(features):
            raise InputError(
                f"{self.table.file}: dataset.columns.next_features names {len(self.given_successors)} columns, "
                f"and needs one for each of the features {listing(features)}."
            )
        for feature in features:
            if successor := self.successors_by_key.get(name_key(feature)):
                self.roles.pair(
                    feature, successor, Evidence(Basis.USUAL_NAME, self.settings.next_prefix + feature)
                )
        for feature, successor in zip(features, self.given_successors, strict=False):
            self.roles.pair(feature, successor, setting_evidence(Role.NEXT_FEATURE))

    def leave_rest_unused(self) -> None:
        """Where the features were chosen, the other columns are not read."""
        self.roles.spare = [
            name
            for name in self.free
            if len(self.table.positions[name_key(name)]) == 1
            and not is_index_column(self.table, name)
            and all(table.has(name) for table in self.sheets.tables)
        ]
        self.take(Role.UNUSED, self.free, Evidence(Basis.LEFT_OVER, "it is not among the chosen features"))


def _predecessor_key(table: Table, name: str, prefix: str) -> str | None:
    """Returns the `name_key` of the column that this one is named as the successor of, if it is named so."""
    key = name_key(name)
    prefix_key = name_key(prefix)
    if name.casefold().startswith(prefix.casefold()):
        return key.removeprefix(prefix_key)
    # Looser spellings (`nextX`, `x_next`, `new_obs`) count only if the table has the other column.
    candidates = [key.removeprefix(prefix_key).lstrip(".")] if prefix_key else []
    if prefix == "next_":
        candidates += [key.replace("next", "", 1).strip("."), re.sub("^new(?=obs|state)", "", key)]
    return next((other for other in candidates if other and other != key and table.has(other)), None)


def expand(table: Table, names: list[str], setting: str) -> list[str]:
    """Returns the columns that a setting names, as the table spells them.

    The name of a list or a record stands for all its elements. Raises `InputError` for a name that fits nothing.
    """
    columns: list[str] = []
    for name in names:
        elements = []
        if not table.has(name):
            prefixes = (f"{name_key(name)}[", f"{name_key(name)}.")
            elements = [column for column in table.names if name_key(column).startswith(prefixes)]
        columns += elements or [_spelling(table, name, setting)]
    return list(dict.fromkeys(columns))


def _spelling(table: Table, name: str, setting: str) -> str:
    if not table.has(name):
        raise InputError(f"{table.no_such_column(name)} (dataset.columns.{setting})")
    return name if name in table.names else table.names[table.positions[name_key(name)][0]]


def expected_names(settings: ColumnSettings, task: TaskSpec | None) -> ExpectedNames:
    """Returns the names that the parser should look out for, before any column has a role."""

    def possible_keys(role: Role) -> set[str]:
        given = given_names(settings, role) or (
            given_names(settings, Role.COST) if role is Role.REWARD else []
        )
        return set(map(name_key, given or usual_names(role, Container.TABLE)))

    given = [name for role in Role for name in given_names(settings, role)]
    given += settings.categorical + settings.known_before
    usual = [name for role in _ROLES_BY_NAME for name in usual_names(role, Container.TABLE)]
    policy_features = [feature.name for feature in task.observation.features] if task else []
    return ExpectedNames(
        header=set(map(name_key, given + usual)),
        named=set(map(name_key, given)),
        features=set(map(name_key, policy_features or given_names(settings, Role.FEATURE))),
        ignored=set(map(name_key, settings.ignore)),
        actions=possible_keys(Role.ACTION),
        rewards=possible_keys(Role.REWARD),
        essential={key for role in _ROLES_BY_NAME for key in possible_keys(role)},
    )
