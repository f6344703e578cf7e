"""Logs that are a few arrays of equal length, with a row per step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.datasets.episodes.steps import Spans, Steps, block_of, block_parts
from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import SchemaReport
from hvd_rl.datasets.spaces.box_actions import unstated_action
from hvd_rl.datasets.values import (
    MASK_KEY,
    FieldPath,
    action_rows,
    discrete_actions,
    field_of,
    flags,
    nested_leaves,
    per_step,
)
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

# Arrays by D4RL's names. Each is anything with `shape` and `dtype` that gives rows for a slice, such as an HDF5
# dataset, or for nested observations a dict of those.
Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class FlatRows:
    """The rows of a flat log. Actions and rewards are in memory, and observations are read when needed."""

    spec: ObservationSpec
    action: ActionSpec | None
    steps: Steps
    notes: Notes

    @classmethod
    def of(cls, arrays: Arrays, notes: Notes | None = None, *, blank_actions: bool = False) -> "FlatRows":
        """Checks `observations`, `actions` and `rewards`, and `next_observations` and `action_mask` if there.

        With `blank_actions`, an action may be NaN until its episode is read, since it may prove to be a filler.
        """
        notes = notes or Notes()
        observations: dict[FieldPath, Any] = {}
        for path, leaf in nested_leaves(arrays["observations"]):
            if leaf is None and notes.leaves_out(path):
                continue
            observations[path] = leaf
        next_observations = {
            path: leaf for path, leaf in nested_leaves(arrays.get("next_observations")) if leaf is not None
        }
        if not observations or (next_observations and list(next_observations) != list(observations)):
            raise Unreadable("`observations` is empty, or has other keys than `next_observations`.")

        actions, action = all_actions(arrays, blank_actions=blank_actions)
        for leaf in observations.values():
            _require_rows("observations", leaf, len(actions))
        for leaf in next_observations.values():
            _require_rows("next_observations", leaf, len(actions))
        fields = tuple(field_of(path, leaf.shape[1:], leaf.dtype) for path, leaf in observations.items())

        masks = None if action else arrays.get(MASK_KEY)
        if masks is not None and getattr(masks, "shape", ())[:-1] != (len(actions),):
            notes.doubt(
                f"`{MASK_KEY}` needs a row of flags for each of the {len(actions):,} steps, and cannot be obeyed. "
                "To do without, list its key in dataset.columns.ignore."
            )
            masks = None
        steps = Steps(
            observations=tuple(observations.values()),
            actions=actions,
            rewards=column(arrays, "rewards"),
            next_observations=tuple(next_observations.values()),
            masks=masks,
        )
        return cls(ObservationSpec(fields), action, steps, notes)

    def rows(self, spans: Spans) -> Steps:
        """Reads the rows of consecutive spans into memory."""
        start = int(spans.starts[0])
        stop = int(spans.stops[-1])
        for leaf in self.steps.observations:
            require_memory("the episode", (stop - start, *leaf.shape[1:]), leaf.dtype.itemsize)
        return self.steps.rows(slice(start, stop))


def all_actions(arrays: Arrays, *, blank_actions: bool = False) -> tuple[np.ndarray, ActionSpec | None]:
    """Returns the actions, and their spec if they are continuous."""
    actions = action_rows(_read_whole(arrays, "actions"))
    action = unstated_action(actions.shape[1:], actions.dtype, [actions])
    if action:
        return actions, action
    if blank_actions and np.isnan(actions).any():
        return per_step(actions, "actions"), None
    return discrete_actions(actions), None


def column(arrays: Arrays, name: str) -> np.ndarray:
    """Returns an array that has to hold one number for each step."""
    return per_step(_read_whole(arrays, name), name)


def flag_column(arrays: Arrays, name: str) -> np.ndarray:
    return flags(column(arrays, name), name)


def _read_whole(arrays: Arrays, name: str) -> np.ndarray:
    array = arrays[name]
    if isinstance(array, Mapping) or not array.shape:
        raise Unreadable(f"`{name}` is not an array with a row per step.")
    _require_rows(name, array, arrays["actions"].shape[0])
    require_memory(name, array.shape, 8)
    return array[0 : array.shape[0]]


def _require_rows(name: str, array: Any, count: int) -> None:
    if array.shape[:1] != (count,):
        raise Unreadable(
            f"`{name}` has the shape {list(array.shape)}, but there are {count} actions. "
            "Every array must have one row per step."
        )


def flat_log(
    format_name: str,
    file: Path,
    rows: FlatRows,
    spans: Spans,
    schema: SchemaReport,
    build: Callable[[np.ndarray, Steps, Spans, Notes], EpisodeBlock] = block_of,
) -> Log:
    """Returns a log with an episode for each span. `build` is for rows that do not follow the usual rules."""

    def place(number: int) -> str:
        return f"{file}: rows {spans.starts[number]} to {spans.stops[number] - 1}"

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        return build(np.arange(chosen.start, chosen.stop), rows.rows(spans[chosen]), spans[chosen], notes)

    parts = block_parts(spans.lengths, rows.spec, place, read)
    mask_width = 0 if rows.steps.masks is None else rows.steps.masks.shape[1]
    return Log(
        format_name, [file], rows.spec, rows.action, parts, rows.notes, mask_width=mask_width, schema=schema
    )
