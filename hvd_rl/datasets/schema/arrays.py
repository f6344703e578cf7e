"""The schema of an npz or HDF5 file whose arrays have a row per step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.end_rules import marks_end
from hvd_rl.datasets.schema.evidence import (
    Basis,
    ColumnRole,
    Ending,
    Evidence,
    Finding,
    Grouping,
    Layout,
    Ordering,
    Role,
    SchemaReport,
)
from hvd_rl.datasets.schema.fitting import advice_for_reward, fits, holds_propensities, is_negated_flag
from hvd_rl.datasets.schema.roles import (
    BOUNDARY_MARKS,
    END_FLAGS,
    SETTING_OF,
    Roles,
    given_names,
    require_one_setting,
    setting_evidence,
)
from hvd_rl.datasets.schema.usual_names import Container, Match, best_matches, further_matches, usual_names
from hvd_rl.datasets.tables.column_names import name_key

END_MARKS = (*END_FLAGS, *BOUNDARY_MARKS, Role.EPISODE, Role.STEP)
_REQUIRED = (Role.FEATURE, Role.ACTION, Role.REWARD)
# In the order in which they choose. Whether a `discount` is a flag depends on the marks before it.
_OPTIONAL = (
    Role.TERMINATED,
    Role.TRUNCATED,
    Role.DONE,
    *BOUNDARY_MARKS,
    Role.NEXT_STEP_TYPE,
    Role.EPISODE,
    Role.STEP,
    Role.CONTINUES,
    Role.ALLOWED,
    Role.PROPENSITY,
)
_IN_ORDER = Finding(Ordering.FILE_ORDER, Evidence(Basis.LAYOUT, "arrays hold their steps in order"))


@dataclass(frozen=True)
class ArrayFile:
    """The named arrays of an npz or HDF5 file."""

    path: Path
    keys: list[str]
    load: Callable[[str], Any]  # returns the array of a key, or the dict of arrays under it
    # Reads no values, and returns None unless the key holds an array of numbers.
    shape: Callable[[str], tuple[int, ...] | None]

    def numbers(self, key: str, count: int) -> np.ndarray | None:
        """Returns the array as floats if it has one number for each of `count` rows."""
        if not count or self.shape(key) not in ((count,), (count, 1)):
            return None
        return np.asarray(self.load(key)[0:count], float).reshape(count)


def array_report(
    keys: list[str], roles: Roles, ending: Finding[Ending], layout: Finding[Layout]
) -> SchemaReport:
    position = {key: index for index, key in enumerate(keys)}
    columns = sorted(roles.all_columns(), key=lambda column: position[column.name.split("/")[0]])
    if ending.answer is Ending.ONE_STEP:
        episodes = Finding(Grouping.ONE_STEP, ending.evidence)
    elif Role.EPISODE in roles:
        episodes = roles.finding(Grouping.EPISODE_COLUMN, Role.EPISODE)
    elif roles.has_any(*END_FLAGS, *BOUNDARY_MARKS):
        episodes = roles.finding(Grouping.FLAGS, *END_FLAGS, *BOUNDARY_MARKS)
    elif Role.STEP in roles:
        episodes = roles.finding(Grouping.RESTARTS, Role.STEP)
    else:
        episodes = Finding(Grouping.UNMARKED, Evidence(Basis.ASSUMED, "no array marks the episodes"))
    return SchemaReport(tuple(columns), episodes, _IN_ORDER, ending, layout=layout)


def assign_array_roles(arrays: ArrayFile, settings: ReadingSettings, notes: Notes) -> Roles:
    """Returns each array's role. As in a table, a setting goes before a usual name, and that before a further one.

    Unlike a table's columns, arrays that are left over are not read.
    """
    rules = _Rules(arrays, settings, notes)
    rules.follow_settings()
    for role in _REQUIRED:
        rules.match_names(role)
        rules.require(role)
    for role in _OPTIONAL:
        rules.match_names(role)
    rules.pair_next_observations()

    roles = rules.roles
    says_how = (
        settings.one_step or settings.time_limit_steps or settings.episode_end or settings.consecutive_rows
    )
    if not roles.has_any(*END_MARKS) and not says_how:
        raise Unreadable(
            f"has no `terminals`, `dones` or `episode_starts`; its keys are {listing(arrays.keys)}. Name the one "
            "that marks the episodes with dataset.columns.episode, dataset.columns.terminated, or "
            "dataset.columns.continues if it is 0 at the end. If each file is an episode, set dataset.episode_end "
            "to terminated or truncated, and if each row is, dataset.one_step=true."
        )
    if Role.TERMINATED in roles and Role.TRUNCATED in roles and not settings.strict:
        redundant = Evidence(Basis.LEFT_OVER, "both kinds of end have flags of their own")
        for role in (Role.DONE, Role.EPISODE_START):
            roles.leave_out(role, roles.columns(role), redundant)
    return roles


def layout_report(
    layout: str, arrays: Mapping[str, Role], grouping: Grouping, ending: Ending
) -> SchemaReport:
    """Returns the report of a library's own layout, which fixes what each array means."""
    evidence = Evidence(Basis.LAYOUT, f"fixed by the layout of {layout}")
    columns = tuple(ColumnRole(name, role, evidence) for name, role in arrays.items())
    return SchemaReport(columns, Finding(grouping, evidence), _IN_ORDER, Finding(ending, evidence))


class _Rules:
    """The rules of `assign_array_roles`, and the state that they share."""

    def __init__(self, arrays: ArrayFile, settings: ReadingSettings, notes: Notes) -> None:
        self.arrays = arrays
        self.settings = settings
        self.notes = notes
        self.roles = Roles()
        self.roles.assign(
            Role.UNUSED, arrays.keys, Evidence(Basis.LEFT_OVER, "only arrays with a role are read")
        )
        self.free = list(arrays.keys)

    def take(self, role: Role, keys: list[str], evidence: Evidence) -> None:
        self.roles.assign(role, keys, evidence)
        if self.settings.strict:
            self.free = [key for key in self.free if key not in keys]

    def follow_settings(self) -> None:
        columns = self.settings.columns
        require_one_setting(columns)
        if self.settings.strict:
            ignored = [key for name in columns.ignore if (key := self._key_called(name)) in self.free]
            self.take(Role.UNUSED, ignored, setting_evidence(Role.UNUSED))
        for role in (*_REQUIRED, Role.COST, *_OPTIONAL):
            given = given_names(columns, role)
            if not given or (role in (Role.ALLOWED, Role.STEP) and not self.settings.strict):
                continue
            absent = [name for name in given if self._key_called(name) is None]
            if absent:
                self.notes.doubt(
                    f"{self.arrays.path}: has no `{absent[0]}` (dataset.columns.{SETTING_OF[role]}); its keys are "
                    f"{listing(self.arrays.keys)}."
                )
            else:
                self.take(role, [self._key_called(name) or name for name in given], setting_evidence(role))

    def _key_called(self, name: str) -> str | None:
        """Returns the key with this name: as it is spelled, else in lower case, else in any letter case."""
        keys = self.arrays.keys
        for spelling in (name, name.lower()):
            if spelling in keys:
                return spelling
        if self.settings.strict and name.split("/")[0] in keys and self.arrays.shape(name):
            return name
        return next((key for key in reversed(keys) if key.lower() == name.lower()), None)

    def match_names(self, role: Role) -> None:
        if self.roles.is_settled(role) or (role is Role.NEXT_STEP_TYPE and Role.STEP_TYPE not in self.roles):
            return
        matches = best_matches(role, self.free, Container.ARRAYS)
        if role is Role.TERMINATED and self.settings.strict and "terminated" in self.free:
            matches = [Match("terminated", "terminated")]  # Beside it, `terminals` marks every end.
        if matches:
            exact = next((match for match in matches if match.name == match.usual_name), matches[-1])
            self.take(role, [exact.name], exact.evidence)
        elif self.settings.strict:
            matches = further_matches(role, self.free, Container.ARRAYS)
            if match := next((match for match in matches if self._fits(role, match.name)), None):
                self.take(role, [match.name], match.evidence)

    def require(self, role: Role) -> None:
        if self.roles.is_settled(role):
            return
        advice = f"Name the right one with dataset.columns.{SETTING_OF[role]}."
        raise Unreadable(
            f"has no `{usual_names(role, Container.ARRAYS)[0]}`; its keys are {listing(self.arrays.keys)}. "
            + (advice_for_reward(self.free) if role is Role.REWARD else advice)
        )

    def _numbers(self, key: str) -> np.ndarray | None:
        shape = self.arrays.shape(self.roles[Role.ACTION])
        return self.arrays.numbers(key, shape[0] if shape else 0)

    def _fits(self, role: Role, key: str) -> bool:
        if role in _REQUIRED:
            return True
        if role is Role.ALLOWED:
            shape = self.arrays.shape(key) or ()
            return "action" in key.lower() or (len(shape) == 2 and shape[1] > 1)
        values = self._numbers(key)
        if values is None or not fits(role, values):
            return False
        if role is Role.STEP:
            return bool(2 * np.count_nonzero(np.diff(values) > 0) >= len(values))
        if role is Role.PROPENSITY:
            actions = self._numbers(self.roles[Role.ACTION])
            choices = actions if actions is not None and fits(Role.STEP, actions) else None
            return holds_propensities(key, values, choices, str(self.arrays.path), self.notes)
        return (
            role is not Role.CONTINUES or is_negated_flag(key) or self._is_zero_only_at_ends(key, values == 0)
        )

    def _is_zero_only_at_ends(self, key: str, zeros: np.ndarray) -> bool:
        """Tells a goes-on flag from a mask of padding, and from one of the steps that reached a goal."""
        ended = np.zeros_like(zeros)
        for role in (Role.TERMINATED, Role.DONE):
            if role in self.roles and (values := self._numbers(self.roles[role])) is not None:
                ended |= marks_end(role, values)
        if self.roles.has_any(Role.TERMINATED, Role.DONE):
            return bool(zeros.any() and (ended | np.roll(ended, -1))[zeros].all())
        return "mask" not in key.lower() or bool(
            zeros.any() and (zeros[1:] & zeros[:-1]).sum() < zeros.sum() / 2
        )

    def pair_next_observations(self) -> None:
        """Pairs the observation's arrays with those of the same names after a prefix, if each has one."""
        keys = self.arrays.keys
        features = self.roles.features
        spelled = {key.lower(): key for key in keys} | {key: key for key in keys}
        for prefix in (self.settings.columns.next_prefix, "next_"):
            if all(prefix + name in spelled for name in features):
                for name in features:
                    self.roles.pair(name, spelled[prefix + name], Evidence(Basis.USUAL_NAME, prefix + name))
                return
        if not self.settings.strict or len(features) > 1:
            return
        stems = [name_key(features[0]), *usual_names(Role.FEATURE, Container.ARRAYS)]
        names = [name for stem in stems for name in (f"next{stem}", f"{stem}next", f"new{stem}")]
        shape = self.arrays.shape(features[0])
        for key in self.free:
            if name_key(key) in names and shape and self.arrays.shape(key) == shape:
                self.roles.pair(features[0], key, Evidence(Basis.USUAL_NAME, key))
                return
