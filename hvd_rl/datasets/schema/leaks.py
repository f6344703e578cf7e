"""Keeps from the policy the columns of a table that tell of a step's outcome, or that only number the rows."""

import re
from collections.abc import Collection

import numpy as np

from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues import hindsight
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS
from hvd_rl.datasets.schema.clues.sequences import is_named_like_calendar, is_named_like_id
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.fitting import advice_for_feature, advice_for_leak, fits
from hvd_rl.datasets.schema.flags import allows_some_action
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.outcomes import Outcomes, propensity_values
from hvd_rl.datasets.schema.roles import END_FLAGS, Roles
from hvd_rl.datasets.schema.table_values import (
    MOST_COLUMNS,
    SAMPLE_ROWS,
    comparable_values,
    spread,
    text_codes,
)
from hvd_rl.datasets.schema.usual_names import Container, further_matches, is_usual_name
from hvd_rl.datasets.tables.cells import numbers
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Sheets

_PAYOFF_WORD = re.compile("reward|return|^rtg$")
_CHOICE_WORD = re.compile("price|cost|discount|offer|dose|amount|treatment|channel|variant|chosen|decision")
_OBSERVATION_WORD = re.compile(r"obs|state|^[sx]$|\[")


def adopt_goes_on_flag(sheets: Sheets, roles: Roles, order: RowOrder, trusted: Collection[str]) -> bool:
    """Gives the role of a goes-on flag to a column that is 0 only where episodes stop. Returns whether one got it.

    That may be a `discount`, or the mask of the next observation, where it allows no action.
    """
    if roles.is_settled(Role.CONTINUES):
        return False
    stops = _stops(sheets, roles, order)
    candidates = [name for name in [*roles.features, *roles.spare] if name not in trusted]
    flags = {
        name: numbers(sheets, name).values
        for name, _ in further_matches(Role.CONTINUES, candidates, Container.TABLE)
    }
    if Role.NEXT_ALLOWED in roles and not roles.has_any(*END_FLAGS):
        flags[roles[Role.NEXT_ALLOWED]] = allows_some_action(sheets, roles.columns(Role.NEXT_ALLOWED)) * 1.0
    for name, values in flags.items():
        zeros = values[order.rows] == 0
        if fits(Role.CONTINUES, values) and zeros.any() and stops[zeros].all() and not stops.all():
            roles.reassign(name, Role.CONTINUES, Evidence(Basis.VALUES, "it is 0 only where episodes stop"))
            return True
    return False


def _stops(sheets: Sheets, roles: Roles, order: RowOrder) -> np.ndarray:
    """Returns the rows that no step follows: the last of episodes, or those whose successor is not the next row."""
    stops = order.last.copy()
    if Role.EPISODE not in roles:
        for feature, successor in list(roles.successors.items())[:MOST_COLUMNS]:
            now = numbers(sheets, feature).values[order.rows]
            after = numbers(sheets, successor).values[order.rows]
            stops[:-1] |= np.abs(after[:-1] - now[1:]) > 0
    return stops


def check_marks_of_last_rows(
    sheets: Sheets, roles: Roles, order: RowOrder, idle: np.ndarray, trusted: Collection[str], notes: Notes
) -> None:
    """Doubts a column that keeps one value until an episode's last step, since it tells how that step ended."""
    final = idle[order.rows] & order.last
    ends = _stops(sheets, roles, order) | np.append(final[1:], False)
    has_flag = roles.has_any(Role.TERMINATED, Role.CONTINUES)
    inner_rows = spread(order.rows[~ends])
    candidates = roles.features if has_flag else [*roles.features, *roles.spare]
    for name in candidates[:MOST_COLUMNS]:
        if (
            name in trusted
            or name in roles.successors
            or len(sheets.cells_at(name, inner_rows).unique()) != 1
        ):
            continue
        marked = hindsight.marked_last_rows(text_codes(sheets, name)[order.rows], ends)
        if marked is None or (roles.has_any(*END_FLAGS) and _is_known_in_time(marked & ~final, order, final)):
            continue
        if is_usual_name(name, *END_FLAGS) and roles.has_any(*END_FLAGS) and name not in roles.spare:
            roles.leave_out(Role.FEATURE, [name], Evidence(Basis.VALUES, "it is one more flag of the ends"))
            continue
        advice = advice_for_leak(name, roles.is_set_by_user(Role.FEATURE))
        if not has_flag:
            advice = (
                f"If it says that the task ended, set {_setting_of_flag(sheets, name, order.rows[marked])}. If it "
                f"tells of another outcome, set dataset.columns.ignore=[{name}]. {advice_for_feature(name)}"
            )
        problem = (
            f", and departs from its usual value only at the ends of episodes ({marked.sum():,} times). "
        )
        notes.doubt(str(sheets.error(order.rows[marked.argmax()], name, problem + advice)))


def _is_known_in_time(marked: np.ndarray, order: RowOrder, final: np.ndarray) -> bool:
    """Returns whether the marked steps are none, or follow from the count of steps, as `is_last_month` does."""
    lengths = np.diff(order.bounds) - final[order.last]
    is_marked = np.add.reduceat(marked, order.bounds[:-1]) > 0
    return not marked.any() or lengths.max() <= 2 or bool((is_marked == (lengths == lengths.max())).all())


def _setting_of_flag(sheets: Sheets, name: str, marked_rows: np.ndarray) -> str:
    values = numbers(sheets, name).values
    if fits(Role.TERMINATED, values) and (values[marked_rows] == 1).all():
        return f"dataset.columns.terminated={name}"
    if fits(Role.CONTINUES, values) and (values[marked_rows] == 0).all():
        return f"dataset.columns.continues={name}"
    texts = listing(sheets.cells_at(name, marked_rows).unique().to_pylist(), 5).replace(", ", ",")
    return f"dataset.columns.terminated={name} dataset.terminal_values=[{texts}]"


def check_unread_times(sheets: Sheets, roles: Roles, order: RowOrder, notes: Notes) -> None:
    """Doubts a `time` beside the steps that does not grow with them, as a duration does not."""
    name = roles.column(Role.TIME)
    if not name or name_key(name) not in ("time", "ts") or Role.STEP not in roles or roles.spare:
        return
    falls = np.diff(numbers(sheets, name).values[order.rows])[order.followed[:-1]] < 0
    if falls.sum() > max(2, len(falls) / 10) and not roles.is_set_by_user(Role.TIME):
        notes.doubt(
            f"{sheets.first.file}: `{name}` does not grow with the steps, so it is no clock. To leave it out, set "
            f"dataset.columns.ignore=[{name}]. {advice_for_feature(name)}"
        )


def set_aside_outcomes(
    sheets: Sheets, roles: Roles, order: RowOrder, outcomes: Outcomes, trusted: Collection[str], notes: Notes
) -> None:
    """Leaves out the features that plainly repeat the action or the reward, or only number rows or episodes.

    One that gives the reward away under another name is in doubt.
    """
    if len(sheets) < FEWEST_ROWS:
        return
    rows = order.rows[:SAMPLE_ROWS]
    last = np.append(order.last[: len(rows) - 1], True)
    actions = outcomes.actions.reshape(len(sheets), -1)[rows, 0]
    rewards = outcomes.rewards[rows]
    are_chosen = roles.is_set_by_user(Role.FEATURE)
    # A behaviour policy that never explores may itself have tied its actions to a feature.
    explores = Role.PROPENSITY in roles and bool(np.mean(propensity_values(sheets, roles) < 0.99) > 0.5)
    columns = {name: comparable_values(sheets, name)[rows] for name in roles.features[:MOST_COLUMNS]}
    # An infinite value is refused later, with its line.
    columns = {name: values for name, values in columns.items() if not np.isinf(values).any()}

    def leave_out(name: str, reason: str, *, is_plain: bool) -> None:
        if name in trusted or name in roles.successors or len(roles.features) == 1:
            return
        if is_plain and not are_chosen:
            roles.leave_out(Role.FEATURE, [name], Evidence(Basis.VALUES, f"it {reason}"))
            del columns[name]
        else:
            notes.doubt(f"{sheets.first.file}: `{name}` {reason}. {advice_for_leak(name, are_chosen)}")

    for name, values in list(columns.items()):
        names_payoff = bool(_PAYOFF_WORD.search(name_key(name)))
        if not are_chosen and (reason := _numbering(sheets, name, values, order, last)):
            leave_out(name, reason, is_plain=True)
        elif "action" in name.casefold() and hindsight.is_copy(values, actions):
            leave_out(name, "repeats the row's action", is_plain=True)
        elif names_payoff and hindsight.is_copy(values, rewards):
            leave_out(name, "repeats the row's reward", is_plain=True)
        elif reason := hindsight.sum_of_rewards(values, rewards, last | ~order.followed[: len(rows)]):
            leave_out(name, reason, is_plain=names_payoff)
        elif (explores or _CHOICE_WORD.search(name_key(name))) and hindsight.follows_from(values, actions):
            leave_out(name, "has one value for each action, so it may describe the choice", is_plain=False)
    parts = hindsight.parts_of_reward(columns, actions, rewards)
    if parts and not set(parts) & {*trusted, *roles.successors}:
        notes.doubt(
            f"{sheets.first.file}: the row's own reward can be told from {listing(f'`{name}`' for name in parts)}. "
            + advice_for_leak(",".join(parts), are_chosen)
        )


def _numbering(
    sheets: Sheets, name: str, values: np.ndarray, order: RowOrder, last: np.ndarray
) -> str | None:
    """Says how a column only numbers the rows or the episodes, if it does."""
    if order.last.sum() < 2 or _OBSERVATION_WORD.search(name_key(name)) or is_named_like_calendar(name):
        return None
    in_file_order = comparable_values(sheets, name)[:SAMPLE_ROWS]
    is_text = numbers(sheets, name).is_text.any()
    is_id = is_named_like_id(name)
    if (not is_text and hindsight.counts_rows(in_file_order)) or (
        is_id and len(np.unique(values)) == len(values)
    ):
        return "only numbers the rows"
    if (is_id or not is_text) and hindsight.counts_episodes(values, last, any_ids=is_id):
        return "only numbers the episodes"
    return None
