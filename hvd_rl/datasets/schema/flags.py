"""Reads the flags that end a table's episodes, and decides whether each row is an episode of its own."""

from dataclasses import dataclass

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import Basis, Ending, Evidence, Finding, Role
from hvd_rl.datasets.schema.roles import END_FLAGS, Roles
from hvd_rl.datasets.tables.cells import flag_values
from hvd_rl.datasets.tables.table import Sheets


@dataclass(frozen=True)
class Flags:
    """What the rows themselves say of their episodes' ends, in the table's order."""

    terminated: np.ndarray
    truncated: np.ndarray
    unknown: np.ndarray  # a flag is missing, so the row may have ended its episode
    ending: Finding[Ending]
    one_step: Evidence | None  # why every row is an episode, if it is

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


def read_flags(
    sheets: Sheets, roles: Roles, idle: np.ndarray, settings: ReadingSettings, notes: Notes
) -> Flags:
    """Returns the rows' flags. `idle` marks the rows with neither an action nor a reward."""
    never = np.zeros(len(sheets), bool)
    one_step = _one_step_evidence(sheets, roles, settings, notes)
    if one_step:
        return Flags(~never, never, never, Finding(Ending.ONE_STEP, one_step), one_step)

    is_set = dict.fromkeys(END_FLAGS, never)
    blank = never
    for role in END_FLAGS:
        if role in roles:
            values = flag_values(sheets, roles[role])
            is_set[role] = values == 1
            # People may mark only the ends. Among zeros, though, an empty cell is a lost value.
            if (values == 0).any():
                blank = blank | (np.isnan(values) & ~idle)
    terminated = is_set[Role.TERMINATED]
    truncated = is_set[Role.TRUNCATED]
    done = is_set[Role.DONE]
    ended = terminated | truncated | done

    if Role.TERMINATED in roles:
        truncated = truncated | done
    elif Role.DONE in roles:
        # Beside `truncated`, `done` means either the other kind of end or both kinds.
        means_both = not (truncated & ~done).any()
        terminated = done & ~truncated if means_both else done
    else:
        _warn_of_no_terminations(sheets, roles, notes)
    if settings.one_step is None and Role.STEP not in roles and ended.all():
        one_step = Evidence(Basis.VALUES, "every row has a flag")
    return Flags(terminated, truncated, blank & ~ended, _ending(roles), one_step)


def _one_step_evidence(
    sheets: Sheets, roles: Roles, settings: ReadingSettings, notes: Notes
) -> Evidence | None:
    """Returns why each row is an episode that terminates, whatever its flags; or None if rows may be linked."""
    if settings.one_step is not None:
        return Evidence.of_setting("one_step") if settings.one_step else None
    if roles.has_any(*END_FLAGS, Role.STEP) or roles.successors:
        return None
    if settings.time_limit_steps:
        return Evidence.of_setting("time_limit_steps") if settings.time_limit_steps == 1 else None

    if Role.EPISODE in roles:
        name = roles[Role.EPISODE]
        sample = sheets.text(name)[:1000]  # which spares most tables a pass over the whole column
        if len(sample.unique()) < len(sample) or not sheets.is_unique(name):
            return None
        evidence = Evidence(Basis.VALUES, f"no `{name}` comes twice")
    elif Role.PROPENSITY in roles:
        evidence = Evidence(Basis.ASSUMED, "it has propensities, but neither episodes nor flags")
    else:
        return None
    notes.warn(
        f"{sheets.first.file}: each row is read as an episode of one step, since {evidence.detail}. "
        "Set dataset.one_step to confirm or deny that."
    )
    return evidence


def _ending(roles: Roles) -> Finding[Ending]:
    present = [role for role in END_FLAGS if role in roles]
    match present:
        case []:
            return Finding(Ending.NO_FLAGS, Evidence(Basis.ASSUMED, "no column marks the ends"))
        case [Role.TERMINATED]:
            return roles.finding(Ending.TERMINATED_ONLY, *present)
        case [Role.TRUNCATED]:
            return roles.finding(Ending.TRUNCATED_ONLY, *present)
        case [Role.DONE]:
            return roles.finding(Ending.ONE_FLAG, *present)
        case _:
            return roles.finding(Ending.SEPARATE_FLAGS, *present)


def _warn_of_no_terminations(sheets: Sheets, roles: Roles, notes: Notes) -> None:
    warning = (
        f"{sheets.first.file}: has no `terminated` column, so no step counts as the end of the task. "
        "If one column says so, name it with dataset.columns.terminated."
    )
    if Role.EPISODE not in roles:
        warning += " If each row is a decision of its own, set dataset.one_step=true."
    notes.warn(warning)
