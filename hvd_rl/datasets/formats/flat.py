"""Logs that are a few arrays of equal length, with a row per step: D4RL's layout and d3rlpy's before 2.0."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable, listing, require_memory
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.steps import Span, Steps, differing, episodes_of, judge_end, spans_of
from hvd_rl.datasets.values import (
    discrete_actions,
    field_of,
    flags,
    nested_leaves,
    per_step,
    require_one_action,
)
from hvd_rl.specs.episodes import Episode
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

    def rows(self, span: Span) -> Steps:
        for leaf in self.steps.observations:
            require_memory("the episode", (span.stop - span.start, *leaf.shape[1:]), leaf.dtype.itemsize)
        return self.steps.rows(slice(span.start, span.stop))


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
        spans = spans_of(rows.terminals, np.zeros_like(rows.terminals))
        if rows.steps.next_observations:
            spans = _cut_at_resets(rows)
        elif not limit:
            notes.warn(
                f"{file}: has no `timeouts`, so an episode that met a time limit either runs on into the "
                "next or counts as terminated. If the env had a limit, set dataset.time_limit_steps."
            )
        spans = [
            judge_end(span, span.stop - span.start, limit, notes) for span in _cut_at_limit(spans, limit)
        ]
    return flat_log("D4RL", file, rows, spans, notes)


def flat_log(name: str, file: Path, rows: FlatRows, spans: list[Span], notes: Notes) -> Log:
    def read(number: int, span: Span, notes: Notes) -> Iterator[Episode]:
        yield from episodes_of(number, rows.rows(span), span, notes)

    parts = [LogPart(rows_place(file, span), partial(read, n, span)) for n, span in enumerate(spans)]
    return Log(name, [file], rows.spec, None, parts, notes)


def rows_place(file: Path, span: Span) -> str:
    return f"{file}: rows {span.start} to {span.stop - 1}"


def _cut_at_limit(spans: list[Span], limit: int | None) -> Iterator[Span]:
    for span in spans:
        while limit and span.stop - span.start > limit:
            yield Span(span.start, span.start + limit, terminated=False, truncated=True)
            span = span._replace(start=span.start + limit)
        yield span


def _cut_at_resets(rows: FlatRows) -> list[Span]:
    """An unmarked end shows where a row's next observation is not the following row's observation."""
    count = len(rows.terminals)
    reset = np.zeros(count, bool)
    for now, after in zip(rows.steps.observations, rows.steps.next_observations, strict=True):
        block = max(1, (16 << 20) // (now.dtype.itemsize * int(np.prod(now.shape[1:]))))
        for start in range(0, count - 1, block):
            stop = min(start + block, count - 1)
            reset[start:stop] |= differing(after[start:stop], now[start + 1 : stop + 1])
    return spans_of(rows.terminals, reset)
