"""Reads RLlib's Parquet files of episodes. Each row is a chunk of one episode, in msgpack."""

import base64
import io
import zlib
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hvd_rl.datasets.codecs.arrow_arrays import open_parquet, read_row_group
from hvd_rl.datasets.codecs.npy import NpyStream
from hvd_rl.datasets.episodes.steps import Span, Steps, episodes_of, join_steps
from hvd_rl.datasets.formats.rllib.blocks import several_policies
from hvd_rl.datasets.formats.rllib.values import (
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
from hvd_rl.datasets.values import flags, found_propensities, per_step
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

_CACHED_GROUPS = 4
_MOST_BOUND_BYTES = 1 << 20

_State = dict[str, Any]  # a chunk, as RLlib's `SingleAgentEpisode.get_state` returns it


class _Row(NamedTuple):
    file: Path
    group: int
    number: int  # within the row group

    @property
    def place(self) -> str:
        return f"{self.file}: row group {self.group}, row {self.number}"


class _Chunk(NamedTuple):
    """Consecutive steps of an episode, and the row that holds them."""

    start: int
    stop: int
    row: _Row


class _RowReader:
    """Reads rows, and keeps the latest row groups in memory."""

    def __init__(self) -> None:
        self._items = lru_cache(_CACHED_GROUPS)(_load_items)

    def rows(self, file: Path) -> Iterator[_Row]:
        with reading(file), open_parquet(file) as parquet:
            groups = parquet.num_row_groups
        for group in range(groups):
            for number in range(len(self._items(file, group))):
                yield _Row(file, group, number)

    def state(self, row: _Row) -> _State:
        packed = self._items(row.file, row.group)[row.number].as_py()
        state: _State = msgpack.unpackb(packed, object_hook=numpy_value, strict_map_key=False)
        if "agent_episodes" in state:
            raise Unreadable(
                "is a multi-agent episode, which is not read. Record each agent's episodes on their own."
            )
        return state


def _load_items(file: Path, group: int) -> pa.ChunkedArray:
    with reading(file), open_parquet(file) as parquet:
        return read_row_group(parquet, group)["item"]


def holds_episodes(file: Path) -> bool:
    with reading(file):
        return is_parquet(file) and pq.read_schema(file).names == ["item"]


def open_rllib_episodes(files: list[Path], policy: str | None) -> Log:
    """Opens the files as one log, with a part for each episode."""
    reader = _RowReader()
    notes = Notes()
    episodes = _chunks_by_episode(files, policy, reader)
    rows = [chunk.row for chunks in episodes.values() for chunk in chunks]
    with reading(rows[0].place):
        first_state = reader.state(rows[0])
        action = _action_spec(first_state.get("_action_space"))
        spec = spec_of(_buffer(first_state, "observations"), notes)
        first_actions = _actions(first_state)
        if action is None:
            logged_actions = (_actions(reader.state(row)) for row in rows)
            action = unstated_action(first_actions.shape[1:], first_actions.dtype, logged_actions)
    parts = [
        LogPart(chunks[0].row.place, partial(_read_episode, name, chunks, spec, action, reader))
        for name, chunks in episodes.items()
    ]
    return Log("RLlib", files, spec, action, parts, notes)


def _chunks_by_episode(files: list[Path], policy: str | None, reader: _RowReader) -> dict[str, list[_Chunk]]:
    """Returns the policy's chunks that hold steps, by the id of their episode."""
    episodes: dict[str, list[_Chunk]] = defaultdict(list)
    policies: set[str] = set()
    for file in files:
        for row in reader.rows(file):
            with reading(row.place):
                state = reader.state(row)
                module = state.get("module_id")
                if module is not None:
                    policies.add(str(module))
                if state["t"] > state["t_started"] and (policy is None or module in (None, policy)):
                    chunk = _Chunk(int(state["t_started"]), int(state["t"]), row)
                    episodes[str(state["id_"])].append(chunk)
    if len(policies) > 1 and policy not in policies:
        raise several_policies(sorted(policies))
    if not episodes:
        raise Unreadable("holds no steps.")
    return episodes


def _action_spec(space: dict[str, Any] | None) -> ActionSpec | None:
    if not space:
        return None
    if space["space"] == "box":
        space = space | {key: _bound(space[key]) for key in ("low", "high")}
    class_name = space["space"].title().replace("-", "").replace("_", "")  # such as MultiDiscrete
    return stated_action(space | {"type": class_name})


def _bound(text: str) -> np.ndarray:
    """Decodes a bound of a Box, which is an npy file, deflated, in base64."""
    data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BOUND_BYTES)
    return NpyStream(io.BytesIO(data), "a bound of the actions", len(data)).whole()


def _actions(state: _State) -> np.ndarray:
    actions, *others = _buffer(state, "actions").values()
    if others:
        raise Unreadable(f"its actions are compound. {SUPPORTED}")
    return actions


def _propensities(state: _State, count: int, action: ActionSpec | None, notes: Notes) -> np.ndarray | None:
    outputs = state.get("extra_model_outputs") or {}
    if not (isinstance(outputs.get("action_logp"), dict) and "data" in outputs["action_logp"]):
        return None
    return found_propensities(
        lambda: np.exp(_buffer(outputs, "action_logp").get((), [])), count, action, notes, "action_logp"
    )


def _buffer(state: _State, key: str) -> Nested:
    """Returns one of a chunk's buffers, without its first `lookback` entries, which repeat the chunk before."""
    buffer = state[key]
    data = buffer["data"]
    space = buffer.get("space") or {}
    # msgpack turns tuples into lists, so only the space says that they were tuples.
    if space.get("space") != "tuple":
        nested = from_any(data, key)
    elif buffer.get("finalized"):
        nested = from_columns(tuple(data), key)
    else:
        nested = from_rows([tuple(step) for step in data], key)
    return {path: leaf[buffer["lookback"] :] for path, leaf in nested.items()}


def _steps(
    state: _State, count: int, spec: ObservationSpec, action: ActionSpec | None, notes: Notes
) -> Steps:
    observations = leaves_of(_buffer(state, "observations"), spec)
    actions = _actions(state)
    actions = actions.reshape(len(actions), *(size for size in actions.shape[1:] if size != 1))
    rewards = per_step(_buffer(state, "rewards")[()], "rewards")
    if {len(actions), len(rewards), *(len(leaf) - 1 for leaf in observations)} != {count}:
        raise Unreadable(f"does not hold the {count} steps from t_started to t.")
    return Steps(
        observations=tuple(leaf[:-1] for leaf in observations),
        actions=actions,
        rewards=rewards,
        next_observations=tuple(leaf[1:] for leaf in observations),
        propensities=_propensities(state, count, action, notes),
    )


def _read_episode(
    name: str,
    chunks: list[_Chunk],
    spec: ObservationSpec,
    action: ActionSpec | None,
    reader: _RowReader,
    notes: Notes,
) -> Iterator[Episode]:
    """Joins an episode's chunks. Steps that two chunks hold count once, and a gap cuts the episode in two."""
    runs: list[Steps] = []
    reached = 0  # the step at which the chunks so far end
    terminated = False
    truncated = False
    for chunk in sorted(chunks, key=lambda chunk: (chunk.start, -chunk.stop)):
        notes.drop(REPEATED, max(0, min(reached, chunk.stop) - chunk.start))
        if chunk.stop <= reached:
            continue
        with reading(chunk.row.place):
            if terminated or truncated:
                raise Unreadable(f"continues episode {name} after its end at step {reached}.")
            state = reader.state(chunk.row)
            steps = _steps(state, chunk.stop - chunk.start, spec, action, notes)
            terminated = _flag(state, "is_terminated")
            truncated = _flag(state, "is_truncated")
        if runs and chunk.start > reached:
            yield from episodes_of(
                name, join_steps(runs), Span(0, 0, terminated=False, truncated=False), notes
            )
            runs = []
        repeated = max(0, reached - chunk.start)
        runs.append(steps.rows(slice(repeated, None)))
        reached = chunk.stop
    yield from episodes_of(name, join_steps(runs), Span(0, 0, terminated, truncated), notes)


def _flag(state: _State, key: str) -> bool:
    return flags([state[key]], key).item()
