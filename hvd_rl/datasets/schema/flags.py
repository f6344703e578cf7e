"""Reads the flags that end a table's episodes, and decides whether each row is an episode of its own."""

from dataclasses import dataclass

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.edge_rows import fillers_after_flags
from hvd_rl.datasets.schema.end_rules import Flagged, keeps_boundary_rows, marks_end
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.fitting import check_flag_is_no_opposite
from hvd_rl.datasets.schema.roles import BOUNDARY_MARKS, END_FLAGS, Roles
from hvd_rl.datasets.tables.cells import flag_values, numbers
from hvd_rl.datasets.tables.masks import CellLists
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.errors import InputError

SPARED_SHARE = 0.05  # of the steps may lack a value by accident


@dataclass(frozen=True)
class Flags:
    """What the rows themselves say of their episodes' ends, in the table's order."""

    flagged: Flagged
    ended: np.ndarray  # any flag is set
    unknown: np.ndarray  # a flag is missing, so the row may have ended its episode
    closing: np.ndarray  # the row is its episode's last, even if a flag is set in the row before
    one_step: Evidence | None  # why every row is an episode, if it is
    seams: np.ndarray | bool = False  # the next row is another env's


def read_flags(
    sheets: Sheets, roles: Roles, idle: np.ndarray, settings: ReadingSettings, notes: Notes
) -> Flags:
    """Returns the rows' flags. `idle` marks the rows with neither an action nor a reward."""
    never = np.zeros(len(sheets), bool)
    one_step = _one_step_evidence(sheets, roles, settings)
    if one_step:
        return Flags({}, ~never, never, never, one_step)
    if settings.terminal_values and not settings.columns.terminated:
        raise InputError(
            "dataset.terminal_values needs dataset.columns.terminated, the column that holds them."
        )

    values = {role: _flag_values(sheets, roles, role, settings) for role in END_FLAGS if role in roles}
    if Role.TERMINATED in values:
        check_flag_is_no_opposite(roles, values[Role.TERMINATED], str(sheets.first.file), notes)
    flagged = {role: marks_end(role, column) for role, column in values.items()}
    ended = np.any([never, *flagged.values()], axis=0)
    blank = never
    for role, column in values.items():
        # People may mark only the ends, or only say of an end which kind it is. Where a flag also says that episodes
        # go on, though, an empty cell is a lost one.
        goes_on = ~ended if settings.strict else ~flagged[role]
        if (goes_on & ~np.isnan(column)).any():
            blank = blank | (np.isnan(column) & ~idle)
    if settings.strict and Role.DONE in values and values.keys() & {Role.TERMINATED, Role.TRUNCATED}:
        blank = blank & np.isnan(values[Role.DONE])
    if settings.one_step is None and Role.STEP not in roles and ended.all():
        one_step = Evidence(Basis.VALUES, "every row has a flag")
    closing = _closing_rows(sheets, roles, flagged, ended, idle) if settings.strict else never
    return Flags(flagged, ended, blank & ~ended, closing, one_step)


def check_missing_flags(sheets: Sheets, roles: Roles, lost_rows: np.ndarray, notes: Notes) -> None:
    """Doubts a log in which many rows would be dropped for a missing flag. `lost_rows` are their numbers."""
    if len(lost_rows) <= max(2, SPARED_SHARE * len(sheets)):
        return
    names = [roles[role] for role in END_FLAGS if role in roles]
    name = max(names, key=lambda name: np.isnan(numbers(sheets, name).values[lost_rows]).sum())
    problem = (
        f", as in {len(lost_rows):,} rows that may have ended their episodes. If an empty flag stands for false, "
        "fill it in, or number the steps in a column `step`. To drop these steps, set "
        "dataset.drop_incomplete_rows=true."
    )
    notes.doubt(str(sheets.error(lost_rows[0], name, problem)))


def _flag_values(sheets: Sheets, roles: Roles, role: Role, settings: ReadingSettings) -> np.ndarray:
    name = roles[role]
    if role is Role.TERMINATED and settings.terminal_values:
        cells, _ = sheets.distinct(name)
        words = frozenset(value.casefold() for value in settings.terminal_values)
        if words.isdisjoint(cell.casefold() for cell in cells):
            raise InputError(
                f"{sheets.first.file}: `{name}` holds none of dataset.terminal_values, but {listing(cells)}."
            )
        return sheets.among(name, words).astype(float)
    if role is Role.CONTINUES:
        if name == roles.column(Role.NEXT_ALLOWED):
            return allows_some_action(sheets, roles.columns(Role.NEXT_ALLOWED)).astype(float)
        values, is_text = numbers(sheets, name)
        if not (is_text | (values < 0) | (values > 1)).any():  # A discount may be 0.99.
            return values
    return flag_values(sheets, name)


def allows_some_action(sheets: Sheets, names: list[str]) -> np.ndarray:
    """Returns false for the rows whose mask has a flag for each action, of which none is set."""
    cells = CellLists(sheets, names, ())
    if not cells.are_flags():
        return np.ones(len(sheets), bool)
    allows = [
        not flags or not {flag.casefold() for flag in flags} <= {"0", "0.0", "false"} for flags in cells.lists
    ]
    return np.array(allows)[cells.list_of_row]


def _closing_rows(
    sheets: Sheets, roles: Roles, flagged: Flagged, ended: np.ndarray, idle: np.ndarray
) -> np.ndarray:
    for role in BOUNDARY_MARKS:
        if role in roles:
            return marks_end(role, numbers(sheets, roles[role]).values)
    if keeps_boundary_rows(roles):
        return flagged[Role.DONE]
    after_flag = np.append(False, ended[:-1])
    if not idle[0] and idle[after_flag].all():
        return after_flag
    if roles.payoff is None or Role.EPISODE in roles:
        return np.zeros_like(ended)
    return fillers_after_flags(ended, numbers(sheets, roles.payoff).values)


def _one_step_evidence(sheets: Sheets, roles: Roles, settings: ReadingSettings) -> Evidence | None:
    """Returns why each row is an episode that terminates, whatever its flags; or None if rows may be linked."""
    if settings.one_step is not None:
        return Evidence.of_setting("one_step") if settings.one_step else None
    if roles.has_any(*END_FLAGS, *BOUNDARY_MARKS, Role.STEP) or roles.successors or settings.consecutive_rows:
        return None
    if settings.time_limit_steps:
        return Evidence.of_setting("time_limit_steps") if settings.time_limit_steps == 1 else None

    if Role.EPISODE in roles:
        name = roles[Role.EPISODE]
        sample = sheets.text(name)[:1000]  # which spares most tables a pass over the whole column
        if len(sample.unique()) < len(sample) or not sheets.is_unique(name):
            return None
        return Evidence(Basis.VALUES, f"no `{name}` comes twice")
    if Role.PROPENSITY in roles:  # `check_episodes_are_marked` looks for links between the rows.
        return Evidence(Basis.ASSUMED, "it has propensities, and nothing marks episodes or links its rows")
    return None
