"""Saves the replay incrementally. Rows never change, so each is written once, named by env and position.

Those names say nothing of ranks, which is what lets any number of ranks read them back.
"""

import uuid
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer, rows_between
from hvd_rl.replay.priorities import Priorities
from hvd_rl.runs.array_files import pack, read_entry, unpack, write_entry
from hvd_rl.runs.checkpoints.manifests import Segment


def holds_any(segment: Segment, envs: range, tails: np.ndarray) -> bool:
    """Whether it has rows of these envs at or after the positions `tails`, which is indexed by env."""
    spans = enumerate(zip(segment["starts"], segment["stops"], strict=True), segment["first_env"])
    return any(env in envs and stop > max(start, tails[env]) for env, (start, stop) in spans)


class ReplayFiles:
    """One rank's envs. The store may have one more stream, a dataset, whose rows are never saved."""

    def __init__(self, root: Path, buffer: ReplayBuffer, envs: range, priorities: Priorities | None) -> None:
        self._root, self._buffer, self.envs, self._priorities = root, buffer, envs, priorities
        self._saved = np.zeros(len(envs), np.int64)
        self.row_bytes = sum(array[0].nbytes for array in buffer.arrays.values())

    @property
    def transitions(self) -> int:
        return len(self._buffer)

    @property
    def highest_priority(self) -> float:
        return self._priorities.highest if self._priorities else 1.0

    @property
    def saved_heads(self) -> list[int]:
        return self._saved.tolist()

    def write_new_rows(self) -> Segment | None:
        count = len(self.envs)
        starts, stops = np.maximum(self._saved, self._buffer.tails[:count]), self._buffer.heads[:count].copy()
        if (starts == stops).all():
            return None
        slots = self._buffer.slots(*rows_between(starts, stops))
        rows = {name: array[slots] for name, array in self._buffer.arrays.items()}
        segment = self._write(f"replay/{uuid.uuid4().hex}.npz.lz4", rows, starts, stops)
        self._saved = stops
        return segment

    def write_priorities(self, name: str) -> Segment | None:
        if not self._priorities:
            return None
        buffer, count, weights = self._buffer, len(self.envs), self._priorities.tree.weights
        starts, stops = buffer.tails[:count], buffer.heads[:count]
        arrays = {
            "envs": weights[buffer.slots(*rows_between(starts, stops))],
            "dataset": weights[self._dataset_slots()],
        }
        return self._write(name, arrays | self._priorities.deferred, starts, stops)

    def _dataset_slots(self) -> np.ndarray:
        buffer, count = self._buffer, len(self.envs)
        streams, positions = rows_between(buffer.tails[count:], buffer.heads[count:])
        return buffer.slots(streams + count, positions)

    def _write(self, name: str, arrays: dict[str, np.ndarray], starts: Any, stops: Any) -> Segment:
        entry = write_entry(self._root, name, lz4.frame.compress(pack(arrays)))
        return {**entry, "first_env": self.envs.start, "starts": starts.tolist(), "stops": stops.tolist()}

    def restore_rows(self, segments: list[Segment], heads: list[int]) -> list[str]:
        """Returns the files that this rank cannot read. Transitions that touch a gap are left out."""
        unread: list[str] = []
        if not self.envs:
            return unread
        buffer, written = self._buffer, np.zeros(len(self._buffer.arrays["kind"]), bool)
        self._saved = np.array(heads[self.envs.start : self.envs.stop], np.int64)
        buffer.clear(np.arange(len(self.envs)), self._saved)
        for segment in segments:
            if arrays := self._read(segment):
                if missing := buffer.arrays.keys() - arrays.keys():
                    raise InputError(
                        f"{self._root}: its replay has no column {min(missing)}. Has the agent changed?"
                    )
                own, streams, positions = self._own_rows(segment)
                written[
                    buffer.write(streams, positions, {name: rows[own] for name, rows in arrays.items()})
                ] = True
            else:
                unread.append(segment["file"])
        for stream in range(len(self.envs)):
            buffer.close_gaps(stream, written)
        return unread

    def restore_priorities(
        self, segments: list[Segment], highest: float, own_dataset: Segment | None
    ) -> None:
        """A transition whose priority is lost gets that of a new one."""
        if not self._priorities:
            return
        buffer, weights = self._buffer, np.zeros(len(self._buffer.arrays["kind"]), np.float32)
        for segment in segments:
            if arrays := self._read(segment):
                own, streams, positions = self._own_rows(segment)
                held = (positions >= buffer.tails[streams]) & (positions < buffer.heads[streams])
                weights[buffer.slots(streams[held], positions[held])] = arrays["envs"][own][held]
        if own_dataset and (arrays := self._read(own_dataset)):
            weights[self._dataset_slots()] = arrays["dataset"]
            self._priorities.deferred = {
                name: arrays.get(name, none) for name, none in self._priorities.deferred.items()
            }
        slots, self._priorities.highest = buffer.usable_slots(), highest
        self._priorities.admit(slots, np.where(weights[slots] > 0, weights[slots], highest))

    def _read(self, segment: Segment) -> dict[str, np.ndarray] | None:
        data = read_entry(self._root, segment)
        return None if data is None else unpack(lz4.frame.decompress(data))

    def _own_rows(self, segment: Segment) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        streams, positions = rows_between(
            np.array(segment["starts"], np.int64), np.array(segment["stops"], np.int64)
        )
        streams += segment["first_env"] - self.envs.start
        own = (streams >= 0) & (streams < len(self.envs))
        return own, streams[own], positions[own]
