"""Decides which ends of episodes are terminations, for tables and flat arrays alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import Spans, judge_ends
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS, is_no_coincidence
from hvd_rl.datasets.schema.clues.edge_rows import EdgeRows
from hvd_rl.datasets.schema.clues.late_flags import LATE_FLAGS
from hvd_rl.datasets.schema.clues.lengths import apparent_time_limit
from hvd_rl.datasets.schema.evidence import Basis, Ending, Evidence, Finding, Layout, Role
from hvd_rl.datasets.schema.fitting import LAST_STEP_TYPE
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, Roles
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.specs.episodes import index_within_runs

# Where the flag of each role marks an end. A role that the log lacks is absent.
Flagged = Mapping[Role, np.ndarray]

# Many writers set a flag of such a name at every end, a time limit's too.
_LOOSE_NAMES = ("terminal", "terminals", "notdone", "notdones", "mask", "masks")
_SAY_HOW_EPISODES_END = (
    "Name such a flag with dataset.columns.terminated. Or set dataset.episode_end=terminated if it always did, "
    "and dataset.episode_end=truncated if only the log stops there."
)


def marks_end(role: Role, values: np.ndarray) -> np.ndarray:
    """Returns the rows at which a flag's values say that the episode ends."""
    if role is Role.EPISODE_START:
        return np.append(values[1:] == 1, True)
    return values == {Role.CONTINUES: 0, Role.STEP_TYPE: LAST_STEP_TYPE}.get(role, 1)


def keeps_boundary_rows(roles: Roles) -> bool:
    """Returns whether the names are those of RLDS, Dreamer or dm_env, which give a final observation a row."""
    names = [name_key(roles[role]) for role in (Role.EPISODE_START, Role.DONE) if role in roles]
    return Role.STEP_TYPE in roles or not {"isfirst", "islast", "first", "reset"}.isdisjoint(names)


def may_have_late_flags(roles: Roles, settings: ReadingSettings) -> bool:
    """Returns whether each flag may be on the first row of the next episode, for all that names and settings say."""
    if settings.flag_row:
        return settings.flag_row == "first"
    return settings.strict and not keeps_boundary_rows(roles) and settings.row_layout in (None, Layout.STEP)


def with_late_flags(finding: Finding[Ending], settings: ReadingSettings) -> Finding[Ending]:
    """Returns the finding with the reason for which the flags were moved."""
    evidence = Evidence.of_setting("flag_row") if settings.flag_row else Evidence(Basis.VALUES, LATE_FLAGS)
    return replace(finding, evidence=evidence)


def describe_marks(edges: EdgeRows, roles: Roles) -> EdgeRows:
    """Returns the edges with what the names of the log's columns say of its layout."""
    return replace(
        edges,
        has_successors=bool(roles.successors),
        marks_boundaries=keeps_boundary_rows(roles),
        has_step_types=Role.STEP_TYPE in roles,
        has_next_step_types=Role.NEXT_STEP_TYPE in roles,
    )


def source_rows(layout: Layout, role: Role, last: np.ndarray, followed: np.ndarray) -> np.ndarray:
    """Returns for each row in order the row that holds its step's value of this role, or -1 if none does."""
    rows = np.arange(len(last))
    is_payoff = role in (Role.REWARD, Role.COST)
    if layout is Layout.PREVIOUS_ACTION or (layout is Layout.PREVIOUS_REWARD and is_payoff):
        return np.where(followed, rows + 1, -1)
    return np.where(last, -1, rows)


def last_rows(ended: np.ndarray, final: np.ndarray) -> np.ndarray:
    """Returns the rows that close an episode: the `final` observations, and flagged rows that none follows."""
    return final | (ended & ~np.append(final[1:], False))


def rows_at_limit(last: np.ndarray, settings: ReadingSettings) -> np.ndarray:
    """Returns the rows at which `dataset.time_limit_steps` ends an episode, counting from the `last` rows."""
    if not settings.time_limit_steps:
        return np.zeros_like(last)
    rows = settings.time_limit_steps + (settings.row_layout not in (None, Layout.STEP))
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    return (index_within_runs(lengths) + 1) % rows == 0


def flags_of_episodes(
    flagged: Flagged, layout: Layout, last_steps: np.ndarray, last_rows: np.ndarray
) -> Flagged:
    """Returns each flag for each episode. It may be set on the last step, or on the final observation."""
    of_episodes = {role: rows[last_steps] | rows[last_rows] for role, rows in flagged.items()}
    if Role.CONTINUES in flagged and layout is Layout.FINAL_OBSERVATION:
        # That row's discount is a filler too.
        of_episodes[Role.CONTINUES] = flagged[Role.CONTINUES][last_steps]
    return of_episodes


def split_ends(flagged: Flagged, roles: Roles, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns where the names of the flags say `terminated`, and where `truncated`."""
    never = np.zeros(count, bool)
    terminated = flagged.get(Role.TERMINATED, never)
    truncated = flagged.get(Role.TRUNCATED, never)
    done = flagged.get(Role.DONE, never)
    if Role.CONTINUES in flagged and (Role.TERMINATED not in flagged or _is_loose(roles, Role.TERMINATED)):
        return flagged[Role.CONTINUES], truncated | done | terminated
    if Role.TERMINATED in flagged:
        return terminated, truncated | done
    # Beside `truncated`, `done` means either the other kind of end or both kinds.
    means_both = not (truncated & ~done).any()
    return (done & ~truncated if means_both else done), truncated


def _is_loose(roles: Roles, role: Role) -> bool:
    is_stated = role is Role.TERMINATED and roles.is_set_by_user(role)
    return role in roles and not is_stated and name_key(roles[role]) in _LOOSE_NAMES


@dataclass(frozen=True)
class LoggedEnds:
    """What a log says of its episodes' ends. Each array has an element for each episode."""

    lengths: np.ndarray  # in steps
    flagged: Flagged
    ends_pay_differently: bool  # the rewards of last steps are unlike the others
    cut_together: bool = False  # all episodes stop at the log's last time


class JudgedEnds(NamedTuple):
    terminated: np.ndarray
    truncated: np.ndarray
    finding: Finding[Ending]


def ends_pay_differently(rewards: np.ndarray, last_step: np.ndarray) -> bool:
    """Returns whether several last steps have rewards outside the range of all other steps."""
    inner = rewards[~last_step & ~np.isnan(rewards)]
    if not len(inner):
        return False
    outside = int(((rewards > inner.max()) | (rewards < inner.min())).sum())
    return outside >= last_step.sum() / 5 and is_no_coincidence(last_step.mean() ** 0.5, outside)


def judge_logged_ends(
    ends: LoggedEnds, roles: Roles, settings: ReadingSettings, place: str, notes: Notes, *, in_table: bool
) -> JudgedEnds:
    """Returns which episodes are terminated, and which truncated. The others are unfinished.

    Where one flag may stand for both kinds, the lengths are noted, and `settled_logs` looks at those of all files.
    """
    flags = [role for role in END_FLAGS if role in ends.flagged]
    if flags in ([], [Role.TRUNCATED]):
        return _without_terminal_flag(ends, roles, settings, place, notes, in_table=in_table)
    terminated, truncated = split_ends(ends.flagged, roles, len(ends.lengths))
    if flags == [Role.DONE]:
        return _one_flag(terminated, ends, roles.finding(Ending.ONE_FLAG, *flags), settings, notes)

    answer = Ending.SEPARATE_FLAGS if len(flags) > 1 else Ending.TERMINATED_ONLY
    named = JudgedEnds(terminated, truncated & ~terminated, roles.finding(answer, *flags))
    if not settings.strict:
        is_alone = len(flags) == 1 and (in_table or not roles.has_any(Role.EPISODE, *BOUNDARY_MARKS))
        applies_limit = is_alone and settings.time_limit_steps
        return _one_flag(terminated, ends, named.finding, settings, notes) if applies_limit else named
    if by_lengths := _by_lengths(ends, terminated, truncated, roles, settings, place, notes):
        return by_lengths

    flags_agree = len(flags) > 1 and terminated.any() and (terminated == truncated).all()
    is_loose = _is_loose(roles, flags[0]) and not roles.has_any(*BOUNDARY_MARKS)
    if roles.is_set_by_user(Role.TERMINATED):
        may_be_either = False
    elif len(flags) > 1:
        may_be_either = bool(flags_agree) and (is_loose or Role.TRUNCATED in flags)
    else:
        may_be_either = is_loose and bool(terminated[:-1].all())
    if may_be_either or (settings.time_limit_steps and not named.truncated.any()):
        finding = roles.finding(Ending.ONE_FLAG, *flags)
        return _one_flag(terminated, ends, finding, settings, notes)
    return named


def _one_flag(
    flagged: np.ndarray, ends: LoggedEnds, finding: Finding[Ending], settings: ReadingSettings, notes: Notes
) -> JudgedEnds:
    """Judges ends that may be of either kind, by the settings."""
    limit = settings.time_limit_steps
    terminated = flagged.copy()
    truncated = np.zeros_like(flagged)
    if settings.episode_end:
        answer = Ending.ALL_TERMINATED if settings.episode_end == "terminated" else Ending.TRUNCATED_ONLY
        finding = Finding(answer, Evidence.of_setting("episode_end"), finding.columns)
    if settings.episode_end == "truncated":
        return JudgedEnds(truncated, terminated, finding)
    lengths = ends.lengths[flagged]
    spans = Spans(np.zeros_like(lengths), lengths, terminated[flagged], truncated[flagged])
    spans = judge_ends(spans, lengths, limit, notes)
    terminated[flagged] = spans.terminated
    truncated[flagged] = spans.truncated
    if limit:
        finding = Finding(Ending.TIME_LIMIT, Evidence.of_setting("time_limit_steps"), finding.columns)
    return JudgedEnds(terminated, truncated, finding)


def _by_lengths(
    ends: LoggedEnds,
    terminated: np.ndarray,
    truncated: np.ndarray,
    roles: Roles,
    settings: ReadingSettings,
    place: str,
    notes: Notes,
) -> JudgedEnds | None:
    """Returns the ends if the flag of terminations proves to be set at time limits too, which another tells apart."""
    if Role.TERMINATED not in roles:
        return None
    name = roles[Role.TERMINATED]
    ended = terminated | truncated
    timed_out = ends.flagged.get(Role.TRUNCATED, np.zeros_like(ended))
    columns = roles.finding(Ending.SEPARATE_FLAGS, *END_FLAGS).columns
    finding = Finding(
        Ending.SEPARATE_FLAGS, Evidence(Basis.VALUES, f"`{name}` is set at time limits too"), columns
    )
    without_time_limits = JudgedEnds(terminated & ~timed_out, timed_out, finding)
    covers_time_limits = (
        timed_out.sum() >= 3 and terminated[timed_out].all() and (terminated & ~timed_out).any()
    )
    if covers_time_limits and (
        name_key(name) in (*_LOOSE_NAMES, "done", "dones") or settings.time_limit_steps
    ):
        return without_time_limits

    limit = apparent_time_limit(Counter(ends.lengths[ended].tolist()))
    at_limit = ended & (ends.lengths == limit)
    early = ended & ~at_limit
    if (
        not limit
        or not early.any()
        or terminated[at_limit].mean() < 0.5
        or roles.is_set_by_user(Role.TERMINATED)
    ):
        return None
    done = ends.flagged.get(Role.DONE)
    if done is not None and done[early].all() and done[at_limit].mean() < 0.5:
        return JudgedEnds(done, ended & ~done, finding)
    as_named = f"If the task itself ends there, set dataset.columns.terminated={name}."
    if covers_time_limits:
        notes.doubt(
            f"{place}: `{name}` is set whenever `{roles[Role.TRUNCATED]}` is. If those ends are only a time limit, "
            f"set dataset.time_limit_steps={limit}. {as_named}"
        )
    elif early.sum() >= 3 and timed_out[early].all() and timed_out[at_limit].mean() < 0.5:
        other = roles[Role.TRUNCATED]
        notes.doubt(
            f"{place}: `{name}` ends the episodes of {limit} steps, the longest, and `{other}` all shorter ones, so "
            f"`{name}` looks like the time limit. If it is, set dataset.columns.terminated={other} "
            f"dataset.columns.truncated={name}. {as_named}"
        )
    return None


def _without_terminal_flag(
    ends: LoggedEnds, roles: Roles, settings: ReadingSettings, place: str, notes: Notes, *, in_table: bool
) -> JudgedEnds:
    """Judges a log that shows where its episodes stop, but not that the task ended there."""
    never = np.zeros(len(ends.lengths), bool)
    truncated = ends.flagged.get(Role.TRUNCATED, never)
    marks = [role for role in (Role.TRUNCATED, *BOUNDARY_MARKS, Role.EPISODE) if role in roles]
    one_flag = Finding(Ending.ONE_FLAG, Evidence(Basis.ASSUMED, "no column marks the ends"))
    if marks:
        one_flag = roles.finding(Ending.ONE_FLAG, *marks)
    if settings.episode_end or (settings.strict and roles.has_any(*BOUNDARY_MARKS) and not truncated.any()):
        judged = _one_flag(~truncated, ends, one_flag, settings, notes)
        return judged._replace(truncated=judged.truncated | truncated)

    # The log may stop in the middle of its last episode.
    unexplained = ~truncated
    is_telling = settings.strict and ends.lengths.sum() >= FEWEST_ROWS
    if not is_telling and not in_table and roles.has_any(Role.EPISODE, *BOUNDARY_MARKS):
        if Role.TRUNCATED in roles:
            return JudgedEnds(unexplained, truncated, roles.finding(Ending.SEPARATE_FLAGS, *marks))
        return _one_flag(unexplained, ends, one_flag, settings, notes)

    lengths = ends.lengths[unexplained]
    if is_telling and len(ends.lengths) == 1 and not in_table and Role.EPISODE in roles and unexplained.all():
        notes.doubt(f"{place}: nothing says whether the task ended with its episode. {_SAY_HOW_EPISODES_END}")
    elif is_telling and len(ends.lengths) > 1:
        same_length = (lengths[:-1] == ends.lengths.max()).all() and (
            len(lengths) > 2 or len(set(lengths)) < 2
        )
        are_cuts = ends.cut_together or not unexplained[:-1].any() or (same_length and not truncated.any())
        if lengths.size and (not are_cuts or (ends.ends_pay_differently and not truncated.any())):
            clue = "have lengths that vary" if not are_cuts else "end with rewards that no other step has"
            notes.doubt(
                f"{place}: its episodes {clue}, and nothing says whether the task ended with them. "
                + _SAY_HOW_EPISODES_END
            )
    if Role.TRUNCATED in roles:
        return JudgedEnds(never, truncated, roles.finding(Ending.TRUNCATED_ONLY, Role.TRUNCATED))
    evidence = Evidence(Basis.ASSUMED, "no column marks the ends")
    if is_telling:
        evidence = Evidence(Basis.VALUES, "the episodes stop together, as when a log is cut")
    return JudgedEnds(never, truncated, Finding(Ending.NO_FLAGS, evidence))
