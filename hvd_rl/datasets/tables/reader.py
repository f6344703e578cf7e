"""Tables as episodes. A row holds an observation, the action taken from it, and what followed that action."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing, reading
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import NO_SUCCESSOR, Notes
from hvd_rl.datasets.steps import Spans, Steps, block_of, block_parts, judge_ends, spans_of
from hvd_rl.datasets.tables.cells import flag_values, only_numbers
from hvd_rl.datasets.tables.episode_order import Order, order_rows
from hvd_rl.datasets.tables.features import (
    column_at,
    describe_feature,
    encode,
    encode_actions,
    spec_of,
    width_of,
)
from hvd_rl.datasets.tables.loading import load_table, with_vectors_spread
from hvd_rl.datasets.tables.roles import Roles, assign_roles, expand, header_keys
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec

_FLAGS = ("terminated", "truncated", "done")
_INCOMPLETE = "a feature, the action or the reward is missing"
_GAP = "the next step is missing (if the step column holds times, set dataset.columns.time)"
_FINAL_ADVICE = (
    " in a final observation, which the episode's last step needs. "
    "Fill it in, or leave the column out with dataset.columns.ignore=[{}]."
)
_DROP_ADVICE = ". Fill it in, or set dataset.drop_incomplete_rows=true."


@dataclass
class _Rows:
    """In the order of episodes and time, with NaN for what is missing."""

    now: np.ndarray
    after: np.ndarray | None
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    closing: np.ndarray  # the row is only an episode's final observation


def open_tables(files: list[Path], settings: ReadingSettings, task: TaskSpec | None) -> Log:
    notes = Notes()
    sheets = _load(files, settings, notes)
    features = list(task.observation.features) if task else []
    roles = assign_roles(sheets, settings.columns, [feature.name for feature in features], notes)
    columns = roles.columns
    if not features:
        listed = expand(sheets.tables[0], settings.columns.categorical, "categorical")
        features = [
            describe_feature(sheets, name, roles.successors.get(name), name in listed, notes)
            for name in roles.features
        ]
    labels = (task.action.labels if task else ()) or settings.action_labels or ()
    actions, labels = encode_actions(sheets, columns["action"], labels, notes)
    rewards = only_numbers(sheets, columns["reward"])
    blank = np.isnan(actions) & np.isnan(rewards)
    terminated, truncated, unclear = _ends(sheets, columns, blank, notes)
    order = order_rows(sheets, columns, terminated | truncated, blank, settings)
    now = encode(sheets, features, roles.features)[order.rows]
    idle = blank[order.rows]
    if not task and settings.columns.features is None:
        features, now = _without_step_columns(sheets, features, roles, now, idle, idle & order.last, notes)
        roles = replace(roles, features=[feature.name for feature in features])
    after = _successors(sheets, features, roles, order, now)
    actions, rewards, terminated, truncated = (
        a[order.rows] for a in (actions, rewards, terminated, truncated)
    )
    rows = _Rows(
        now,
        after,
        actions,
        rewards,
        terminated,
        truncated,
        idle & order.last & ~np.isnan(now).any(axis=1),
    )
    _move_closing_flags(rows, order)
    _require_sound(sheets, features, roles, order, rows, settings.drop_incomplete_rows, notes)
    bounds = np.append(0, np.flatnonzero(order.last) + 1)  # of the episodes' rows
    limit = settings.time_limit_steps
    if unclear or (limit and "truncated" not in columns and "done" not in columns):
        _judge_ends(sheets, rows, order, bounds, limit, notes)
    spec, read = spec_of(features), partial(_read, rows, order, bounds, "episode" not in columns)
    parts = block_parts(np.diff(bounds), spec, lambda number: sheets.place(order.rows[bounds[number]]), read)
    return Log("table", files, spec, ActionSpec(len(labels), labels=labels) if labels else None, parts, notes)


def _load(files: list[Path], settings: ReadingSettings, notes: Notes) -> Sheets:
    tables = [
        with_vectors_spread(load_table(file, settings, header_keys(settings.columns))) for file in files
    ]
    if not any(map(len, tables)):
        raise Unreadable("has no rows below a header.")
    for table in tables:
        for warning in table.warnings if len(table) else [f"Not read: {table.file}: has no rows."]:
            notes.warn(warning)
    return Sheets([table for table in tables if len(table)])


def _ends(
    sheets: Sheets, columns: dict[str, str], blank: np.ndarray, notes: Notes
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Terminated, truncated, and whether one flag has to stand for both."""
    marked = dict.fromkeys(_FLAGS, np.zeros(len(sheets), bool))
    present = [role for role in _FLAGS if role in columns]
    for role in present:
        values = flag_values(sheets, columns[role])
        # People may mark only the ends. Among zeros, though, an empty cell is a lost value.
        if (values == 0).any() and (lost := np.isnan(values) & ~blank).any():
            raise sheets.error(lost.argmax(), columns[role], ", though other rows say true or false.")
        marked[role] = values == 1
    terminated, truncated, done = marked.values()
    if "terminated" in present:
        return terminated, truncated | done, False
    if "done" not in present:
        notes.warn(
            f"{sheets.tables[0].file}: has no `terminated` column, so no step counts as the end of the task. "
            "If one column says so, name it with dataset.columns.terminated."
        )
    # Beside `truncated`, `done` is either the other kind of end or both kinds.
    return done if (truncated & ~done).any() else done & ~truncated, truncated, present == ["done"]


def _without_step_columns(
    sheets: Sheets,
    features: list[Feature],
    roles: Roles,
    now: np.ndarray,
    idle: np.ndarray,
    final: np.ndarray,
    notes: Notes,
) -> tuple[list[Feature], np.ndarray]:
    """A column that every step has and every final observation lacks is about the step, as the reward is."""
    if final.sum() < 2:
        return features, now
    widths, missing = list(map(width_of, features)), np.isnan(now)
    absent = missing[final].all(axis=0) & ~missing[~idle].any(axis=0)
    absent &= np.repeat([name not in roles.successors for name in roles.features], widths)
    if absent.all() or not absent.any():
        return features, now
    left_out = absent[np.cumsum(widths) - 1]
    notes.warn(
        f"{sheets.tables[0].file}: left out, as empty in every final observation: "
        f"{listing(compress(roles.features, left_out))}. To confirm, set dataset.columns.ignore."
    )
    return list(compress(features, ~left_out)), now[:, ~absent]


def _successors(
    sheets: Sheets, features: list[Feature], roles: Roles, order: Order, now: np.ndarray
) -> np.ndarray | None:
    if not roles.successors:
        return None
    after = encode(sheets, features, [roles.successors.get(name, name) for name in roles.features])[
        order.rows
    ]
    lacking = np.repeat(
        [name not in roles.successors for name in roles.features], list(map(width_of, features))
    )
    changes = (np.abs(np.diff(now[:, lacking], axis=0)) > 0) & ~order.last[:-1, None]
    if changes.any():
        name = column_at(features, roles.features, np.flatnonzero(lacking)[changes.any(axis=0).argmax()])
        raise Unreadable(
            f"has `{next(iter(roles.successors.values()))}`, but no such column for `{name}`, "
            "which changes within an episode. Add it, or leave one out with dataset.columns.ignore."
        )
    return after


def _move_closing_flags(rows: _Rows, order: Order) -> None:
    """A flag on a final observation is about the step that led to it."""
    reached = np.flatnonzero(order.followed[:-1] & rows.closing[1:])
    for marks in (rows.terminated, rows.truncated):
        marks[reached] |= marks[reached + 1]
        marks[rows.closing] = False


def _require_sound(
    sheets: Sheets,
    features: list[Feature],
    roles: Roles,
    order: Order,
    rows: _Rows,
    may_drop: bool,
    notes: Notes,
) -> None:
    missing = np.isnan(rows.now)
    observed = order.last & np.isnan(rows.actions) & np.isnan(rows.rewards) & ~missing.all(axis=1)
    if (lacking := missing & observed[:, None]).any():
        row, element = np.unravel_index(lacking.argmax(), lacking.shape)
        name = column_at(features, roles.features, element)
        error = sheets.error(order.rows[row], name, _FINAL_ADVICE.format(name))
        if not may_drop:
            raise error
        notes.warn(str(error))
    final = order.last | np.append(rows.closing[1:], False)
    if (early := (rows.terminated | rows.truncated) & ~final).any():
        row = order.rows[early.argmax()]
        name = next(
            roles.columns[r]
            for r in _FLAGS
            if r in roles.columns and flag_values(sheets, roles.columns[r])[row] == 1
        )
        advice = (
            ""
            if roles.columns.keys() & {"step", "time"}
            else " If rows are out of order, set dataset.columns.step."
        )
        raise sheets.error(
            row, name, f", but its episode goes on in {sheets.place(order.rows[early.argmax() + 1])}.{advice}"
        )
    if may_drop:
        return
    # A successor may be absent altogether where the episode stops.
    vectors = [(missing, roles.features)]
    if rows.after is not None:
        names = [roles.successors.get(name, name) for name in roles.features]
        vectors.append((np.isnan(rows.after) & ~final[:, None], names))
    for missing, names in vectors:
        if missing.any():
            row, element = np.unravel_index(missing.argmax(), missing.shape)
            raise sheets.error(order.rows[row], column_at(features, names, element), _DROP_ADVICE)
    for role, values in (("action", rows.actions), ("reward", rows.rewards)):
        if (missing := np.isnan(values) & ~rows.closing).any():
            raise sheets.error(order.rows[missing.argmax()], roles.columns[role], _DROP_ADVICE)


def _judge_ends(
    sheets: Sheets, rows: _Rows, order: Order, bounds: np.ndarray, limit: int | None, notes: Notes
) -> None:
    first, final = bounds[:-1], bounds[1:] - 1 - rows.closing[order.last]
    ended = (final >= first) & rows.terminated[final]
    first, final = first[ended], final[ended]
    lengths = (final - first if order.steps is None else order.steps[final] - order.steps[first]) + 1
    spans = Spans(first, final + 1, rows.terminated[final], np.zeros(len(final), bool))
    too_long = first[lengths > (limit or np.inf)]
    with reading(sheets.place(order.rows[too_long[0] if len(too_long) else 0])):
        spans = judge_ends(spans, lengths, limit, notes)
    rows.terminated[final], rows.truncated[final] = spans.terminated, spans.truncated


def _read(
    rows: _Rows, order: Order, bounds: np.ndarray, unmarked: bool, episodes: slice, notes: Notes
) -> EpisodeBlock:
    own = slice(bounds[episodes.start], bounds[episodes.stop])
    now, followed, terminated = rows.now[own], order.followed[own], rows.terminated[own]
    after = np.where(followed[:, None], np.roll(now, -1, axis=0), np.float32("nan"))
    if rows.after is not None:
        after = np.where(np.isnan(rows.after[own]).any(axis=1, keepdims=True), after, rows.after[own])
    complete = ~(np.isnan(now).any(axis=1) | np.isnan(rows.actions[own]) | np.isnan(rows.rewards[own]))
    usable = complete & (terminated | ~np.isnan(after).any(axis=1))
    gap = (complete & ~usable & ~followed & ~order.last[own]).sum()
    notes.drop(_INCOMPLETE, (~complete & ~rows.closing[own]).sum())
    notes.drop(_GAP, gap)
    notes.drop(NO_SUCCESSOR, (complete & ~usable).sum() - gap)
    steps = Steps((now,), rows.actions[own], rows.rewards[own], (after,)).rows(usable)
    linked = followed & np.roll(usable, -1)
    spans = spans_of(terminated[usable], rows.truncated[own][usable], ~linked[usable])
    numbers = order.episode[own][usable][spans.starts]
    names = [order.names[number] for number in numbers.tolist()]
    return block_of(names, steps, spans, notes, groups=numbers - episodes.start, breaks_are_resets=unmarked)
