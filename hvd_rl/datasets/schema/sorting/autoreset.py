"""Leaves out the rows of a table that a vector env's resets have put there."""

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.autoreset import read_rollout
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.flags import read_flags
from hvd_rl.datasets.schema.outcomes import amounts
from hvd_rl.datasets.schema.roles import END_FLAGS, Roles
from hvd_rl.datasets.schema.table_values import MOST_COLUMNS, SAMPLE_ROWS
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.table import Sheets


def without_resets(sheets: Sheets, roles: Roles, settings: ReadingSettings, notes: Notes) -> Sheets:
    """Returns the table without the rows whose move is a reset, and with each env's rows together."""
    is_judged = roles.successors and roles.payoff and roles.has_any(*END_FLAGS) and not settings.row_layout
    if not is_judged:
        return sheets
    flags = read_flags(sheets, roles, np.zeros(len(sheets), bool), settings, Notes())
    rewards = amounts(sheets, roles.payoff or "")
    truncated = flags.flagged.get(Role.TRUNCATED, np.zeros(len(sheets), bool))
    truncated = truncated & ~flags.flagged.get(Role.TERMINATED, ~truncated)
    time_limit = None if Role.TRUNCATED in roles else settings.time_limit_steps
    pairs = list(roles.successors.items())[:MOST_COLUMNS]
    is_in_file_order = not roles.has_any(Role.EPISODE, Role.STEP, Role.TIME)
    tables = []
    for file_number, table in enumerate(sheets.tables):
        rows = np.flatnonzero(sheets.table_of == file_number)
        now, after = (
            np.column_stack([numbers(sheets, name).values[rows[:SAMPLE_ROWS]] for name in names])
            for names in zip(*pairs, strict=True)
        )
        rollout = read_rollout(now, after, rewards[rows], flags.ended[rows], truncated[rows], time_limit)
        steps = rollout.steps(notes, env_by_env=is_in_file_order) if rollout else None
        tables.append(table if steps is None else table.take(steps))
    is_unchanged = all(new is old for new, old in zip(tables, sheets.tables, strict=True))
    return sheets if is_unchanged else Sheets(tables)


def last_rows_of_envs(sheets: Sheets) -> np.ndarray:
    """Returns the rows after which `without_resets` has put another env's, which begin further up in the file."""
    return np.concatenate([np.diff(table.lines, append=table.lines[-1:]) < 0 for table in sheets.tables])
