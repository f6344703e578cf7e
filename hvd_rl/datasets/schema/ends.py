"""Decides how each episode of a table ends, once its rows are in order."""

from dataclasses import dataclass

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.end_rules import (
    LoggedEnds,
    ends_pay_differently,
    flags_of_episodes,
    judge_logged_ends,
)
from hvd_rl.datasets.schema.evidence import Ending, Finding, Layout, Role
from hvd_rl.datasets.schema.flags import Flags
from hvd_rl.datasets.schema.order import IF_NEWEST_FIRST, RowOrder
from hvd_rl.datasets.schema.roles import Roles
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
    sheets: Sheets,
    roles: Roles,
    flags: Flags,
    order: RowOrder,
    layout: Layout,
    final_observation: np.ndarray,
    rewards: np.ndarray,
    settings: ReadingSettings,
    notes: Notes,
) -> Ends:
    """Returns how each episode ends, on its last step. The `rewards` are in the table's order.

    Raises `InputError` if an episode goes on after a flag.
    """
    unknown = flags.unknown[order.rows]
    if flags.one_step and not flags.flagged:
        finding = Finding(Ending.ONE_STEP, flags.one_step)
        return Ends(order.last, ~order.last, unknown, final_observation, finding)
    _require_no_early_flags(sheets, roles, flags, order, final_observation)

    has_steps = (np.diff(order.bounds) > 1) | ~final_observation[order.last]
    first_steps = order.bounds[:-1][has_steps]
    last_rows = order.bounds[1:][has_steps] - 1
    last_steps = last_rows - final_observation[last_rows]
    lengths = last_steps - first_steps + 1
    if order.steps is not None:
        lengths = order.steps[last_steps] - order.steps[first_steps] + 1
    # A flag on a final observation is about the step that led to it, if that step is there.
    flag_rows = np.where(order.followed[last_steps], last_rows, last_steps)
    is_last_step = np.zeros(len(sheets), bool)
    is_last_step[last_steps] = True
    logged = LoggedEnds(
        lengths=lengths,
        flagged=flags_of_episodes(flags.flagged, layout, order.rows[last_steps], order.rows[flag_rows]),
        ends_pay_differently=ends_pay_differently(rewards[order.rows], is_last_step),
        cut_together=order.stops_together,
    )
    judged = judge_logged_ends(logged, roles, settings, str(sheets.first.file), notes, in_table=True)

    terminated = np.zeros(len(sheets), bool)
    truncated = np.zeros(len(sheets), bool)
    terminated[last_steps] = judged.terminated
    truncated[last_steps] = judged.truncated
    return Ends(terminated, truncated, unknown, final_observation, judged.finding)


def _require_no_early_flags(
    sheets: Sheets, roles: Roles, flags: Flags, order: RowOrder, final_observation: np.ndarray
) -> None:
    may_end = order.last | np.append(final_observation[1:], False)
    early = flags.ended[order.rows] & ~may_end
    if not early.any():
        return
    row, next_row = order.rows[early.argmax() :][:2]
    role = next(role for role, flagged in flags.flagged.items() if flagged[row])
    problem = f", but its episode goes on in {sheets.place(next_row)}."
    if role is Role.TERMINATED and flags.flagged[role].mean() > 0.5:
        problem += (
            f" If it means that the task goes on, set dataset.columns.continues={roles[role]} in its place."
        )
    elif not roles.has_any(Role.STEP, Role.TIME):
        problem += (
            f" If rows are out of order, set dataset.columns.step or dataset.columns.time. {IF_NEWEST_FIRST}"
        )
    raise sheets.error(row, roles[role], problem)
