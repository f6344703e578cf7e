"""RLlib's Parquet files of episodes: each row is a chunk of one episode, in msgpack."""

import base64
import io
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hvd_rl.datasets.codecs.arrow_arrays import open_parquet, read_row_group
from hvd_rl.datasets.codecs.npy import NpyStream
from hvd_rl.datasets.formats.rllib_blocks import several_policies
from hvd_rl.datasets.formats.rllib_values import (
    Nested,
    from_any,
    from_columns,
    from_rows,
    leaves_of,
    numpy_value,
    spec_of,
)
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import REPEATED, Notes
from hvd_rl.datasets.recognition import is_parquet
from hvd_rl.datasets.spaces.box_actions import SUPPORTED, unstated_action
from hvd_rl.datasets.spaces.stated_spaces import stated_action
from hvd_rl.datasets.steps import Span, Steps, episodes_of, join_steps
from hvd_rl.datasets.values import flags, found_propensities, per_step
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

_CACHED_GROUPS = 4
_MOST_BOUND_BYTES = 1 << 20
_Items = Callable[[Path, int], pa.ChunkedArray]


class _Chunk(NamedTuple):
    start: int
    stop: int
    file: Path
    group: int
    row: int

    @property
    def place(self) -> str:
        return f"{self.file}: row group {self.group}, row {self.row}"


def holds_episodes(file: Path) -> bool:
    with reading(file):
        return is_parquet(file) and pq.read_schema(file).names == ["item"]


def open_rllib_episodes(files: list[Path], policy: str | None) -> Log:
    items = lru_cache(_CACHED_GROUPS)(_load_items)
    episodes: dict[str, list[_Chunk]] = defaultdict(list)
    policies: set[str] = set()
    for file in files:
        with reading(file), open_parquet(file) as parquet:
            groups = parquet.num_row_groups
        for group in range(groups):
            for row, item in enumerate(items(file, group)):
                with reading(_Chunk(0, 0, file, group, row).place):
                    state = _state(item)
                    if (module := state.get("module_id")) is not None:
                        policies.add(str(module))
                    if state["t"] > state["t_started"] and (policy is None or module in (None, policy)):
                        chunk = _Chunk(int(state["t_started"]), int(state["t"]), file, group, row)
                        episodes[str(state["id_"])].append(chunk)
    if len(policies) > 1 and policy not in policies:
        raise several_policies(sorted(policies))
    if not episodes:
        raise Unreadable("holds no steps.")
    first, notes = next(iter(episodes.values()))[0], Notes()
    with reading(first.place):
        state = _state(items(first.file, first.group)[first.row])
        action, spec = (
            _action_spec(state.get("_action_space")),
            spec_of(_buffer(state, "observations"), notes),
        )
        chunks = (chunk for own in episodes.values() for chunk in own)
        runs, taken = (_actions(_state(items(c.file, c.group)[c.row])) for c in chunks), _actions(state)
        action = action or unstated_action(taken.shape[1:], taken.dtype, runs)
    parts = [
        LogPart(chunks[0].place, partial(_read, name, chunks, spec, action, items))
        for name, chunks in episodes.items()
    ]
    return Log("RLlib", files, spec, action, parts, notes)


def _load_items(file: Path, group: int) -> pa.ChunkedArray:
    with reading(file), open_parquet(file) as parquet:
        return read_row_group(parquet, group)["item"]


def _state(item: pa.Scalar) -> dict[str, Any]:
    state: dict[str, Any] = msgpack.unpackb(item.as_py(), object_hook=numpy_value, strict_map_key=False)
    if "agent_episodes" in state:
        raise Unreadable(
            "is a multi-agent episode, which is not read. Record each agent's episodes on their own."
        )
    return state


def _action_spec(space: dict[str, Any] | None) -> ActionSpec | None:
    if not space:
        return None
    if space["space"] == "box":
        space = space | {key: _bound(space[key]) for key in ("low", "high")}
    return stated_action(space | {"type": space["space"].title().replace("-", "").replace("_", "")})


def _bound(text: str) -> np.ndarray:
    """An npy file, deflated, in base64."""
    data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BOUND_BYTES)
    return NpyStream(io.BytesIO(data), "a bound of the actions", len(data)).whole()


def _actions(state: dict[str, Any]) -> np.ndarray:
    actions, *others = _buffer(state, "actions").values()
    if others:
        raise Unreadable(f"its actions are compound. {SUPPORTED}")
    return actions


def _propensities(state: dict[str, Any], count: int, action: ActionSpec | None, notes: Notes) -> Any:
    outputs = state.get("extra_model_outputs") or {}
    if not (isinstance(outputs.get("action_logp"), dict) and "data" in outputs["action_logp"]):
        return None
    return found_propensities(
        lambda: np.exp(_buffer(outputs, "action_logp").get((), [])), count, action, notes, "action_logp"
    )


def _buffer(state: dict[str, Any], key: str) -> Nested:
    """Its first `lookback` entries repeat the end of the chunk before."""
    buffer = state[key]
    data = buffer["data"]
    if (buffer.get("space") or {}).get("space") == "tuple":  # msgpack turns tuples into lists
        batched = buffer.get("finalized")
        nested = from_columns(tuple(data), key) if batched else from_rows(list(map(tuple, data)), key)
    else:
        nested = from_any(data, key)
    return {path: leaf[buffer["lookback"] :] for path, leaf in nested.items()}


def _steps(state: dict[str, Any], count: int, spec: ObservationSpec) -> Steps:
    observations = leaves_of(_buffer(state, "observations"), spec)
    actions = _actions(state)
    actions = actions.reshape(len(actions), *(size for size in actions.shape[1:] if size != 1))
    rewards = per_step(_buffer(state, "rewards")[()], "rewards")
    if {len(actions), len(rewards), *(len(leaf) - 1 for leaf in observations)} != {count}:
        raise Unreadable(f"does not hold the {count} steps from t_started to t.")
    return Steps(
        tuple(leaf[:-1] for leaf in observations), actions, rewards, tuple(leaf[1:] for leaf in observations)
    )


def _read(
    name: str,
    chunks: list[_Chunk],
    spec: ObservationSpec,
    action: ActionSpec | None,
    items: _Items,
    notes: Notes,
) -> Iterator[Episode]:
    runs: list[Steps] = []
    reached, ends = 0, [False, False]
    for chunk in sorted(chunks, key=lambda chunk: (chunk.start, -chunk.stop)):
        notes.drop(REPEATED, max(0, min(reached, chunk.stop) - chunk.start))
        if chunk.stop <= reached:
            continue
        with reading(chunk.place):
            if any(ends):
                raise Unreadable(f"continues episode {name} after its end at step {reached}.")
            state = _state(items(chunk.file, chunk.group)[chunk.row])
            steps = _steps(state, chunk.stop - chunk.start, spec)
            steps = steps._replace(propensities=_propensities(state, len(steps.actions), action, notes))
            ends = [bool(flags([state[key]], key)[0]) for key in ("is_terminated", "is_truncated")]
        if runs and chunk.start > reached:
            yield from episodes_of(name, join_steps(runs), Span(0, 0, False, False), notes)
            runs = []
        runs.append(steps.rows(slice(max(0, reached - chunk.start), None)))
        reached = chunk.stop
    yield from episodes_of(name, join_steps(runs), Span(0, 0, ends[0], ends[1]), notes)
