"""Logs that are a few arrays of equal length, with a row per step: D4RL's layout and d3rlpy's before 2.0."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable, listing, require_memory
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.steps import Spans, Steps, block_of, block_parts, differing, judge_ends, spans_of
from hvd_rl.datasets.values import (
    discrete_actions,
    field_of,
    flags,
    nested_leaves,
    per_step,
    require_one_action,
)
from hvd_rl.specs.episodes import EpisodeBlock, counting
from hvd_rl.specs.spaces import ObservationSpec

# Anything with `shape` and `dtype` that gives rows for a slice; a dict of such for nested observations.
Arrays = Mapping[str, Any]

D4RL_KEYS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
_OTHER_ENDS = ("episode_terminals", "episode_starts", "truncations", "truncateds", "truncated", "dones")


def require_d4rl_keys(keys: list[str]) -> None:
    if {"obs", "acts", "indices"} <= set(keys):
        raise Unreadable(
            "is in the layout of the imitation library, which marks time limits as terminal. "
            "Save observations, actions, rewards, terminals and timeouts, with one row per step."
        )
    if missing := [key for key in D4RL_KEYS[:4] if key not in keys]:
        raise Unreadable(
            f"has no `{missing[0]}`; its keys are {listing(keys)}. The D4RL layout has observations, "
            "actions, rewards and terminals, and may have timeouts and next_observations."
        )
    if "timeouts" not in keys and (other := [key for key in _OTHER_ENDS if key in keys]):
        raise Unreadable(
            f"has `{other[0]}`, which is not in the D4RL layout. "
            "Mark the rows that met a time limit in `timeouts`."
        )


@dataclass(frozen=True)
class FlatRows:
    """The small arrays in memory, and the observations where they are."""

    spec: ObservationSpec
    steps: Steps
    terminals: np.ndarray

    @classmethod
    def of(cls, arrays: Arrays) -> "FlatRows":
        now = dict(nested_leaves(arrays["observations"]))
        after = dict(nested_leaves(arrays["next_observations"])) if "next_observations" in arrays else {}
        if not now or (after and list(after) != list(now)):
            raise Unreadable("`observations` is empty, or has other keys than `next_observations`.")
        require_one_action(arrays["actions"].shape[1:])
        actions = discrete_actions(column(arrays, "actions"))
        for name, leaves in (("observations", now), ("next_observations", after)):
            for leaf in leaves.values():
                _require_rows(name, leaf, len(actions))
        spec = ObservationSpec(
            tuple(field_of(path, leaf.shape[1:], leaf.dtype) for path, leaf in now.items())
        )
        steps = Steps(tuple(now.values()), actions, column(arrays, "rewards"), tuple(after.values()))
        return cls(spec, steps, flags(column(arrays, "terminals"), "terminals"))

    def rows(self, spans: Spans) -> Steps:
        start, stop = int(spans.starts[0]), int(spans.stops[-1])
        for leaf in self.steps.observations:
            require_memory("the episode", (stop - start, *leaf.shape[1:]), leaf.dtype.itemsize)
        return self.steps.rows(slice(start, stop))


def column(arrays: Arrays, name: str) -> np.ndarray:
    array = arrays[name]
    if isinstance(array, Mapping) or not array.shape:
        raise Unreadable(f"`{name}` is not an array with a row per step.")
    _require_rows(name, array, arrays["actions"].shape[0])
    require_memory(name, array.shape, 8)
    return per_step(array[0 : array.shape[0]], name)


def _require_rows(name: str, array: Any, count: int) -> None:
    if array.shape[:1] != (count,):
        raise Unreadable(
            f"`{name}` has the shape {list(array.shape)}, but there are {count} actions. "
            "Every array must have one row per step."
        )


def open_d4rl(file: Path, arrays: Arrays, limit: int | None) -> Log:
    rows, notes = FlatRows.of(arrays), Notes()
    marked = "timeouts" in arrays
    if marked:
        spans = spans_of(rows.terminals, flags(column(arrays, "timeouts"), "timeouts"))
    else:
        ends = np.zeros_like(rows.terminals)
        if rows.steps.next_observations:
            ends = _resets(rows)
        elif not limit:
            notes.warn(
                f"{file}: has no `timeouts`, so an episode that met a time limit either runs on into the "
                "next or counts as terminated. If the env had a limit, set dataset.time_limit_steps."
            )
        if limit:
            ends |= (counting(spans_of(rows.terminals, ends).lengths) + 1) % limit == 0
        spans = spans_of(rows.terminals, ends)
        spans = judge_ends(spans, spans.lengths, limit, notes)
    return flat_log("D4RL", file, rows, spans, notes)


def flat_log(
    name: str,
    file: Path,
    rows: FlatRows,
    spans: Spans,
    notes: Notes,
    cut: Callable[..., EpisodeBlock] = block_of,
) -> Log:
    def place(number: int) -> str:
        return f"{file}: rows {spans.starts[number]} to {spans.stops[number] - 1}"

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        return cut(np.arange(chosen.start, chosen.stop), rows.rows(spans[chosen]), spans[chosen], notes)

    return Log(name, [file], rows.spec, None, block_parts(spans.lengths, rows.spec, place, read), notes)


def _resets(rows: FlatRows) -> np.ndarray:
    """An unmarked end shows where a row's next observation is not the following row's observation."""
    count = len(rows.terminals)
    reset = np.zeros(count, bool)
    for now, after in zip(rows.steps.observations, rows.steps.next_observations, strict=True):
        block = max(1, (16 << 20) // (now.dtype.itemsize * int(np.prod(now.shape[1:]))))
        for start in range(0, count - 1, block):
            stop = min(start + block, count - 1)
            reset[start:stop] |= differing(after[start:stop], now[start + 1 : stop + 1])
    return reset
