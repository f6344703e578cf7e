"""Cuts the rows of flat arrays into episodes, and decides how each ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import Spans, spans_of
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.arrays import END_MARKS, ArrayFile
from hvd_rl.datasets.schema.chains import check_observations_link, unmarked_log
from hvd_rl.datasets.schema.clues import late_flags
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS
from hvd_rl.datasets.schema.clues.edge_rows import EdgeRows, count_edge_rows, fillers_after_flags
from hvd_rl.datasets.schema.clues.hindsight import marked_last_rows
from hvd_rl.datasets.schema.end_rules import (
    LoggedEnds,
    describe_marks,
    ends_pay_differently,
    flags_of_episodes,
    judge_logged_ends,
    keeps_boundary_rows,
    last_rows,
    marks_end,
    may_have_late_flags,
    rows_at_limit,
    source_rows,
    with_late_flags,
)
from hvd_rl.datasets.schema.evidence import Basis, Ending, Evidence, Finding, Layout, Role
from hvd_rl.datasets.schema.fitting import fits
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, Roles

_TERMINAL_FLAGS = (Role.TERMINATED, Role.CONTINUES, Role.DONE)


@dataclass(frozen=True)
class ArrayRows:
    """What the ends are told from. Observations are read only if they are needed."""

    marks: Mapping[Role, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    continuous: bool
    sample: Callable[[], np.ndarray]  # returns a matrix with the first observations
    resets: Callable[[], np.ndarray]  # returns the rows whose next observation is not the following row's


class ArrayEnds(NamedTuple):
    spans: Spans
    finding: Finding[Ending]
    edges: EdgeRows | None = None  # unless the layout is settled
    flagged_rows: late_flags.FlaggedRows | None = None  # unless a setting says which rows have the flags


def infer_array_ends(
    file: ArrayFile, roles: Roles, rows: ArrayRows, layout: Layout, settings: ReadingSettings, notes: Notes
) -> ArrayEnds:
    """Returns the episodes of rows in this layout."""
    place = str(file.path)
    never = np.zeros(len(rows.rewards), bool)
    if (settings.one_step and settings.strict) or not len(never):
        return ArrayEnds(spans_of(~never, never), Finding(Ending.ONE_STEP, Evidence.of_setting("one_step")))
    flagged = {role: marks_end(role, rows.marks[role]) for role in END_FLAGS if role in roles}
    ended = np.any([never, *flagged.values()], axis=0)
    stated = _stated_last_rows(rows, roles, place, notes)
    sample = cache(rows.sample)
    counts = None
    if ended.any() and may_have_late_flags(roles, settings) and not settings.flag_row:
        counts = late_flags.count_flagged_rows(ended, stated, sample())
    are_late = settings.flag_row == "first" or bool(counts and counts.are_first)
    if are_late:
        seams = late_flags.last_rows_of_envs(ended, stated, sample())
        flagged = {role: late_flags.one_row_earlier(marked, seams) for role, marked in flagged.items()}
        ended = late_flags.one_row_earlier(ended, seams)
        stated = stated | seams

    closing = _closing_rows(rows, roles, stated, flagged, ended)
    last_with_final_rows = last_rows(ended, closing) | stated
    last = ended | stated if layout is Layout.STEP else last_with_final_rows
    last = np.append(last[:-1], True)
    edges = None
    if settings.strict and not settings.row_layout:
        edge_rows = np.append(last_with_final_rows[:-1], True)
        edges = count_edge_rows(
            rows.actions, rows.rewards, edge_rows, ended, sample, continuous=rows.continuous
        )
        edges = describe_marks(edges, roles)
    if settings.strict and not (roles.successors or roles.has_any(Role.EPISODE, Role.STEP)):
        check_observations_link(sample(), last, roles, settings, place, notes)
    says_how = settings.time_limit_steps or settings.consecutive_rows or roles.successors
    is_marked = ended.any() or roles.has_any(Role.EPISODE, Role.STEP, *BOUNDARY_MARKS)
    if not (is_marked or says_how or settings.episode_end) and len(never) >= FEWEST_ROWS:
        notes.doubts_if_alone.append(unmarked_log(place))

    cut = never
    if _may_leave_ends_unmarked(roles):
        cut = rows.resets()
        if not roles.has_any(*END_MARKS):
            last = last | cut
        cut = (cut | rows_at_limit(last | cut, settings)) & ~(last & roles.has_any(*END_MARKS))
        if not roles.has_any(*_TERMINAL_FLAGS) and not settings.episode_end:
            flagged[Role.TRUNCATED] = cut
    last = last | cut
    spans = spans_of(never, never, last)

    has_final_rows = layout is not Layout.STEP
    final_rows = spans.stops - 1
    last_steps = np.maximum(final_rows - has_final_rows, spans.starts)
    is_last_step = never.copy()
    is_last_step[last_steps] = True
    rewards = rows.rewards.astype(float)
    if has_final_rows:
        rewards = np.where(last, np.nan, rewards[source_rows(layout, Role.REWARD, last, ~last)])
    logged = LoggedEnds(
        lengths=spans.lengths - has_final_rows,
        flagged=flags_of_episodes(flagged, layout, last_steps, final_rows),
        ends_pay_differently=ends_pay_differently(rewards, is_last_step),
    )
    if settings.strict and not roles.has_any(*_TERMINAL_FLAGS) and not settings.episode_end:
        _check_unread_arrays(file, roles, is_last_step | last, notes)
    if edges and logged.lengths.max() == (settings.time_limit_steps or -1) + 1:
        notes.doubt(
            f"{place}: has an episode of {logged.lengths.max()} rows, but dataset.time_limit_steps is "
            f"{settings.time_limit_steps}. If one row holds no step, set dataset.row_layout."
        )
        settings = settings.model_copy(update={"time_limit_steps": None})
    judged = judge_logged_ends(logged, roles, settings, place, notes, in_table=False)
    truncated = (judged.truncated | cut[final_rows]) & ~judged.terminated
    finding = with_late_flags(judged.finding, settings) if are_late else judged.finding
    return ArrayEnds(Spans(spans.starts, spans.stops, judged.terminated, truncated), finding, edges, counts)


def _stated_last_rows(rows: ArrayRows, roles: Roles, place: str, notes: Notes) -> np.ndarray:
    """Returns the rows after which another episode starts, by its id, its steps or its mark."""
    last = np.zeros(len(rows.rewards), bool)
    for role in BOUNDARY_MARKS:
        if role in roles:
            last |= marks_end(role, rows.marks[role])
    if Role.EPISODE in roles:
        ids = rows.marks[Role.EPISODE]
        changes = np.append(ids[1:] != ids[:-1], True)
        last |= changes
        if changes.mean() > 0.9 and len(np.unique(ids)) <= len(ids) / 2 and not roles.successors:
            notes.doubt(
                f"{place}: the episodes in `{roles[Role.EPISODE]}` take turns. Sort the rows by episode, or save "
                "them as a table. If each row is a decision of its own, set dataset.one_step=true."
            )
    if Role.STEP in roles:
        strides = np.diff(rows.marks[Role.STEP].astype(float))
        if (strides > 0).any():
            last[:-1] |= strides != strides[strides > 0].min() if _is_even(strides) else strides <= 0
    return last


def _is_even(strides: np.ndarray) -> bool:
    forward = strides[strides > 0]
    return bool(np.mean(forward == forward.min()) >= 0.9)


def _closing_rows(
    rows: ArrayRows, roles: Roles, stated: np.ndarray, flagged: Mapping[Role, np.ndarray], ended: np.ndarray
) -> np.ndarray:
    """Returns the rows that are their episodes' last even if the row before has a flag."""
    if roles.has_any(*BOUNDARY_MARKS, Role.EPISODE, Role.STEP):
        return stated
    if keeps_boundary_rows(roles):
        return flagged[Role.DONE]
    return fillers_after_flags(ended, rows.rewards)


def _may_leave_ends_unmarked(roles: Roles) -> bool:
    """Returns whether time limits may have no mark: they have no flag, nor do terminations have one of their own."""
    marks = [role for role in END_MARKS if role in roles]
    has_own_flag = roles.has_any(Role.TERMINATED, Role.CONTINUES) and len(marks) > 1
    return Role.TRUNCATED not in roles and not has_own_flag and not keeps_boundary_rows(roles)


def _check_unread_arrays(file: ArrayFile, roles: Roles, ends: np.ndarray, notes: Notes) -> None:
    """Doubts an array without a role that is a flag, and changes only at the ends of episodes."""
    for column in roles.all_columns():
        if column.role is not Role.UNUSED or column.evidence.basis is Basis.SETTING:
            continue
        values = file.numbers(column.name, len(ends))
        if values is None or not fits(Role.TERMINATED, values) or marked_last_rows(values, ends) is None:
            continue
        role = Role.CONTINUES if values[~ends][0] else Role.TERMINATED
        notes.doubt(
            f"{file.path}: `{column.name}` changes only at the ends of episodes. If it says that the task ended, set "
            f"dataset.columns.{role}={column.name}, and otherwise dataset.columns.ignore=[{column.name}]."
        )
