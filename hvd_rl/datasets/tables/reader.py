"""Tables as episodes. A row holds an observation, the action taken from it, and what followed that action."""

import re
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.action_range import taken_actions
from hvd_rl.datasets.steps import block_parts, differing
from hvd_rl.datasets.tables.actions import read_actions, read_propensities
from hvd_rl.datasets.tables.allowed import flag_count, read_masks
from hvd_rl.datasets.tables.cells import only_numbers
from hvd_rl.datasets.tables.ends import FLAGS, read_ends
from hvd_rl.datasets.tables.episode_order import Order, one_step_order, order_rows
from hvd_rl.datasets.tables.features import (
    describe_feature,
    encode,
    missing_features,
    note_missing,
    spec_of,
    value_count,
)
from hvd_rl.datasets.tables.future import without_future
from hvd_rl.datasets.tables.gathering import load_sheets
from hvd_rl.datasets.tables.roles import Roles, assign_roles, expand
from hvd_rl.datasets.tables.rows import Rows
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec

_FINAL_ADVICE = (
    " in a final observation, and in no step. If it describes the step, as the reward does, "
    "leave it out with dataset.columns.ignore=[{}]."
)


def open_tables(files: list[Path], settings: ReadingSettings, task: TaskSpec | None) -> Log:
    log = _log_of(files, settings, task)
    pa.default_memory_pool().release_unused()  # Arrow would keep the cells' memory for the whole job
    return log


def _log_of(files: list[Path], settings: ReadingSettings, task: TaskSpec | None) -> Log:
    notes = Notes()
    known = list(task.observation.features) if task else []
    chosen = bool(known) or settings.columns.features is not None
    sheets = load_sheets(files, settings, [feature.name for feature in known], notes)
    masked = bool(task and task.masked)
    roles = assign_roles(sheets, settings.columns, [feature.name for feature in known], notes, masked=masked)
    columns = roles.columns
    labels = (task.action.labels if task else ()) or settings.action_labels or ()
    actions, action = read_actions(sheets, roles.actions, labels, settings, notes)
    rewards = only_numbers(sheets, columns["reward"])
    acted = ~np.isnan(actions).reshape(len(sheets), -1).all(axis=1)
    idle = ~acted & np.isnan(rewards)
    ends = read_ends(sheets, roles, idle, settings, notes)
    if ends.one_step:
        order = one_step_order(sheets, columns)
    else:
        order = order_rows(
            sheets, columns, ends.terminated | ends.truncated, ends.lost, idle, settings, notes
        )
        marked = bool(columns.keys() & {"episode", "step"}) or columns.keys() >= {"truncated", "terminated"}
        roles = without_future(sheets, roles, order, idle, notes, chosen=chosen, marked=marked)
    roles = roles if chosen else _without_blank_columns(sheets, roles, notes)
    features = known or _described(sheets, roles, settings, notes)
    now = encode(sheets, features, roles.features, notes, order.rows)
    final = idle[order.rows] & order.last
    if not chosen:
        features, now = _without_step_columns(sheets, features, roles, now, idle[order.rows], final, notes)
        roles = replace(roles, features=[feature.name for feature in features])
    missing, strict = missing_features(now, features), settings.drop_incomplete_rows
    closing = final.copy()
    closing[final] = ~(missing[final].any(axis=1) if strict else missing[final].all(axis=1))
    _warn_of_final_blanks(sheets, roles, order, missing, final, notes)
    if not known and not strict:
        lacking = set(np.flatnonzero(missing.any(axis=0)).tolist())
        features = [replace(f, nullable=index in lacking) for index, f in enumerate(features)]
    if not strict:
        note_missing(sheets.tables[0].file, missing, features, notes)
    outcomes = (array[order.rows] for array in (actions, rewards, ends.terminated, ends.truncated, ends.lost))
    rows = Rows(order, now, *outcomes, closing, strict, "episode" not in columns)  # type: ignore[call-arg]
    if roles.successors:
        rows.after, rows.has_after = _successors(sheets, features, roles, order, now, notes)
    rows.move_closing_flags()
    rows.require_final_flags(sheets, roles)
    if not strict:
        rows.report_lost_outcomes(sheets, roles, notes)
    limit = settings.time_limit_steps
    if (ends.one_flag or (limit and not columns.keys() & {"truncated", "done"})) and not (
        ends.one_step and (settings.one_step or not columns.keys() & FLAGS)
    ):
        rows.judge_ends(sheets, limit, notes)
    if name := columns.get("propensity"):
        density, named = bool(action and action.low), bool(settings.columns.propensity)
        steps = acted & ~np.isnan(rewards)
        propensities = read_propensities(sheets, name, steps, notes, density=density, named=named)
        rows.propensities = None if propensities is None else propensities[order.rows]
    spec, places = spec_of(features), sheets.places(order.rows[order.bounds[:-1]])
    parts = block_parts(np.diff(order.bounds), spec, places, rows.read)
    log = Log("table", files, spec, action, parts, notes)
    if not ends.one_step:
        used = ("episode", "step" if "step" in columns else "time")
        log.row_order = {role: columns[role] for role in used if role in columns}
        if order.steps is not None:  # nearly all episodes have begun by then
            log.row_order["first_step"] = int(
                np.quantile(order.steps[order.bounds[:-1]], 0.9, method="lower")
            )
    if roles.allowed:
        log.masked_actions = action or _numbered_actions(sheets, roles, actions[acted], settings, task)
        _add_masks(rows, sheets, roles, log.masked_actions, ~idle, notes)
        log.mask_width = log.masked_actions.count
        log.allowed_column = re.sub(r"\[\d+\]$", "", roles.allowed[0])
    return log


def _described(sheets: Sheets, roles: Roles, settings: ReadingSettings, notes: Notes) -> list[Feature]:
    listed = expand(sheets.tables[0], settings.columns.categorical, "categorical")
    return [
        describe_feature(sheets, name, roles.successors.get(name), name in listed, notes)
        for name in roles.features
    ]


def _without_blank_columns(sheets: Sheets, roles: Roles, notes: Notes) -> Roles:
    """Nothing can be learned from a column without values, or from the stray key of one record."""
    fewest = 2 if len(sheets) > 3 else 1
    blank = [name for name in roles.features if value_count(sheets, name) < fewest]
    if not blank or blank == roles.features:
        return roles
    notes.warn(f"{sheets.tables[0].file}: left out, as having a value in one row or none: {listing(blank)}.")
    successors = {name: later for name, later in roles.successors.items() if name not in blank}
    return replace(
        roles, features=[name for name in roles.features if name not in blank], successors=successors
    )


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
    missing = missing_features(now, features)
    absent = missing[final].all(axis=0) & ~missing[~idle].any(axis=0)
    absent &= [name not in roles.successors for name in roles.features]
    if absent.all() or not absent.any():
        return features, now
    notes.warn(
        f"{sheets.tables[0].file}: left out, as empty in every final observation: "
        f"{listing(compress(roles.features, absent))}. To confirm, set dataset.columns.ignore."
    )
    return list(compress(features, ~absent)), now[:, ~absent.repeat([f.width for f in features])]


def _warn_of_final_blanks(
    sheets: Sheets, roles: Roles, order: Order, missing: np.ndarray, final: np.ndarray, notes: Notes
) -> None:
    if final.any():
        lacking = missing & ~missing[~final].any(axis=0) & ~missing.all(axis=1, keepdims=True)
        if lacking.any():
            row, feature = np.unravel_index(lacking.argmax(), lacking.shape)
            name = roles.features[feature]
            notes.warn(str(sheets.error(order.rows[row], name, _FINAL_ADVICE.format(name))))


def _successors(
    sheets: Sheets, features: list[Feature], roles: Roles, order: Order, now: np.ndarray, notes: Notes
) -> tuple[np.ndarray, np.ndarray]:
    """The next observations that the rows hold, and which rows hold one."""
    names = [roles.successors.get(name, name) for name in roles.features]
    after = encode(sheets, features, names, notes, order.rows)
    source = np.repeat(np.arange(len(features)), [feature.width for feature in features])
    stated = np.array([name in roles.successors for name in roles.features])[source]
    within = ~order.last[:-1]
    if "episode" not in roles.columns:
        within &= ~differing(after[:-1, stated], now[1:, stated])
    if (changes := (np.abs(np.diff(now[:, ~stated], axis=0)) > 0)[within].any(axis=0)).any():
        raise Unreadable(
            f"has `{next(iter(roles.successors.values()))}`, but no such column for "
            f"`{roles.features[source[~stated][changes.argmax()]]}`, which changes within an episode. "
            "Add it, or leave one out with dataset.columns.ignore."
        )
    return after, ~np.isnan(after[:, stated]).all(axis=1)


def _numbered_actions(
    sheets: Sheets, roles: Roles, taken: np.ndarray, settings: ReadingSettings, task: TaskSpec | None
) -> ActionSpec:
    """The actions that a mask's elements stand for."""
    if count := settings.action_count or flag_count(sheets, roles.allowed):
        return ActionSpec(count, settings.action_start or 0)
    return (
        task.action if task and task.action.discrete else taken_actions(np.unique(taken).astype(int).tolist())
    )


def _add_masks(
    rows: Rows, sheets: Sheets, roles: Roles, action: ActionSpec, acting: np.ndarray, notes: Notes
) -> None:
    if not action.discrete:
        raise Unreadable(f"`{roles.allowed[0]}` lists allowed actions, but the actions are quantities.")
    rows.masks = read_masks(sheets, roles.allowed, action, notes, acting)[rows.order.rows]
    if roles.next_allowed:
        rows.next_masks = read_masks(sheets, roles.next_allowed, action, Notes())[rows.order.rows]
