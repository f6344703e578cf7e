"""Doubts a log whose rows would be chained across episodes that nothing marks, or cut apart although they link."""

import re
from collections import Counter

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues import sequences
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS
from hvd_rl.datasets.schema.clues.lengths import apparent_time_limit
from hvd_rl.datasets.schema.evidence import Basis, Ordering, Role
from hvd_rl.datasets.schema.fitting import fits
from hvd_rl.datasets.schema.flags import Flags
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.outcomes import Outcomes
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, Roles
from hvd_rl.datasets.schema.table_values import SAMPLE_ROWS, possible_ids, sample_matrix
from hvd_rl.datasets.schema.usual_names import is_usual_name
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets

_ONE_STEP = "If each row is a decision of its own, set dataset.one_step=true."
_CONSECUTIVE = "If each row does follow the one before, set dataset.consecutive_rows=true."
_END_WORD = re.compile(r"(is|has)?(churn(ed)?|dead|died|death|crash(ed)?|gameover|ended|finished|bankrupt)")


def unmarked_log(place: str) -> str:
    """Returns the doubt about a log in which no episode ends."""
    return (
        f"{place}: nothing marks its episodes. Name their ids with dataset.columns.episode, the flag of their ends "
        "with dataset.columns.terminated, or their length with dataset.time_limit_steps. "
        f"{_ONE_STEP} If all rows are one series, set dataset.consecutive_rows=true."
    )


def check_observations_link(
    observations: np.ndarray,
    last: np.ndarray,
    roles: Roles,
    settings: ReadingSettings,
    place: str,
    notes: Notes,
) -> None:
    """Doubts a log without ids or successors whose observations jump. They are those of the first rows."""
    if len(observations) < FEWEST_ROWS or settings.consecutive_rows:
        return
    if envs := sequences.interleaved_envs(observations):
        notes.doubt(
            f"{place}: a row resembles the one {envs} rows before it, and not the row before, as if {envs} envs "
            f"took turns. Save each env's rows, such as `rows[0::{envs}]`, as a file of its own, and give their "
            f"folder. {_CONSECUTIVE}"
        )
    lengths = Counter(np.diff(np.flatnonzero(last), prepend=-1).tolist())
    if (
        settings.time_limit_steps
        or roles.has_any(Role.TRUNCATED, *BOUNDARY_MARKS)
        or apparent_time_limit(lengths)
    ):
        return
    if period := sequences.period_of_resets(observations, last):
        notes.doubt(
            f"{place}: the observation jumps after every {period} steps, as at a time limit that no flag marks. "
            f"If it is one, set dataset.time_limit_steps={period}. {_CONSECUTIVE}"
        )


def check_episodes_are_marked(
    sheets: Sheets,
    roles: Roles,
    flags: Flags,
    order: RowOrder,
    outcomes: Outcomes,
    settings: ReadingSettings,
    notes: Notes,
) -> None:
    """Doubts a table without an episode column, unless its values agree with the episodes that it was cut into."""
    is_bandit = bool(flags.one_step and flags.one_step.basis is Basis.ASSUMED)
    if roles.has_any(Role.EPISODE, *BOUNDARY_MARKS) or roles.successors or settings.consecutive_rows:
        return
    if flags.one_step and not is_bandit:
        return
    file = str(sheets.first.file)
    last = order.last
    ended = flags.ended[order.rows]
    if is_bandit:
        last = np.arange(len(sheets)) == len(sheets) - 1
        ended = np.zeros_like(last)
    is_unmarked = not ended.any() and last.sum() <= len(sheets.tables)
    if len(sheets) < FEWEST_ROWS or not settings.strict:
        if is_unmarked and settings.one_step is None and not roles.has_any(*END_FLAGS):
            reading = "an episode" if is_bandit else "the next step"
            notes.warn(f"{unmarked_log(file)} Meanwhile each row is read as {reading}.")
        return

    has_clock = order.ordering.answer is not Ordering.FILE_ORDER
    ids = {}
    if is_unmarked or ended.any():
        ids = possible_ids(sheets, [*roles.features, *roles.spare, *roles.columns(Role.TIME)], order.rows)
    if is_bandit:
        ids = {name: codes for name, codes in ids.items() if not sequences.is_category(name, codes)}
    if is_unmarked:
        name = sequences.ids_of_unmarked_rows(ids, last, has_clock=has_clock)
    else:
        name = sequences.ids_that_flags_confirm(ids, ended, last)
    if name:
        notes.doubt(_unnamed_ids(file, name, is_unmarked))

    observations = sample_matrix(sheets, roles.features, order.rows)
    if is_bandit:
        observations = sequences.without_clocks(observations, roles.features)
    rows = order.rows[:SAMPLE_ROWS]
    outcomes_of_rows = np.column_stack([outcomes.actions[rows], outcomes.rewards[rows]])
    are_linked = is_unmarked and sequences.rows_depend_on_each_other(observations, outcomes_of_rows)
    if are_linked:
        # Then the observation drifts in any group of rows, so only plain ids that take turns count.
        ids = {name: codes for name, codes in ids.items() if not has_clock and sequences.take_turns(codes)}
    if is_unmarked and (name := sequences.ids_that_link_rows(ids, observations)):
        notes.doubt(_unnamed_ids(file, name, is_unmarked))
    if not has_clock and not is_bandit:
        names = [name for name in roles.features if not sequences.is_named_like_calendar(name)]
        check_observations_link(sample_matrix(sheets, names, order.rows), last, roles, settings, file, notes)
    if not is_unmarked:
        return

    _check_unnamed_flags(sheets, roles, notes)
    if is_bandit:
        is_plain = not are_linked
    else:
        is_series = are_linked and (has_clock or len(sheets.tables) > 1)
        is_plain = is_series or settings.one_step is False or (has_clock and roles.has_any(*END_FLAGS))
    if not is_plain:
        notes.doubt(unmarked_log(file))


def _unnamed_ids(place: str, name: str, is_unmarked: bool) -> str:
    others = f"{_ONE_STEP} {_CONSECUTIVE}" if is_unmarked else _CONSECUTIVE
    return (
        f"{place}: `{name}` seems to name the episodes. If so, set dataset.columns.episode={name}. {others}"
    )


def _check_unnamed_flags(sheets: Sheets, roles: Roles, notes: Notes) -> None:
    """Doubts a series with a seldom flag whose name says that something ended."""
    for name in roles.features:
        role = Role.CONTINUES if is_usual_name(name, Role.CONTINUES) else Role.TERMINATED
        if role is Role.TERMINATED and not _END_WORD.fullmatch(name_key(name)):
            continue
        values = numbers(sheets, name).values
        share = np.mean(values == (role is Role.TERMINATED))
        if fits(role, values) and 0 < share <= 0.25 and Role.PROPENSITY not in roles:
            meaning = "0" if role is Role.CONTINUES else "set"
            notes.doubt(
                f"{sheets.first.file}: nothing marks its episodes, unless `{name}` is {meaning} where the task ended. "
                f"If so, set dataset.columns.{role}={name}. {_ONE_STEP} {_CONSECUTIVE}"
            )
