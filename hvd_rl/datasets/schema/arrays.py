"""The schema of an npz or HDF5 file whose arrays have a row per step."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hvd_rl.config.reading import ColumnSettings, ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import (
    Basis,
    ColumnRole,
    Ending,
    Evidence,
    Finding,
    Grouping,
    Ordering,
    Role,
    SchemaReport,
)
from hvd_rl.datasets.schema.roles import END_FLAGS, SETTING_OF, Roles, given_names, setting_evidence
from hvd_rl.datasets.schema.usual_names import Container, best_matches, usual_names

_REQUIRED = (Role.FEATURE, Role.ACTION, Role.REWARD)
_END_MARKS = (*END_FLAGS, Role.EPISODE_START, Role.EPISODE)
_IN_ORDER = Finding(Ordering.FILE_ORDER, Evidence(Basis.LAYOUT, "arrays hold their steps in order"))


@dataclass(frozen=True)
class ArraySchema:
    """What each array means, and what the marks of the episodes' ends stand for."""

    keys: list[str]
    roles: Roles
    ending: Finding[Ending]

    def report(self) -> SchemaReport:
        position = {key: index for index, key in enumerate(self.keys)}
        columns = sorted(self.roles.all_columns(), key=lambda column: position[column.name])
        if Role.EPISODE in self.roles:
            episodes = self.roles.finding(Grouping.EPISODE_COLUMN, Role.EPISODE)
        else:
            episodes = self.roles.finding(Grouping.FLAGS, *_END_MARKS)
        return SchemaReport(tuple(columns), episodes, _IN_ORDER, self.ending)


def infer_array_schema(file: Path, keys: list[str], settings: ReadingSettings, notes: Notes) -> ArraySchema:
    """Returns the schema of the arrays with these keys. As in a table, a setting goes before a usual name.

    Unlike a table's columns, arrays that are left over are not read.
    """
    roles = Roles()
    roles.assign(Role.UNUSED, keys, Evidence(Basis.LEFT_OVER, "only arrays with a role are read"))
    for role in (*_REQUIRED, *_END_MARKS, Role.ALLOWED, Role.PROPENSITY):
        _assign(roles, role, file, keys, settings.columns, notes)
    if not roles.has_any(*_END_MARKS):
        raise Unreadable(
            f"has no `terminals`, `dones` or `episode_starts`; its keys are {listing(keys)}. Name the one that "
            "marks the episodes with dataset.columns.terminated or dataset.columns.episode."
        )
    if Role.TERMINATED in roles and Role.TRUNCATED in roles:
        redundant = Evidence(Basis.LEFT_OVER, "both kinds of end have flags of their own")
        for role in (Role.DONE, Role.EPISODE_START):
            roles.leave_out(role, roles.columns(role), redundant)
    _pair_next_observations(roles, keys, settings.columns.next_prefix)
    return ArraySchema(keys, roles, _ending(roles, settings.time_limit_steps))


def layout_report(
    layout: str, arrays: Mapping[str, Role], grouping: Grouping, ending: Ending
) -> SchemaReport:
    """Returns the report of a library's own layout, which fixes what each array means."""
    evidence = Evidence(Basis.LAYOUT, f"fixed by the layout of {layout}")
    columns = tuple(ColumnRole(name, role, evidence) for name, role in arrays.items())
    return SchemaReport(columns, Finding(grouping, evidence), _IN_ORDER, Finding(ending, evidence))


def _assign(
    roles: Roles, role: Role, file: Path, keys: list[str], settings: ColumnSettings, notes: Notes
) -> None:
    # dataset.columns.allowed is only for tables.
    given = [] if role is Role.ALLOWED else given_names(settings, role)
    absent = [name for name in given if _key_called(name, keys) is None]
    if given and not absent:
        roles.assign(role, [_key_called(name, keys) or name for name in given], setting_evidence(role))
        return
    if absent:
        notes.warn(
            f"{file}: has no `{absent[0]}` (dataset.columns.{SETTING_OF[role]}); its keys are {listing(keys)}."
        )

    matches = best_matches(role, keys, Container.ARRAYS)
    if matches:
        exact = next((match for match in matches if match.name == match.usual_name), matches[-1])
        roles.assign(role, [exact.name], exact.evidence)
    elif role in _REQUIRED:
        wanted = given or usual_names(role, Container.ARRAYS)
        raise Unreadable(
            f"has no `{wanted[0]}`; its keys are {listing(keys)}. "
            f"Name the right one with dataset.columns.{SETTING_OF[role]}."
        )


def _key_called(name: str, keys: list[str]) -> str | None:
    """Returns the key with this name: as it is spelled, else in lower case, else in any letter case."""
    for spelling in (name, name.lower()):
        if spelling in keys:
            return spelling
    return next((key for key in reversed(keys) if key.lower() == name.lower()), None)


def _pair_next_observations(roles: Roles, keys: list[str], next_prefix: str) -> None:
    """Pairs the observation's arrays with those of the same names after a prefix, if each has one."""
    spelled = {key.lower(): key for key in keys} | {key: key for key in keys}
    for prefix in (next_prefix, "next_"):
        if all(prefix + name in spelled for name in roles.features):
            for name in roles.features:
                roles.pair(name, spelled[prefix + name], Evidence(Basis.USUAL_NAME, prefix + name))
            return


def _ending(roles: Roles, time_limit: int | None) -> Finding[Ending]:
    marks = [role for role in _END_MARKS if role in roles]
    if Role.TRUNCATED in marks or (Role.TERMINATED in marks and len(marks) > 1):
        # One kind of end has a flag, so any other mark is the other kind.
        return roles.finding(Ending.SEPARATE_FLAGS if len(marks) > 1 else Ending.TRUNCATED_ONLY, *marks)
    one_flag = roles.finding(Ending.ONE_FLAG, *marks)
    if time_limit:
        return Finding(Ending.TIME_LIMIT, Evidence.of_setting("time_limit_steps"), one_flag.columns)
    return one_flag
