"""Saves the replay buffer incrementally. Rows never change, so each is written once, named by env and position.

Those names say nothing of ranks, which is what lets any number of ranks read them back. An env's position counts
its rows since the run began. Its head is the next position, and its tail is the oldest that is still held.
"""

import uuid
from pathlib import Path
from typing import NamedTuple

import lz4.frame
import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer, rows_between
from hvd_rl.replay.priorities import Priorities
from hvd_rl.runs.array_files import pack, read_entry, unpack, write_entry
from hvd_rl.runs.checkpoints.manifests import Segment


def holds_rows_of(segment: Segment, envs: range, tails: np.ndarray) -> bool:
    """Returns whether the segment has a row of one of `envs` at or after its position in `tails`.

    `tails` has an entry for every env of the job.
    """
    spans = zip(segment["starts"], segment["stops"], strict=True)
    for env, (start, stop) in enumerate(spans, start=segment["first_env"]):
        if env in envs and stop > max(start, tails[env]):
            return True
    return False


class _LocalRows(NamedTuple):
    """The rows of a segment that belong to this rank's envs."""

    mask: np.ndarray  # picks them from the segment's arrays
    streams: np.ndarray  # where they go in this rank's replay buffer
    positions: np.ndarray


class ReplayFiles:
    """Writes and restores the rows and priorities of one rank's envs, without any collective.

    The replay buffer has a stream for each of `envs`. It may have one more, a dataset. Its priorities are saved, but
    its rows are not, since they can be read again.
    """

    def __init__(self, root: Path, buffer: ReplayBuffer, envs: range, priorities: Priorities | None) -> None:
        self._root = root
        self._buffer = buffer
        self._priorities = priorities
        self.envs = envs
        self.row_bytes = sum(array[0].nbytes for array in buffer.arrays.values())
        self._saved_heads = np.zeros(len(envs), np.int64)

    @property
    def transitions(self) -> int:
        return len(self._buffer)

    @property
    def highest_priority(self) -> float:
        return self._priorities.highest if self._priorities else 1.0

    @property
    def saved_heads(self) -> list[int]:
        """The position of each env up to which its rows have been written."""
        return self._saved_heads.tolist()

    # Writing

    def write_new_rows(self) -> Segment | None:
        """Writes the rows that no segment has yet as a new segment. Returns None if there are none."""
        env_count = len(self.envs)
        starts = np.maximum(self._saved_heads, self._buffer.tails[:env_count])
        stops = self._buffer.heads[:env_count].copy()
        if (starts == stops).all():
            return None
        slots = self._buffer.slots(*rows_between(starts, stops))
        rows = {name: array[slots] for name, array in self._buffer.arrays.items()}
        segment = self._write_segment(f"replay/{uuid.uuid4().hex}.npz.lz4", rows, starts, stops)
        self._saved_heads = stops
        return segment

    def write_priorities(self, name: str) -> Segment | None:
        """Writes the priorities of all rows, since any may have changed. Returns None if the replay has none."""
        if not self._priorities:
            return None
        env_count = len(self.envs)
        starts = self._buffer.tails[:env_count]
        stops = self._buffer.heads[:env_count]
        weights = self._priorities.tree.weights
        arrays = {
            "envs": weights[self._buffer.slots(*rows_between(starts, stops))],
            "dataset": weights[self._dataset_slots()],
        }
        arrays |= self._priorities.deferred  # `deferred_slots` and `deferred_errors`
        return self._write_segment(name, arrays, starts, stops)

    def _write_segment(
        self, name: str, arrays: dict[str, np.ndarray], starts: np.ndarray, stops: np.ndarray
    ) -> Segment:
        entry = write_entry(self._root, name, lz4.frame.compress(pack(arrays)))
        return {**entry, "first_env": self.envs.start, "starts": starts.tolist(), "stops": stops.tolist()}

    def _dataset_slots(self) -> np.ndarray:
        env_count = len(self.envs)
        streams, positions = rows_between(self._buffer.tails[env_count:], self._buffer.heads[env_count:])
        return self._buffer.slots(streams + env_count, positions)

    # Restoring

    def restore_rows(self, segments: list[Segment], heads: list[int]) -> list[str]:
        """Fills the replay buffer from the segments, and returns the names of those that cannot be read.

        `heads` has an entry for every env of the job. Transitions that touch a gap are left out.
        """
        if not self.envs:
            return []
        buffer = self._buffer
        self._saved_heads = np.array(heads[self.envs.start : self.envs.stop], np.int64)
        buffer.clear(np.arange(len(self.envs)), self._saved_heads)

        is_written = np.zeros(len(buffer.arrays["kind"]), bool)  # by slot
        unreadable = []
        for segment in segments:
            columns = self._read_segment(segment)
            if not columns:
                unreadable.append(segment["file"])
                continue
            if missing := buffer.arrays.keys() - columns.keys():
                raise InputError(
                    f"{self._root}: its replay has no column {min(missing)}. Has the agent changed?"
                )
            local = self._local_rows(segment)
            slots = buffer.write(
                local.streams, local.positions, {name: column[local.mask] for name, column in columns.items()}
            )
            is_written[slots] = True
        for stream in range(len(self.envs)):
            buffer.close_gaps(stream, is_written)
        return unreadable

    def restore_priorities(
        self, segments: list[Segment], highest: float, own_rank_segment: Segment | None
    ) -> None:
        """Gives the restored rows their priorities. One whose priority is lost gets `highest`, as a new row does.

        `own_rank_segment` is the file that this same rank wrote, if the number of ranks has not changed. Only then
        do its priorities of the dataset's rows, and its errors that had yet to become priorities, still apply.
        """
        priorities = self._priorities
        if not priorities:
            return
        buffer = self._buffer
        weights = np.zeros(len(buffer.arrays["kind"]), np.float32)  # by slot
        for segment in segments:
            if arrays := self._read_segment(segment):
                mask, streams, positions = self._local_rows(segment)
                is_held = (positions >= buffer.tails[streams]) & (positions < buffer.heads[streams])
                weights[buffer.slots(streams[is_held], positions[is_held])] = arrays["envs"][mask][is_held]

        arrays = self._read_segment(own_rank_segment) if own_rank_segment else None
        if arrays:
            weights[self._dataset_slots()] = arrays["dataset"]
            priorities.deferred = {
                name: arrays.get(name, empty) for name, empty in priorities.deferred.items()
            }

        priorities.highest = highest
        slots = buffer.usable_slots()
        priorities.admit(slots, np.where(weights[slots] > 0, weights[slots], highest))

    def _read_segment(self, segment: Segment) -> dict[str, np.ndarray] | None:
        """Returns the segment's arrays, or None if its file is missing or damaged."""
        data = read_entry(self._root, segment)
        return None if data is None else unpack(lz4.frame.decompress(data))

    def _local_rows(self, segment: Segment) -> _LocalRows:
        streams, positions = rows_between(
            np.array(segment["starts"], np.int64), np.array(segment["stops"], np.int64)
        )
        streams += segment["first_env"] - self.envs.start
        mask = (streams >= 0) & (streams < len(self.envs))
        return _LocalRows(mask, streams[mask], positions[mask])
