"""The usual names of each role, by which a column or an array gets that role without a setting."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.tables.column_names import name_key


class Container(Enum):
    """What holds the named values."""

    TABLE = auto()
    ARRAYS = auto()  # an npz or HDF5 file


class Names(NamedTuple):
    """Some names for a role, and their tier in each container. Tier 1 is tried first.

    Where a name has no tier, it is tried last, and counts only if the values fit the role.
    """

    names: str
    table_tier: int | None = None
    array_tier: int | None = None


# In a table, two columns of one tier are refused as ambiguous, and a column of a later tier is a feature.
# Among arrays, the name that is listed first in its tier wins.
#
# A new name gets no tier: only those without are passed over when `dataset.strict` is off.
USUAL_NAMES: dict[Role, list[Names]] = {
    Role.FEATURE: [
        Names("observations observation obs states state", array_tier=1),  # A table's are what is left over.
    ],
    Role.EPISODE: [
        Names("episode", table_tier=1),
        Names(
            "episodes episode_id episode_index episode_idx episode_number episode_num episode_no",
            table_tier=2,
        ),
        Names("ep ep_id eps_id trajectory trajectory_id traj traj_id", table_tier=2),
        Names("session session_id", table_tier=3),
        Names("mdp_id episode_ids trajectory_ids traj_ids ep_idx rollout rollout_id"),
    ],
    Role.STEP: [
        Names("step", table_tier=1),
        Names("timestep step_id step_index step_idx step_number step_num step_no", table_tier=2),
        Names("t steps frame_index", table_tier=3),
        Names("timesteps sequence_number"),
    ],
    Role.TIME: [
        Names("timestamp", table_tier=1),
        Names("datetime", table_tier=2),
        Names("date", table_tier=3),
        Names("time ts", table_tier=4),
        Names("created_at logged_at recorded_at event_time event_date event_timestamp decision_time"),
        Names("decision_date dt ds day week month period"),
    ],
    Role.ACTION: [
        Names("action", table_tier=1, array_tier=2),
        Names("actions", table_tier=2, array_tier=1),
        Names("acts", array_tier=3),
        Names("act", table_tier=2, array_tier=4),
        Names("action[0] action_id action_taken", table_tier=2),
        Names("a", table_tier=3),
    ],
    Role.REWARD: [
        Names("reward", table_tier=1, array_tier=2),
        Names("rewards", table_tier=2, array_tier=1),
        Names("rews", array_tier=3),
        Names("rew", table_tier=2, array_tier=4),
        Names("reward[0]", table_tier=2),
        Names("r", table_tier=3),
    ],
    Role.TERMINATED: [
        Names("terminated", table_tier=1, array_tier=2),
        Names("terminals terminal", table_tier=2, array_tier=1),
        Names("terminations terminateds", table_tier=2, array_tier=3),
        Names("termination is_terminal is_terminated", table_tier=2),
        Names("is_terminals"),
    ],
    Role.CONTINUES: [
        Names("not_done not_dones not_terminal not_terminals non_terminal non_terminals not_terminated"),
        Names("discount discounts continue continues cont masks mask"),
    ],
    Role.TRUNCATED: [
        Names("truncated", table_tier=1, array_tier=2),
        Names("timeouts timeout", table_tier=2, array_tier=1),
        Names("truncations truncateds", table_tier=2, array_tier=3),
        Names("truncation is_truncated trunc", table_tier=2),
        Names("is_timeout TimeLimit.truncated info.TimeLimit.truncated"),
    ],
    Role.DONE: [
        Names("done", table_tier=1, array_tier=2),
        Names("dones", table_tier=2, array_tier=1),
        Names("is_done", table_tier=2),
        Names("episode_terminals", array_tier=3),
        Names("is_last episode_end episode_ends end_of_episode episode_done dones_float terminals terminal"),
    ],
    Role.EPISODE_START: [
        Names("episode_starts episode_start", array_tier=1),
        Names("is_first first reset resets"),
    ],
    Role.STEP_TYPE: [Names("step_type step_types")],
    Role.NEXT_STEP_TYPE: [Names("next_step_type next_step_types")],
    Role.PROPENSITY: [
        Names("propensity", table_tier=1, array_tier=2),
        Names("propensities", table_tier=2, array_tier=1),
        Names("action_prob", table_tier=2, array_tier=3),
        Names("action_logp", array_tier=4),
        Names("propensity_score pscore action_probability action_propensity", table_tier=2),
        Names("logging_prob logging_probability behavior_prob behaviour_prob", table_tier=2),
        Names("pscores action_probs action_probabilities behavior_probability behaviour_probability"),
        Names("logged_prob policy_prob choice_prob selection_prob treatment_prob probability prob probs p"),
        Names("action_log_prob action_log_probs log_prob log_probs logp log_propensity"),
    ],
    # In a table, these are tried one by one, and count only if the cells list actions.
    Role.ALLOWED: [
        Names("allowed allowed_actions legal legal_actions", table_tier=1),
        Names("valid_actions available_actions eligible_actions", table_tier=1),
        Names("action_mask", table_tier=1, array_tier=1),
        Names("action_masks", array_tier=1),
        Names(
            "possible_actions possible_actions_mask legal_moves valid_moves avail_actions feasible_actions"
        ),
        Names("permitted_actions legal_actions_mask legal_action_mask valid_action_mask valid_actions_mask"),
        Names("actions_mask allowed_mask legal_mask valid_mask mask masks"),
    ],
}


class Match(NamedTuple):
    """A column or an array that has a usual name."""

    name: str  # as the file spells it
    usual_name: str

    @property
    def evidence(self) -> Evidence:
        return Evidence(Basis.USUAL_NAME, self.usual_name)


def usual_names(role: Role, container: Container) -> list[str]:
    """Returns the usual names of a role, in the order in which they are tried."""
    return [name for names in _by_tier(role, container) for name in names]


def best_matches(role: Role, candidates: Iterable[str], container: Container) -> list[Match]:
    """Returns the candidates that have a usual name of this role, of the first tier that any has."""
    # Arrays are named by programs, so only their letter case may vary.
    key_of = name_key if container is Container.TABLE else str.lower
    keyed = [(candidate, key_of(candidate)) for candidate in candidates]
    for names in _by_tier(role, container):
        usual = {key_of(name): name for name in names}
        matches = [Match(candidate, usual[key]) for candidate, key in keyed if key in usual]
        if matches:
            return matches
    return []


def further_names(role: Role, container: Container) -> list[str]:
    """Returns the names that have no tier in this container."""
    with_tier = set(usual_names(role, container))
    return [name for entry in USUAL_NAMES[role] for name in entry.names.split() if name not in with_tier]


def further_matches(role: Role, candidates: Iterable[str], container: Container) -> list[Match]:
    """Returns the candidates that have this role if their values fit it, from the best."""
    keyed = {name_key(candidate): candidate for candidate in candidates}
    names = further_names(role, container)
    if container is Container.ARRAYS:  # These may be spelled in other ways too, such as `episodeStarts`.
        names = usual_names(role, container) + names
    return [Match(keyed[name_key(name)], name) for name in names if name_key(name) in keyed]


def is_usual_name(name: str, *roles: Role) -> bool:
    entries = [entry for role in roles for entry in USUAL_NAMES[role]]
    return any(name_key(name) == name_key(usual) for entry in entries for usual in entry.names.split())


def _by_tier(role: Role, container: Container) -> Iterator[list[str]]:
    """Yields groups of equally good names, from the best. Among arrays, each name is a group."""
    tiers: dict[int, list[str]] = {}
    for entry in USUAL_NAMES[role]:
        tier = entry.table_tier if container is Container.TABLE else entry.array_tier
        if tier is not None:
            tiers.setdefault(tier, []).extend(entry.names.split())
    for tier in sorted(tiers):
        if container is Container.TABLE:
            yield tiers[tier]
        else:
            yield from ([name] for name in tiers[tier])
