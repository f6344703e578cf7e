"""Decides how each episode of a table ends, once its rows are in order."""

from dataclasses import dataclass, replace

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import Spans, judge_ends
from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import Ending, Evidence, Finding, Role
from hvd_rl.datasets.schema.flags import Flags
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.roles import END_FLAGS, Roles
from hvd_rl.datasets.tables.cells import flag_values
from hvd_rl.datasets.tables.table import Sheets


@dataclass(frozen=True)
class Ends:
    """How the episodes end. Each array has an element for each row, in the order of a `RowOrder`."""

    terminated: np.ndarray
    truncated: np.ndarray
    unknown: np.ndarray  # a flag is missing, so the row may have ended its episode
    final_observation: np.ndarray  # the row is no step, but only what its episode's last step led to
    finding: Finding[Ending]


def place_ends(
    sheets: Sheets, roles: Roles, flags: Flags, order: RowOrder, final_observation: np.ndarray
) -> Ends:
    """Returns the flags in order, each on the step that it is about.

    Raises `InputError` if an episode goes on after a flag.
    """
    terminated = flags.terminated[order.rows]
    truncated = flags.truncated[order.rows]
    # A flag on a final observation is about the step that led to it.
    last_steps = np.flatnonzero(order.followed[:-1] & final_observation[1:])
    for flag in (terminated, truncated):
        flag[last_steps] |= flag[last_steps + 1]
        flag[final_observation] = False

    may_end = order.last | np.append(final_observation[1:], False)
    early = (terminated | truncated) & ~may_end
    if early.any():
        row, next_row = order.rows[early.argmax() :][:2]
        names = [roles[role] for role in END_FLAGS if role in roles]
        name = next(name for name in names if flag_values(sheets, name)[row] == 1)
        problem = f", but its episode goes on in {sheets.place(next_row)}."
        if not roles.has_any(Role.STEP, Role.TIME):
            problem += " If rows are out of order, set dataset.columns.step."
        raise sheets.error(row, name, problem)
    return Ends(terminated, truncated, flags.unknown[order.rows], final_observation, flags.ending)


def separate_time_limits(
    sheets: Sheets, ends: Ends, order: RowOrder, settings: ReadingSettings, notes: Notes
) -> Ends:
    """Returns the ends with those at `dataset.time_limit_steps` as truncations, if no flag tells them apart.

    Without that setting, the lengths of episodes that one flag ended are noted, since they may show a limit.
    """
    limit = settings.time_limit_steps
    ending = ends.finding.answer
    if not (ending is Ending.ONE_FLAG or (limit and ending is Ending.TERMINATED_ONLY)):
        return ends

    first_steps = order.bounds[:-1]
    last_steps = order.bounds[1:] - 1 - ends.final_observation[order.last]
    flagged = (last_steps >= first_steps) & ends.terminated[last_steps]
    first_steps = first_steps[flagged]
    last_steps = last_steps[flagged]
    if order.steps is None:
        lengths = last_steps - first_steps + 1
    else:
        lengths = order.steps[last_steps] - order.steps[first_steps] + 1

    spans = Spans(first_steps, last_steps + 1, ends.terminated[last_steps], np.zeros(len(last_steps), bool))
    too_long = first_steps[lengths > (limit or np.inf)]
    with reading(sheets.place(order.rows[too_long[0] if len(too_long) else 0])):
        spans = judge_ends(spans, lengths, limit, notes)
    terminated = ends.terminated.copy()
    truncated = ends.truncated.copy()
    terminated[last_steps] = spans.terminated
    truncated[last_steps] = spans.truncated
    finding = ends.finding
    if limit:
        finding = Finding(Ending.TIME_LIMIT, Evidence.of_setting("time_limit_steps"), finding.columns)
    return replace(ends, terminated=terminated, truncated=truncated, finding=finding)
