"""Decides what kind of action a table logs, and checks its actions, rewards and propensities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.ends import Ends
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.tables.actions import NO_ACTION, action_values
from hvd_rl.datasets.tables.categories import composed, merge_spellings
from hvd_rl.datasets.tables.cells import numbers, only_numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

_STRAY_SHARE = 0.02  # Fewer fractions than this among whole numbers are mistakes, not quantities.


@dataclass(frozen=True)
class Outcomes:
    """Each row's action and reward, in the table's order, with NaN for what is missing."""

    actions: np.ndarray  # [rows] numbers or label indices, or [rows, columns] quantities
    rewards: np.ndarray

    @classmethod
    def read(cls, sheets: Sheets, roles: Roles, action: ActionSpec | None) -> "Outcomes":
        actions = action_values(sheets, roles.columns(Role.ACTION), action)
        return cls(actions, only_numbers(sheets, roles[Role.REWARD]))

    @cached_property
    def acted(self) -> np.ndarray:
        """Which rows have an action, or a part of one."""
        return ~np.isnan(self.actions).reshape(len(self.rewards), -1).all(axis=1)

    @cached_property
    def idle(self) -> np.ndarray:
        """Which rows have neither an action nor a reward, as a final observation has not."""
        return ~self.acted & np.isnan(self.rewards)


def infer_action(
    sheets: Sheets, roles: Roles, settings: ReadingSettings, task: TaskSpec | None, notes: Notes
) -> ActionSpec | None:
    """Returns the spec of quantities or of text labels, or None for whole numbers, which state no range."""
    names = roles.columns(Role.ACTION)
    if len(names) > 1 or settings.continuous_actions:
        return box_action([len(names)])

    name = names[0]
    labels: Sequence[str] = (
        task.action.labels if task and task.action.labels else settings.action_labels or ()
    )
    if len(set(labels)) < len(labels):
        raise InputError(f"dataset.action_labels names an action twice: {listing(labels)}.")
    labels = labels or _labels_in_column(sheets, name, notes)
    if labels:
        return ActionSpec(len(labels), labels=tuple(labels))

    values = only_numbers(sheets, name)
    fractional = values % 1 > 0
    if fractional.any():
        if fractional.mean() < _STRAY_SHARE:
            advice = "If the actions are quantities, set dataset.continuous_actions=true."
            raise sheets.error(fractional.argmax(), name, f", among whole numbers. {advice}")
        return box_action([1])
    huge = np.abs(values) >= 2**31
    if huge.any():
        advice = "List the codes in dataset.action_labels, or set dataset.continuous_actions=true."
        raise sheets.error(huge.argmax(), name, f", too large for an action's number. {advice}")
    return None


def _labels_in_column(sheets: Sheets, name: str, notes: Notes) -> tuple[str, ...]:
    """Returns the column's text labels, or none if it holds numbers. Raises `InputError` if it holds both."""
    values, is_text = numbers(sheets, name)
    is_yes_or_no = sheets.among(name, frozenset(["yes", "no"]))
    is_numeric = ~np.isnan(values) & ~is_yes_or_no
    if is_numeric.any() and is_text.any():
        mostly_words = is_numeric.sum() < is_text.sum()
        odd_rows = is_numeric if mostly_words else is_text
        others = "words" if mostly_words else "numbers"
        problem = f", but other rows have {others}. If all are labels, list them in dataset.action_labels."
        raise sheets.error(odd_rows.argmax(), name, problem)
    if not (is_text | is_yes_or_no).any():
        return ()
    cells, _ = sheets.distinct(name)
    texts = sorted({composed(cell) for cell in cells if cell.casefold() not in NO_ACTION})
    return merge_spellings(sheets, name, texts, notes)


def check_missing_outcomes(
    sheets: Sheets, roles: Roles, outcomes: Outcomes, order: RowOrder, ends: Ends, notes: Notes
) -> None:
    """Warns of steps without an action or a reward, which will be dropped.

    A few can be spared. If most steps lack one, or most terminal steps, an empty cell means something, and this
    raises `InputError`.
    """
    is_step = ~ends.final_observation
    names = [*roles.columns(Role.ACTION), roles[Role.REWARD]]
    columns = [*outcomes.actions.reshape(len(sheets), -1).T, outcomes.rewards]
    for name, values in zip(names, columns, strict=True):
        missing = np.isnan(values)[order.rows] & is_step
        if not missing.any():
            continue
        for steps, description in [(is_step, "steps"), (ends.terminated, "steps that end the task")]:
            lacking = missing & steps
            if lacking.sum() > max(2, steps.sum() / 2):
                raise sheets.error(
                    order.rows[lacking.argmax()],
                    name,
                    f", as in {lacking.sum():,} of the {steps.sum():,} {description}. If that stands for 0 or for "
                    "doing nothing, fill it in. To drop these steps, set dataset.drop_incomplete_rows=true.",
                )
        problem = f" ({missing.sum():,} such rows). They are dropped as steps. If that stands for a value, fill it in."
        notes.warn(str(sheets.error(order.rows[missing.argmax()], name, problem)))


def check_propensities(
    sheets: Sheets, roles: Roles, outcomes: Outcomes, action: ActionSpec | None, notes: Notes
) -> None:
    """Leaves the propensities out, with a warning, unless every step has a valid one.

    Raises `InputError` for an invalid one in a column that the user named.
    """
    name = roles[Role.PROPENSITY]
    values = only_numbers(sheets, name)
    is_step = outcomes.acted & ~np.isnan(outcomes.rewards)
    is_density = bool(action and action.low)
    highest = np.inf if is_density else 1 + 1e-6
    invalid = is_step & ((values.astype(np.float32) <= 0) | (values > highest))
    missing = is_step & np.isnan(values)
    if invalid.any():
        rule = "density at its action is above 0" if is_density else "probability of its action is in (0, 1]"
        error = sheets.error(invalid.argmax(), name, f", but the behaviour policy's {rule}.")
        if roles.evidence(Role.PROPENSITY).basis is Basis.SETTING:
            raise error
        notes.warn(f"{error} The column is not used.")
        roles.leave_out(Role.PROPENSITY, [name], Evidence(Basis.VALUES, "some are no valid propensities"))
    elif missing.any():
        problem = (
            f" ({missing.sum():,} such rows). Importance sampling needs every propensity, so none is used."
        )
        notes.warn(str(sheets.error(missing.argmax(), name, problem)))
        roles.leave_out(Role.PROPENSITY, [name], Evidence(Basis.VALUES, "some steps lack a propensity"))
