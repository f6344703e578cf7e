"""Logs that are a few arrays of equal length, with a row per step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable, require_memory
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import unstated_action
from hvd_rl.datasets.steps import Spans, Steps, block_of, block_parts
from hvd_rl.datasets.values import (
    MASK_KEY,
    action_rows,
    discrete_actions,
    field_of,
    flags,
    nested_leaves,
    per_step,
)
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

# Anything with `shape` and `dtype` that gives rows for a slice; a dict of such for nested observations.
Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class FlatRows:
    """The small arrays in memory, and the observations where they are."""

    spec: ObservationSpec
    action: ActionSpec | None
    steps: Steps
    notes: Notes

    @classmethod
    def of(cls, arrays: Arrays) -> "FlatRows":
        """The keys are observations, actions and rewards, and perhaps next_observations and action_mask."""
        notes = Notes()
        now = {
            path: leaf
            for path, leaf in nested_leaves(arrays["observations"])
            if leaf is not None or not notes.leaves_out(path)
        }
        following = nested_leaves(arrays.get("next_observations"))
        after = {path: leaf for path, leaf in following if leaf is not None}
        if not now or (after and list(after) != list(now)):
            raise Unreadable("`observations` is empty, or has other keys than `next_observations`.")
        actions, action = all_actions(arrays)
        for name, leaves in (("observations", now), ("next_observations", after)):
            for leaf in leaves.values():
                _require_rows(name, leaf, len(actions))
        spec = ObservationSpec(
            tuple(field_of(path, leaf.shape[1:], leaf.dtype) for path, leaf in now.items())
        )
        masks: Any = None if action else arrays.get(MASK_KEY)
        if masks is not None and getattr(masks, "shape", ())[:-1] != (len(actions),):
            notes.warn(f"`{MASK_KEY}` lacks a row for each step, so it is not obeyed.")
            masks = None
        return cls(
            spec,
            action,
            Steps(tuple(now.values()), actions, column(arrays, "rewards"), tuple(after.values()), masks),
            notes,
        )

    def rows(self, spans: Spans) -> Steps:
        start, stop = int(spans.starts[0]), int(spans.stops[-1])
        for leaf in self.steps.observations:
            require_memory("the episode", (stop - start, *leaf.shape[1:]), leaf.dtype.itemsize)
        return self.steps.rows(slice(start, stop))


def all_actions(arrays: Arrays) -> tuple[np.ndarray, ActionSpec | None]:
    """And their spec, if they are continuous."""
    actions = action_rows(_whole(arrays, "actions"))
    action = unstated_action(actions.shape[1:], actions.dtype, [actions])
    return actions if action else discrete_actions(actions), action


def column(arrays: Arrays, name: str) -> np.ndarray:
    return per_step(_whole(arrays, name), name)


def _whole(arrays: Arrays, name: str) -> Any:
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


def flag_column(arrays: Arrays, name: str) -> np.ndarray:
    return flags(column(arrays, name), name)


def flat_log(
    name: str,
    file: Path,
    rows: FlatRows,
    spans: Spans,
    cut: Callable[..., EpisodeBlock] = block_of,
) -> Log:
    def place(number: int) -> str:
        return f"{file}: rows {spans.starts[number]} to {spans.stops[number] - 1}"

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        return cut(np.arange(chosen.start, chosen.stop), rows.rows(spans[chosen]), spans[chosen], notes)

    parts, masks = block_parts(spans.lengths, rows.spec, place, read), rows.steps.masks
    return Log(
        name,
        [file],
        rows.spec,
        rows.action,
        parts,
        rows.notes,
        mask_width=0 if masks is None else masks.shape[1],
    )
