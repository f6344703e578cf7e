"""Cuts RLlib's files of steps into blocks that can be read again: lines of JSON, and Parquet row groups.

A line of JSON is either a single step or a batch, which has a list or a packed array for each column.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from hvd_rl.datasets.codecs.arrow_arrays import open_parquet, read_row_group, to_arrays
from hvd_rl.datasets.formats.rllib.values import Nested, from_any
from hvd_rl.datasets.guards import Unreadable, json_lines, listing, reading
from hvd_rl.datasets.recognition import is_parquet

OBSERVATIONS = ("obs", "new_obs")
# One value per step. Others, such as `prev_actions`, are never needed.
SCALARS = ("actions", "rewards", "terminateds", "truncateds", "dones", "t", "eps_id")
AGENTS = ("agent_index", "agent_id", "module_id")
PROBABILITIES = ("action_prob", "action_logp")
_PER_STEP = (*SCALARS, *AGENTS, *PROBABILITIES)
_BLOCK_BYTES = 1 << 20
_JOINED_BYTES = 1 << 16

_Columns = dict[str, Any]  # as JSON has them


@dataclass(frozen=True)
class Block:
    """The place of some rows in a file."""

    file: Path
    start: int  # a byte of a JSON file, or the number of a row group
    size: int | None  # in bytes; None for a row group
    line: int = 0

    @property
    def place(self) -> str:
        if self.size is None:
            return f"{self.file}: row group {self.start}"
        return f"{self.file}: from line {self.line}"


class _Piece(NamedTuple):
    """One batch of a JSON file, or many lines of single steps."""

    block: Block
    columns: _Columns


class _OneStepBatches(NamedTuple):
    """The observations of several batches of one step, as each stores them."""

    stored: list[Any]

    def unpack(self, key: str) -> Nested:
        batches = [from_any(value, key) for value in self.stored]
        for batch in batches:
            for leaf in batch.values():
                if len(leaf) != 1:
                    raise Unreadable(f"has {len(leaf)} of `{key}` for 1 reward.")
        shapes = [{path: leaf.shape for path, leaf in batch.items()} for batch in batches]
        if any(batch_shapes != shapes[0] for batch_shapes in shapes):
            raise Unreadable(f"`{key}` does not have the same keys and shape at every step.")
        return {path: np.concatenate([batch[path] for batch in batches]) for path in batches[0]}


class LoadedBlock:
    """A block in memory. Observations that are packed one by one stay so until they are asked for."""

    def __init__(self, columns: _Columns | pa.Table) -> None:
        self._columns = columns
        self._names = columns.column_names if isinstance(columns, pa.Table) else list(columns)
        self._unpacked: dict[str, Nested] = {}

    def scalars(self) -> dict[str, list[Any]]:
        """Returns the columns that have one value per step."""
        return {key: self._per_step(key) for key in (*SCALARS, *AGENTS) if key in self._names}

    def propensities(self, count: int) -> np.ndarray:
        """Returns each step's action probability: NaN if the block has none, and 0 if they are malformed."""
        key = next((key for key in PROBABILITIES if key in self._names), None)
        if key is None:
            return np.full(count, np.nan)
        try:
            with np.errstate(over="ignore"):
                values = np.array(self._per_step(key), float).reshape(count)
                return np.exp(values) if key == "action_logp" else values
        except (Unreadable, ValueError, TypeError):
            return np.zeros(count)

    def observations(self, key: str, rows: list[int]) -> Nested:
        """Returns these rows of `obs` or `new_obs`."""
        column = self._columns[key]
        if isinstance(self._columns, pa.Table):
            return from_any(to_arrays(column.take(rows), self._columns.field(key)), key)
        if isinstance(column, list):
            self._require_one_per_step(key, len(column))
            return from_any([column[row] for row in rows], key)
        if key not in self._unpacked:
            joined = isinstance(column, _OneStepBatches)
            self._unpacked[key] = column.unpack(key) if joined else from_any(column, key)
        for leaf in self._unpacked[key].values():
            self._require_one_per_step(key, len(leaf))
        return {path: leaf[rows] for path, leaf in self._unpacked[key].items()}

    def _per_step(self, key: str) -> list[Any]:
        if isinstance(self._columns, pa.Table):
            return self._columns[key].to_pylist()
        return _as_list(self._columns[key], key)

    def _require_one_per_step(self, key: str, count: int) -> None:
        steps = len(self._per_step("rewards"))
        if count != steps:
            raise Unreadable(f"has {count} of `{key}` for {steps} rewards.")


def _as_list(column: Any, key: str) -> list[Any]:
    """Returns a column of JSON as a list, unpacking it if need be."""
    if isinstance(column, list):
        return column
    nested = from_any(column, key)
    if list(nested) != [()]:
        raise Unreadable(f"`{key}` is compound; there must be one value per step.")
    return list(nested[()].tolist())


def scan(file: Path, policy: str | None) -> Iterator[tuple[Block, LoadedBlock]]:
    """Yields every block of a file. Those of a Parquet file come without their observations."""
    with reading(file), file.open("rb") as stream:
        if is_parquet(file):
            with open_parquet(file) as parquet:
                wanted = [key for key in _PER_STEP if key in parquet.schema_arrow.names]
                for group in range(parquet.num_row_groups):
                    yield Block(file, group, None), LoadedBlock(read_row_group(parquet, group, wanted))
            return
        for _, run in groupby(_pieces(file, stream, policy), _joining_key):
            blocks, columns = zip(*run, strict=True)
            size = blocks[-1].start + blocks[-1].size - blocks[0].start
            yield replace(blocks[0], size=size), LoadedBlock(_joined(columns))


def load(block: Block, policy: str | None) -> LoadedBlock:
    """Reads a block again, for its observations."""
    if block.size is None:
        with open_parquet(block.file) as parquet:
            return LoadedBlock(read_row_group(parquet, block.start, list(OBSERVATIONS)))
    with block.file.open("rb") as stream:
        stream.seek(block.start)
        return LoadedBlock(_parse_lines(stream.read(block.size), block, policy))


def _pieces(file: Path, stream: BinaryIO, policy: str | None) -> Iterator[_Piece]:
    start = 0
    line_number = 1
    lines = json_lines(stream)
    for first_line in lines:
        data = bytearray(first_line)
        is_batch = b'"type"' in data and b'Batch"' in data
        if data.strip() and not is_batch:
            while len(data) < _BLOCK_BYTES:
                line = next(lines, None)
                if line is None:
                    break
                data += line
        block = Block(file, start, len(data), line_number)
        if columns := _parse_lines(bytes(data), block, policy):
            yield _Piece(block, columns)
        start += len(data)
        line_number += data.count(b"\n")


def _joining_key(piece: _Piece) -> object:
    """Returns a key that is equal for nearby batches of one step with the same columns and types.

    Those are joined, because a block for each would be four times as slow.
    """
    block, columns = piece
    per_step = {key: columns[key] for key in _PER_STEP if key in columns}
    is_one_step = all(type(column) is list and len(column) == 1 for column in per_step.values())
    if "type" not in columns or not is_one_step:
        return block
    forms = [
        (key, type(value), len(value) if isinstance(value, list) else None)
        for key, (value,) in per_step.items()
    ]
    return block.start // _JOINED_BYTES, forms


def _joined(batches: Sequence[_Columns]) -> _Columns:
    """Returns batches of one step as one batch, and a single batch of any size as it is."""
    if len(batches) == 1:
        return batches[0]
    columns: _Columns = {key: [batch[key][0] for batch in batches] for key in _PER_STEP if key in batches[0]}
    for key in OBSERVATIONS:
        columns[key] = _OneStepBatches([batch[key] for batch in batches])
    return columns


def _parse_lines(data: bytes, block: Block, policy: str | None) -> _Columns:
    step_columns: _Columns = {}
    batches = []
    for number, text in enumerate(data.split(b"\n"), block.line):
        if not text.strip():
            continue
        with reading(f"{block.file}: line {number}"):
            record = json.loads(text)
            if record.get("type") not in ("SampleBatch", "MultiAgentBatch"):
                _append_step(step_columns, record)
            elif step_columns:
                raise Unreadable("is a batch, after lines of single steps.")
            elif batch := _policy_batch(record, policy):
                batches.append(batch)
    return _joined(batches) if batches else step_columns


def _append_step(columns: _Columns, record: dict[str, Any]) -> None:
    """Adds a line's step to the columns. Only its action probability may come and go between lines."""
    step = {key: record[key] for key in (*OBSERVATIONS, *SCALARS, *AGENTS) if key in record}
    odd_keys = step.keys() ^ (columns.keys() - PROBABILITIES) if columns else set(OBSERVATIONS) - step.keys()
    if odd_keys:
        raise Unreadable(f"is not like RLlib's other lines: see {listing(sorted(odd_keys))}.")
    step |= {key: record[key] for key in PROBABILITIES if key in record}
    for key, value in step.items():
        columns.setdefault(key, []).append(value)


def _policy_batch(record: dict[str, Any], policy: str | None) -> _Columns:
    """Returns the columns of a batch. Of a multi-agent one they are the policy's, and empty if it has none."""
    if record["type"] == "MultiAgentBatch":
        batches = record["policy_batches"]
        if policy is None:
            if len(batches) > 1:
                raise several_policies(sorted(batches))
            policy = next(iter(batches), "")
        if policy not in batches:
            return {}
        record = batches[policy] | {"type": "SampleBatch"}
        # So that two policies on different lines are not mistaken for one.
        record["module_id"] = [policy] * len(_as_list(record["rewards"], "rewards"))
    for key in OBSERVATIONS:
        if key not in record:
            raise Unreadable(f"has no `{key}`.")
    return record


def several_policies(names: list[str]) -> Unreadable:
    """Returns the refusal of a log that mixes these policies."""
    return Unreadable(f"has steps of the policies {listing(names)}. Choose one with dataset.policy_id.")
