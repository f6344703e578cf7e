"""Named arrays in an npz or HDF5 file: the layouts of D4RL, Stable-Baselines and imitation, and their like."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import Spans, block_parts, differing, judge_ends, spans_of
from hvd_rl.datasets.formats.flat import Arrays, FlatRows, all_actions, column, flag_column, flat_log
from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.arrays import ArraySchema, infer_array_schema, layout_report
from hvd_rl.datasets.schema.evidence import Basis, Ending, Evidence, Grouping, Role
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.values import MASK_KEY, field_of, flags, found_propensities, per_step
from hvd_rl.specs.episodes import EpisodeBlock, index_within_runs
from hvd_rl.specs.spaces import ObservationSpec

# Returns the array of a key, or the dict of arrays under it.
Load = Callable[[str], Any]

# What `FlatRows` and the messages call the array of each role, whatever its key in the file.
_D4RL_NAMES = {
    Role.FEATURE: "observations",
    Role.ACTION: "actions",
    Role.REWARD: "rewards",
    Role.TERMINATED: "terminals",
    Role.TRUNCATED: "timeouts",
    Role.DONE: "dones",
    Role.EPISODE_START: "episode_starts",
    Role.EPISODE: "episodes",
    Role.ALLOWED: MASK_KEY,
}
_COMPARED_BYTES = 16 << 20  # of observations at a time


def open_arrays(file: Path, keys: list[str], load: Load, settings: ReadingSettings) -> Log:
    """Returns the log in a file's arrays, whose roles `infer_array_schema` decides."""
    if {"obs", "acts", "indices"} <= set(keys):
        return _open_imitation(file, keys, load, settings.time_limit_steps)
    notes = Notes()
    schema = infer_array_schema(file, keys, settings, notes)
    roles = schema.roles
    arrays = _load_roles(roles, load)
    rows = FlatRows.of(arrays)
    rows.notes.warnings += notes.warnings
    if rows.steps.masks is None:
        unfit = Evidence(Basis.VALUES, "it is no mask of discrete actions for each step")
        roles.leave_out(Role.ALLOWED, roles.columns(Role.ALLOWED), unfit)
    if Role.PROPENSITY in roles:
        rows = _with_propensities(rows, roles, load, required=bool(settings.columns.propensity))
    spans = _spans(file, arrays, rows, schema, settings.time_limit_steps)
    return flat_log("D4RL", file, rows, spans, schema.report())


def _load_roles(roles: Roles, load: Load) -> Arrays:
    """Returns the arrays by D4RL's names. An observation of several arrays is a dict."""
    arrays = {}
    for role, name in _D4RL_NAMES.items():
        keys = roles.columns(role)
        if keys:
            arrays[name] = load(keys[0]) if len(keys) == 1 else {key: load(key) for key in keys}
    if roles.successors:
        successors = {feature: load(key) for feature, key in roles.successors.items()}
        arrays["next_observations"] = (
            successors[roles[Role.FEATURE]] if len(roles.features) == 1 else successors
        )
    return arrays


def _with_propensities(rows: FlatRows, roles: Roles, load: Load, *, required: bool) -> FlatRows:
    """Adds the propensities. Faulty ones are an error later if they are `required`, and are otherwise left out."""
    key = roles[Role.PROPENSITY]

    def read() -> np.ndarray:
        stored = column({"actions": rows.steps.actions, key: load(key)}, key)
        return np.exp(stored) if key.lower() == "action_logp" else stored

    propensities: np.ndarray | None
    if required:
        propensities = read()
    else:
        propensities = found_propensities(read, len(rows.steps.actions), rows.action, rows.notes, key)
    if propensities is None:
        roles.leave_out(Role.PROPENSITY, [key], Evidence(Basis.VALUES, "some steps lack a valid propensity"))
    return replace(rows, steps=rows.steps._replace(propensities=propensities))


def _spans(file: Path, arrays: Arrays, rows: FlatRows, schema: ArraySchema, limit: int | None) -> Spans:
    """Cuts the rows into episodes, at the marks that the schema found."""
    roles = schema.roles
    never = np.zeros(len(rows.steps.actions), bool)

    def flag(role: Role) -> np.ndarray:
        return flag_column(arrays, _D4RL_NAMES[role]) if role in roles else never

    terminated = flag(Role.TERMINATED)
    truncated = flag(Role.TRUNCATED)
    done = flag(Role.DONE)
    # A row is the last of its episode if the next one starts another, or has another id.
    last = np.append(flag(Role.EPISODE_START)[1:], Role.EPISODE_START in roles)[: len(never)]
    if Role.EPISODE in roles:
        last |= np.diff(column(arrays, _D4RL_NAMES[Role.EPISODE]), append=np.nan) != 0
    if Role.TERMINATED not in roles:
        terminated = (done if Role.DONE in roles else last) & ~truncated
    else:
        truncated = truncated | done
    if schema.ending.answer not in (Ending.ONE_FLAG, Ending.TIME_LIMIT):
        return spans_of(terminated, truncated, last)

    # One mark stands for every kind of end, and time limits may have none.
    if not (limit or rows.steps.next_observations):
        rows.notes.warn(
            f"{file}: has no `timeouts`, so an episode that met a time limit either runs on into the "
            "next or counts as terminated. If the env had a limit, set dataset.time_limit_steps."
        )
    truncated = _resets(rows)
    if limit:
        steps_so_far = index_within_runs(spans_of(terminated, truncated, last).lengths) + 1
        truncated |= steps_so_far % limit == 0
    spans = spans_of(terminated, truncated, last)
    return judge_ends(spans, spans.lengths, limit, rows.notes)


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


def _open_imitation(file: Path, keys: list[str], load: Load, limit: int | None) -> Log:
    """Opens the imitation library's layout: `indices` cut the actions into episodes of one more row in `obs`."""
    for key in ("rews", "terminal"):
        if key not in keys:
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
