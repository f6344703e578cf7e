"""Decides what kind of action a table logs, and checks its actions, rewards and propensities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.chance import is_no_coincidence
from hvd_rl.datasets.schema.columns import expand
from hvd_rl.datasets.schema.ends import Ends
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.fitting import is_log_propensity
from hvd_rl.datasets.schema.flags import SPARED_SHARE
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.spaces.action_range import taken_actions
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.tables.action_parts import in_element_order, part_name
from hvd_rl.datasets.tables.actions import NO_ACTION, action_values
from hvd_rl.datasets.tables.categories import composed, merge_spellings
from hvd_rl.datasets.tables.cells import numbers, only_numbers
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.units import amounts_in, unit_of
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionPart, ActionSpec, TaskSpec

_STRAY_SHARE = 0.02  # Fewer fractions than this among whole numbers are mistakes, not quantities.
_HIGHEST_LOG = 80  # of a density that float32 holds


@dataclass(frozen=True)
class Outcomes:
    """Each row's action and reward, in the table's order, with NaN for what is missing."""

    actions: np.ndarray  # [rows] numbers or label indices, or [rows, columns] quantities
    rewards: np.ndarray
    action_columns: list[str]  # in the order of the actions' elements

    @classmethod
    def read(cls, sheets: Sheets, roles: Roles, action: ActionSpec | None) -> "Outcomes":
        names = roles.columns(Role.ACTION)
        if action and action.parts:
            names = in_element_order(names, action)
        return cls(
            action_values(sheets, roles.columns(Role.ACTION), action), reward_values(sheets, roles), names
        )

    @cached_property
    def acted(self) -> np.ndarray:
        """Which rows have an action, or a part of one."""
        return ~np.isnan(self.actions).reshape(len(self.rewards), -1).all(axis=1)

    @cached_property
    def idle(self) -> np.ndarray:
        """Which rows have neither an action nor a reward, as a final observation has not."""
        return ~self.acted & np.isnan(self.rewards)


def reward_values(sheets: Sheets, roles: Roles) -> np.ndarray:
    """Returns each row's reward, which is the opposite of a cost."""
    if Role.COST in roles:
        return 0 - amounts(sheets, roles[Role.COST])
    return amounts(sheets, roles[Role.REWARD])


def amounts(sheets: Sheets, name: str) -> np.ndarray:
    """Returns a column's numbers, which may all have one unit, as in `12 EUR`."""
    unit = unit_of(sheets, name)
    return amounts_in(sheets, name, unit) if unit else only_numbers(sheets, name)


def propensity_values(sheets: Sheets, roles: Roles) -> np.ndarray:
    name = roles[Role.PROPENSITY]
    values = only_numbers(sheets, name)
    return np.exp(np.minimum(values, _HIGHEST_LOG)) if is_log_propensity(name) else values


def infer_action(
    sheets: Sheets, roles: Roles, settings: ReadingSettings, task: TaskSpec | None, notes: Notes
) -> ActionSpec | None:
    """Returns the spec of the actions, or None for one column of whole numbers, which state no range."""
    names = roles.columns(Role.ACTION)
    if task and (task.action.parts or task.action.counts):
        box = task.action.box
        return task.action.with_box(box_action(box.shape)) if box else task.action
    is_open = len(names) > 1 and not (task and task.action.continuous)
    if is_open and (composite := _composite_action(sheets, names, settings, notes)):
        return composite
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


def _composite_action(
    sheets: Sheets, names: list[str], settings: ReadingSettings, notes: Notes
) -> ActionSpec | None:
    """Returns an action with a part for each column, if any of them holds words or is listed as categorical."""
    categorical = expand(sheets.first, settings.columns.categorical, "categorical")
    keys = list(map(part_name, names))
    parts = []
    for name, key in zip(names, keys if len(set(keys)) == len(keys) else names, strict=True):
        values, is_text = numbers(sheets, name)
        spec = box_action(())
        if is_text.sum() > np.isfinite(values).sum():
            labels = _labels_in_column(sheets, name, notes)
            spec = ActionSpec(len(labels), labels=labels) if labels else spec
        elif name in categorical:
            spec = taken_actions(np.unique(values[np.isfinite(values)]).astype(int).tolist())
        parts.append(ActionPart((key,), spec))
    action = ActionSpec.of_parts(parts)
    return action if action.counts else None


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

    A few can be spared. If many steps lack one, or those of one action or those that end the task, an empty cell
    means something, and the log is in doubt.
    """
    is_step = ~ends.final_observation
    names = [*outcomes.action_columns, *roles.columns(Role.REWARD), *roles.columns(Role.COST)]
    actions = outcomes.actions.reshape(len(sheets), -1)
    for name, values in zip(names, [*actions.T, outcomes.rewards], strict=True):
        missing = np.isnan(values)[order.rows] & is_step
        if not missing.any():
            continue
        groups = {"steps that end the task": ends.terminated}
        if name == roles.payoff:
            meaning = "If that stands for 0, set dataset.missing_reward=0."
            groups |= _steps_of_commonest_action(sheets, names[0], actions[order.rows, 0], order, missing)
        elif len(names) == 2:
            meaning = "If that stands for doing nothing, name that action with dataset.missing_action."
        else:
            meaning = "If that stands for a value, fill it in."
        suspects = [(text, steps) for text, steps in groups.items() if _gather_in(steps, missing, is_step)]
        if missing.sum() > max(2, SPARED_SHARE * is_step.sum()):
            suspects.append(("steps", is_step))
        if not suspects:
            problem = f" ({missing.sum():,} such rows). They are dropped as steps. {meaning}"
            notes.warn(str(sheets.error(order.rows[missing.argmax()], name, problem)))
            continue
        description, steps = suspects[0]
        lacking = missing & steps
        problem = (
            f", as in {lacking.sum():,} of the {steps.sum():,} {description}. {meaning} To drop these steps, set "
            "dataset.drop_incomplete_rows=true."
        )
        notes.doubt(str(sheets.error(order.rows[lacking.argmax()], name, problem)))


def _steps_of_commonest_action(
    sheets: Sheets, name: str, actions: np.ndarray, order: RowOrder, missing: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the steps that took the action which most of the `missing` rows took, by their description."""
    acted = missing & ~np.isnan(actions)
    if not acted.any():
        return {}
    values, counts = np.unique(actions[acted], return_counts=True)
    steps = actions == values[counts.argmax()]
    label = sheets.cells_at(name, order.rows[[steps.argmax()]])[0].as_py()
    return {f"steps with the action {label!r}": steps}


def _gather_in(steps: np.ndarray, missing: np.ndarray, is_step: np.ndarray) -> bool:
    """Returns whether more of the `missing` values are in these steps than chance would put there."""
    share = np.count_nonzero(steps & is_step) / is_step.sum()
    total = int(missing.sum())
    inside = np.count_nonzero(steps & missing)
    if inside <= 2 or share == 1:
        return False
    if inside > steps.sum() / 2 or (inside == total and is_no_coincidence(share, total)):
        return True
    return bool(inside > share * total + 4.5 * np.sqrt(total * share * (1 - share)) + 2)


def check_propensities(
    sheets: Sheets, roles: Roles, outcomes: Outcomes, action: ActionSpec | None, notes: Notes
) -> None:
    """Leaves the propensities out, with a warning, unless every step has a valid one.

    Raises `InputError` for an invalid one in a column that the user named.
    """
    name = roles[Role.PROPENSITY]
    values = propensity_values(sheets, roles)
    is_step = outcomes.acted & ~np.isnan(outcomes.rewards)
    is_density = bool(action and action.box)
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
