"""The record of which column, or array, has which role. Nothing gets a role without evidence."""

from collections import defaultdict
from collections.abc import Iterable

from hvd_rl.config.reading import ColumnSettings
from hvd_rl.datasets.schema.evidence import Answer, Basis, ColumnRole, Evidence, Finding, Role
from hvd_rl.errors import InputError

END_FLAGS = (Role.TERMINATED, Role.CONTINUES, Role.TRUNCATED, Role.DONE)
BOUNDARY_MARKS = (Role.EPISODE_START, Role.STEP_TYPE)
_OPPOSITE = {Role.REWARD: Role.COST, Role.TERMINATED: Role.CONTINUES, Role.CONTINUES: Role.TERMINATED}

# The key under `dataset.columns` that names each role's columns.
SETTING_OF = {
    Role.EPISODE: "episode",
    Role.STEP: "step",
    Role.TIME: "time",
    Role.FEATURE: "features",
    Role.NEXT_FEATURE: "next_features",
    Role.ACTION: "action",
    Role.ALLOWED: "allowed",
    Role.PROPENSITY: "propensity",
    Role.REWARD: "reward",
    Role.COST: "cost",
    Role.TERMINATED: "terminated",
    Role.CONTINUES: "continues",
    Role.TRUNCATED: "truncated",
    Role.UNUSED: "ignore",
}


def given_names(settings: ColumnSettings, role: Role) -> list[str]:
    """Returns the names that the settings give for a role, as the user spelled them."""
    value = getattr(settings, SETTING_OF[role]) if role in SETTING_OF else None
    if not value:
        return []
    return [value] if isinstance(value, str) else list(value)


def require_one_setting(settings: ColumnSettings) -> None:
    """Raises `InputError` if both of two opposite roles are named."""
    for role, opposite in _OPPOSITE.items():
        if given_names(settings, role) and given_names(settings, opposite):
            raise InputError(
                f"dataset.columns.{SETTING_OF[role]} and dataset.columns.{SETTING_OF[opposite]} are opposites. "
                "Set only one."
            )


def setting_evidence(role: Role) -> Evidence:
    return Evidence.of_setting(f"columns.{SETTING_OF[role]}")


class Roles:
    """The roles given so far. Later rules may revise them, by leaving a column out or pairing it with a feature."""

    def __init__(self) -> None:
        self._assigned: defaultdict[Role, list[ColumnRole]] = defaultdict(list)
        self._successors: dict[str, ColumnRole] = {}  # by feature
        # Unused columns that only the choice of features kept out. They may still turn out to be successors.
        self.spare: list[str] = []

    def assign(self, role: Role, names: Iterable[str], evidence: Evidence) -> None:
        self._assigned[role] += [ColumnRole(name, role, evidence) for name in names]

    def pair(self, feature: str, successor: str, evidence: Evidence) -> None:
        """Records that the column `successor` holds the feature's value after the action."""
        self._successors[feature] = ColumnRole(successor, Role.NEXT_FEATURE, evidence)

    def unpair(self, feature: str, evidence: Evidence) -> None:
        """Leaves out the feature's successor, if it has one."""
        if successor := self._successors.pop(feature, None):
            self.assign(Role.UNUSED, [successor.name], evidence)

    def leave_out(self, role: Role, names: Iterable[str], evidence: Evidence) -> None:
        """Takes a role away from these columns."""
        names = set(names)
        self.assign(Role.UNUSED, [name for name in self.columns(role) if name in names], evidence)
        self._assigned[role] = [column for column in self._assigned[role] if column.name not in names]

    def reassign(self, name: str, role: Role, evidence: Evidence) -> None:
        """Gives a role to a column, which is then neither a feature nor spare."""
        self.leave_out(Role.FEATURE, [name], evidence)
        self.spare = [other for other in self.spare if other != name]
        self.assign(role, [name], evidence)

    def columns(self, role: Role) -> list[str]:
        return [column.name for column in self._assigned[role]]

    def column(self, role: Role) -> str | None:
        """Returns the first column of a role, which for most roles is the only one."""
        return self._assigned[role][0].name if self._assigned[role] else None

    def __getitem__(self, role: Role) -> str:
        """Returns the first column of a role that is known to have one."""
        return self._assigned[role][0].name

    def __contains__(self, role: Role) -> bool:
        return bool(self._assigned[role])

    def has_any(self, *roles: Role) -> bool:
        return any(role in self for role in roles)

    def evidence(self, role: Role) -> Evidence:
        """Returns why the first column of a role has it."""
        return self._assigned[role][0].evidence

    def is_settled(self, role: Role) -> bool:
        """Returns whether the role has a column, or the user has named one for its opposite."""
        return role in self or (role in _OPPOSITE and self.is_set_by_user(_OPPOSITE[role]))

    def is_set_by_user(self, role: Role) -> bool:
        return role in self and self.evidence(role).basis is Basis.SETTING

    @property
    def payoff(self) -> str | None:
        """The column of the reward, or of the cost."""
        return self.column(Role.REWARD) or self.column(Role.COST)

    @property
    def features(self) -> list[str]:
        return self.columns(Role.FEATURE)

    @property
    def successors(self) -> dict[str, str]:
        """Maps features to the columns that hold their values after the action."""
        return {feature: column.name for feature, column in self._successors.items()}

    def finding(self, answer: Answer, *roles: Role) -> Finding[Answer]:
        """Returns an answer that rests on the columns of these roles, with the evidence of the first that has one."""
        present = [role for role in roles if role in self]
        return Finding(answer, self.evidence(present[0]), tuple(self[role] for role in present))

    def all_columns(self) -> list[ColumnRole]:
        """Returns every role that was given. A column without one appears once, with the latest reason for that."""
        used = [column for role in Role if role is not Role.UNUSED for column in self._assigned[role]]
        used += self._successors.values()
        used_names = {column.name for column in used}
        unused = {column.name: column for column in self._assigned[Role.UNUSED]}
        return used + [column for name, column in unused.items() if name not in used_names]
