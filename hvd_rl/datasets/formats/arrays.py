"""Named arrays in an npz or HDF5 file: the layouts of D4RL, Stable-Baselines and imitation, and their like."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import Spans, Steps, block_parts, differing, judge_ends
from hvd_rl.datasets.formats.env_columns import files_by_env
from hvd_rl.datasets.formats.flat import Arrays, FlatRows, all_actions, column, flat_log
from hvd_rl.datasets.formats.written_rows import (
    flagged_ends,
    in_written_order,
    row_blocks,
    with_flags_on_last_row,
    with_observations_paired,
    with_rows,
    without_padding,
    without_repeats,
)
from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.ignoring import is_ignored
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.precision import check_field
from hvd_rl.datasets.schema.allowed import check_actions_are_allowed
from hvd_rl.datasets.schema.array_ends import ArrayRows, infer_array_ends
from hvd_rl.datasets.schema.arrays import (
    END_MARKS,
    ArrayFile,
    array_report,
    assign_array_roles,
    layout_report,
)
from hvd_rl.datasets.schema.clues.autoreset import read_rollout
from hvd_rl.datasets.schema.end_rules import source_rows
from hvd_rl.datasets.schema.evidence import Basis, Ending, Evidence, Finding, Grouping, Layout, Role
from hvd_rl.datasets.schema.fitting import (
    check_flag_is_no_opposite,
    check_reward_is_no_cost,
    is_log_propensity,
)
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.values import MASK_KEY, field_of, flags, found_propensities, per_step
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ObservationSpec

# What `FlatRows` and the messages call the array of each role, whatever its key in the file.
_D4RL_NAMES = {
    Role.FEATURE: "observations",
    Role.ACTION: "actions",
    Role.REWARD: "rewards",
    Role.COST: "rewards",
    Role.ALLOWED: MASK_KEY,
}
_COMPARED_BYTES = 16 << 20  # of observations at a time
_SAMPLE_ROWS = 20_000
_SAMPLE_COLUMNS = 64


def open_arrays(file: ArrayFile, settings: ReadingSettings) -> list[Log]:
    """Returns the log in a file's arrays, or one for each env of a vector env.

    Unless a setting states its layout, each row is a step. `settled_logs` opens it again if all files show another.
    """
    if {"obs", "acts", "indices"} <= set(file.keys):
        return [_open_imitation(file, settings.time_limit_steps)]
    notes = Notes(refuses_at_once=settings.strict)
    roles = assign_array_roles(file, settings, notes)
    env_files = files_by_env(file, roles)
    if not env_files:
        return [_open_rows(file, roles, settings, notes)]
    logs = []
    for env, env_file in enumerate(env_files):
        notes = Notes(refuses_at_once=settings.strict)
        roles = assign_array_roles(env_file, settings, notes)
        logs.append(replace(_open_rows(env_file, roles, settings, notes), env=env))
    return logs


def _open_rows(file: ArrayFile, roles: Roles, settings: ReadingSettings, notes: Notes) -> Log:
    place = str(file.path)
    file = with_flags_on_last_row(file, roles)
    if paired := with_observations_paired(file, roles):
        file = paired
        roles = assign_array_roles(file, settings, notes)
    if settings.strict:
        file = without_padding(file, roles, settings, notes)
        file = without_repeats(in_written_order(file, roles, notes), roles, notes)
    arrays = _load_roles(roles, file)
    rows = FlatRows.of(arrays, notes, blank_actions=True)
    if (
        settings.strict
        and not settings.row_layout
        and (by_env := _env_by_env(file, roles, rows, settings, notes))
    ):
        file = by_env
        arrays = _load_roles(roles, file)
        rows = FlatRows.of(arrays, notes, blank_actions=True)
    if settings.strict:
        _check_precision(rows, settings.columns.ignore, place, notes)
    if Role.COST in roles:
        rows = replace(rows, steps=rows.steps._replace(rewards=0 - rows.steps.rewards.astype(float)))
    check_reward_is_no_cost(roles, rows.steps.rewards, place, notes)
    if rows.steps.masks is None:
        unfit = Evidence(Basis.VALUES, "it is no mask of discrete actions for each step")
        roles.leave_out(Role.ALLOWED, roles.columns(Role.ALLOWED), unfit)
    marks = _read_marks(file, roles, arrays, notes)

    notes.refuses_at_once = False  # Another layout may answer the doubts from here on.
    layout = Finding(Layout.STEP, Evidence(Basis.ASSUMED, "it is the usual layout"))
    if settings.row_layout:
        layout = Finding(Layout(settings.row_layout), Evidence.of_setting("row_layout"))
    values = ArrayRows(
        marks,
        actions=rows.steps.actions,
        rewards=rows.steps.rewards,
        continuous=bool(rows.action),
        sample=lambda: _first_rows(rows.steps.observations, len(rows.steps.actions)),
        resets=lambda: _resets(rows),
    )
    ends = infer_array_ends(file, roles, values, layout.answer, settings, notes)
    last = np.zeros(len(rows.steps.actions), bool)
    last[ends.spans.stops - 1] = True
    is_step = np.ones_like(last) if layout.answer is Layout.STEP else ~last

    def in_step_layout(role: Role, stored: np.ndarray) -> np.ndarray:
        if layout.answer is Layout.STEP:
            return stored
        return stored[source_rows(layout.answer, role, last, ~last)]

    steps = rows.steps._replace(
        actions=in_step_layout(Role.ACTION, rows.steps.actions),
        rewards=in_step_layout(Role.REWARD, rows.steps.rewards),
    )
    rows = replace(rows, steps=steps)
    if Role.PROPENSITY in roles:
        key = roles[Role.PROPENSITY]

        def read_propensities() -> np.ndarray:
            stored = column({"actions": steps.actions, key: file.load(key)}, key)
            stored = np.exp(stored) if is_log_propensity(key) else stored
            return np.where(is_step, in_step_layout(Role.PROPENSITY, stored), 1)

        rows = _with_propensities(rows, roles, read_propensities)
    if rows.steps.masks is not None:
        _check_masks(rows.steps, is_step, roles, settings, place, notes)

    report = array_report(file.keys, roles, ends.finding, layout)
    if layout.answer is Layout.STEP:
        log = flat_log("D4RL", file.path, rows, ends.spans, report)
        return replace(log, edges=ends.edges, flagged_rows=ends.flagged_rows)
    return flat_log("D4RL", file.path, rows, ends.spans, report, build=_block_with_final_rows)


def _env_by_env(
    file: ArrayFile, roles: Roles, rows: FlatRows, settings: ReadingSettings, notes: Notes
) -> ArrayFile | None:
    """Returns a vector env's rollout with each env's rows together, and none that a reset has put there.

    Returns None if the file needs no such change.
    """
    count = len(rows.steps.actions)
    flagged = flagged_ends(file, roles, count)
    if not (rows.steps.next_observations and flagged):
        return None
    never = np.zeros(count, bool)
    rollout = read_rollout(
        _first_rows(rows.steps.observations, count),
        _first_rows(rows.steps.next_observations, count),
        rows.steps.rewards,
        ended=np.any([*flagged.values()], axis=0),
        truncated=flagged.get(Role.TRUNCATED, never) & ~flagged.get(Role.TERMINATED, never),
        time_limit=None if Role.TRUNCATED in roles else settings.time_limit_steps,
    )
    steps = rollout.steps(notes) if rollout else None
    return None if steps is None else with_rows(file, count, steps)


def _check_precision(rows: FlatRows, ignored: list[str], place: str, notes: Notes) -> None:
    def blocks_of(leaf: Any) -> Iterator[np.ndarray]:
        return (block for _, block in row_blocks(leaf))

    for field, leaf in zip(rows.spec.fields, rows.steps.observations, strict=True):
        if leaf.dtype.itemsize > 4 and not is_ignored(field.path, ignored):
            check_field(field, partial(blocks_of, leaf), place, notes)


def _load_roles(roles: Roles, file: ArrayFile) -> Arrays:
    """Returns the arrays by D4RL's names. An observation of several arrays is a dict."""
    arrays = {}
    for role, name in _D4RL_NAMES.items():
        keys = roles.columns(role)
        if keys:
            arrays[name] = file.load(keys[0]) if len(keys) == 1 else {key: file.load(key) for key in keys}
    if roles.successors:
        successors = {feature: file.load(key) for feature, key in roles.successors.items()}
        arrays["next_observations"] = (
            successors[roles[Role.FEATURE]] if len(roles.features) == 1 else successors
        )
    return arrays


def _read_marks(file: ArrayFile, roles: Roles, arrays: Arrays, notes: Notes) -> dict[Role, np.ndarray]:
    """Returns the values of each array that marks episodes."""
    marks = {}
    for role in END_MARKS:
        if role not in roles:
            continue
        key = roles[role]
        values = column({"actions": arrays["actions"], key: file.load(key)}, key)
        if role is Role.TERMINATED:
            check_flag_is_no_opposite(roles, values, str(file.path), notes)
        if role in (Role.TERMINATED, Role.TRUNCATED, Role.DONE, Role.EPISODE_START):
            values = flags(values, key)
        elif role is Role.CONTINUES and ((values < 0) | (values > 1)).any():
            raise Unreadable(
                f"`{key}` has values outside 0 to 1, so it does not say whether the task goes on."
            )
        marks[role] = values
    return marks


def _with_propensities(rows: FlatRows, roles: Roles, read: Callable[[], np.ndarray]) -> FlatRows:
    """Adds the propensities. Faulty ones are an error later if the user named them, and are otherwise left out."""
    key = roles[Role.PROPENSITY]
    propensities: np.ndarray | None
    if roles.is_set_by_user(Role.PROPENSITY):
        propensities = read()
    else:
        propensities = found_propensities(read, len(rows.steps.actions), rows.action, rows.notes, key)
    if propensities is None:
        roles.leave_out(Role.PROPENSITY, [key], Evidence(Basis.VALUES, "some steps lack a valid propensity"))
    return replace(rows, steps=rows.steps._replace(propensities=propensities))


def _check_masks(
    steps: Steps, is_step: np.ndarray, roles: Roles, settings: ReadingSettings, place: str, notes: Notes
) -> None:
    """Checks the first masks against their actions. Values that are no flags or actions are refused later."""
    assert steps.masks is not None
    count = min(len(is_step), _SAMPLE_ROWS)
    masks = np.asarray(steps.masks[0:count])[is_step[:count]]
    taken = steps.actions[:count][is_step[:count]] - (settings.action_start or 0)
    if np.isin(masks, (0, 1)).all() and np.isin(taken, range(masks.shape[1])).all():
        check_actions_are_allowed(masks != 0, taken.astype(int), roles[Role.ALLOWED], place, notes)


def _first_rows(leaves: Sequence[Any], total: int) -> np.ndarray:
    """Returns some elements of the first observations as a matrix, without those of images."""
    count = min(total, _SAMPLE_ROWS)
    columns = [np.zeros((count, 0))]
    for leaf in leaves:
        if (
            count * leaf.dtype.itemsize * math.prod(leaf.shape[1:]) <= 4 * _COMPARED_BYTES
            and len(leaf.shape) <= 2
        ):
            columns.append(np.asarray(leaf[0:count]).reshape(count, -1)[:, :_SAMPLE_COLUMNS])
    return np.hstack(columns)[:, :_SAMPLE_COLUMNS]


def _resets(rows: FlatRows) -> np.ndarray:
    """Returns the rows whose next observation is not the following row's, which is how an unmarked end shows."""
    count = len(rows.steps.actions)
    is_reset = np.zeros(count, bool)
    if not rows.steps.next_observations:
        return is_reset
    for now, after in zip(rows.steps.observations, rows.steps.next_observations, strict=True):
        block_rows = max(1, _COMPARED_BYTES // (now.dtype.itemsize * int(np.prod(now.shape[1:]))))
        for start in range(0, count - 1, block_rows):
            stop = min(start + block_rows, count - 1)
            is_reset[start:stop] |= differing(after[start:stop], now[start + 1 : stop + 1])
    return is_reset


def _block_with_final_rows(ids: np.ndarray, steps: Steps, spans: Spans, notes: Notes) -> EpisodeBlock:
    """Builds episodes whose last rows hold only their final observations."""
    last_rows = spans.lengths.cumsum() - 1
    lengths = spans.lengths - 1
    notes.drop("the episode has an observation but no action", (lengths == 0).sum())
    block = EpisodeBlock(
        ids=ids.astype(object),
        terminated=spans.terminated,
        truncated=spans.truncated,
        leads=np.zeros_like(lengths),
        lengths=lengths,
        groups=np.arange(len(spans)),
        observations=steps.observations,
        actions=np.delete(steps.actions, last_rows, axis=0),
        rewards=np.delete(steps.rewards, last_rows),
        masks=None if steps.masks is None else steps.masks + ~steps.masks.any(axis=1, keepdims=True),
        propensities=None if steps.propensities is None else np.delete(steps.propensities, last_rows),
    )
    return block.select(lengths > 0)


def _open_imitation(source: ArrayFile, limit: int | None) -> Log:
    """Opens the imitation library's layout: `indices` cut the actions into episodes of one more row in `obs`."""
    file = source.path
    load = source.load
    for key in ("rews", "terminal"):
        if key not in source.keys:
            raise Unreadable(
                f"is in the layout of the imitation library, but has no `{key}`. Save trajectories with rewards."
            )
    arrays = {"actions": load("acts"), "rews": load("rews")}
    observations = load("obs")
    actions, action = all_actions(arrays)
    rewards = column(arrays, "rews")
    bounds = np.concatenate([[0], per_step(load("indices")[:], "indices"), [len(actions)]]).astype(int)
    lengths = np.diff(bounds)
    terminal = flags(load("terminal")[:], "terminal")
    if (
        (lengths < 1).any()
        or len(terminal) != len(lengths)
        or observations.shape[0] != len(actions) + len(lengths)
    ):
        raise Unreadable(
            f"`indices` does not fit {len(actions)} actions, {observations.shape[0]} observations and "
            f"{len(terminal)} `terminal` flags. Each episode needs one more observation than actions."
        )
    # The library marks an end at a time limit as terminal too.
    notes = Notes()
    spans = Spans(bounds[:-1], bounds[1:], terminated=terminal, truncated=np.zeros_like(terminal))
    spans = judge_ends(spans, lengths, limit, notes)
    spec = ObservationSpec((field_of((), observations.shape[1:], observations.dtype),))

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        episodes = spans[chosen]
        numbers = np.arange(chosen.start, chosen.stop)
        start = int(episodes.starts[0])
        stop = int(episodes.stops[-1])
        require_memory("the episode", (stop - start, *observations.shape[1:]), observations.dtype.itemsize)
        return EpisodeBlock(
            ids=numbers.astype(object),
            terminated=episodes.terminated,
            truncated=episodes.truncated,
            leads=np.zeros_like(numbers),
            lengths=episodes.lengths,
            groups=numbers - chosen.start,
            observations=(observations[start + chosen.start : stop + chosen.stop],),
            actions=actions[start:stop],
            rewards=rewards[start:stop],
        )

    parts = block_parts(lengths, spec, lambda number: f"{file}: from action {bounds[number]}", read)
    roles = {
        "obs": Role.FEATURE,
        "acts": Role.ACTION,
        "rews": Role.REWARD,
        "indices": Role.EPISODE_START,
        "terminal": Role.DONE,
    }
    schema = layout_report(
        "imitation", roles, Grouping.STORED, Ending.TIME_LIMIT if limit else Ending.ONE_FLAG
    )
    return Log("imitation", [file], spec, action, parts, notes, schema=schema)
