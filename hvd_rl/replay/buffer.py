"""The one store: streams of rows, from which transitions, frame stacks and n-step returns are cut.

Each env has a ring of its own, and a dataset is one more stream. A row's *position* counts the rows before
it in its stream and is never reused; its *slot* is where it lies in the arrays. Slot 0 stays zero, and
pads the frame stacks at the start of an episode. A transition is named by the row that completes it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.replay.aligned_memory import Buffers
from hvd_rl.specs.rows import MEMORY, NO_STEP, TERMINAL, Column, Rows, from_env


class Transitions(NamedTuple):
    """All but the observations, which are large: for those, the slots of their frames, oldest first."""

    columns: dict[str, np.ndarray]
    frames: dict[str, np.ndarray]


def rows_between(starts: Any, stops: Any) -> tuple[np.ndarray, np.ndarray]:
    """The streams and positions of the rows from `starts[i]` to `stops[i]` of each stream i."""
    counts = np.subtract(stops, starts)
    streams = np.repeat(np.arange(len(counts)), counts)
    return streams, np.arange(len(streams)) + (starts - (np.cumsum(counts) - counts))[streams]


class ReplayBuffer:
    def __init__(self, arrays: Rows, capacities: Sequence[int], frame_stack: int, action_count: int) -> None:
        self.arrays, self.frame_stack, self._action_count = arrays, frame_stack, action_count
        self.capacities = np.array(capacities, np.int64)
        self._offsets = 1 + np.cumsum(self.capacities) - self.capacities
        self.heads = np.zeros(len(capacities), np.int64)  # the next position of each stream
        self._firsts = self.heads.copy()  # above 0 where a restored stream's older rows were lost
        self._steps: int | np.integer = 0  # rows that are not NO_STEP
        self._buffers = Buffers()
        self.reward_scale = 1.0  # of the rewards in transitions, before they are clipped

    @classmethod
    def empty(
        cls, columns: dict[str, Column], capacities: Sequence[int], frame_stack: int, action_count: int
    ) -> "ReplayBuffer":
        size = 1 + sum(capacities)
        arrays = {name: np.zeros((size, *column.shape), column.dtype) for name, column in columns.items()}
        return cls(arrays, capacities, frame_stack, action_count)

    @classmethod
    def over(cls, arrays: Rows, frame_stack: int, action_count: int) -> "ReplayBuffer":
        """One full stream on the given arrays, which begin with the zero row."""
        rows = len(arrays["kind"]) - 1
        buffer = cls(arrays, [max(rows, 1)], frame_stack, action_count)
        buffer.heads[0], buffer._steps = rows, int(np.count_nonzero(arrays["kind"]))
        return buffer

    @property
    def tails(self) -> np.ndarray:
        """The oldest position that each stream still holds."""
        return np.maximum(self._firsts, self.heads - self.capacities)

    def slots(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._offsets[streams] + positions % self.capacities[streams]

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The streams and positions of the rows that these slots hold."""
        streams = np.searchsorted(self._offsets, slots, side="right") - 1
        tails = self.tails[streams]
        return streams, tails + (slots - self._offsets[streams] - tails) % self.capacities[streams]

    def append(self, streams: np.ndarray, rows: Rows) -> np.ndarray:
        """Adds rows, which are sorted by stream and then by time. Returns the slots written."""
        if not len(streams):
            return np.zeros(0, np.int64)
        counts = np.bincount(streams, minlength=len(self.heads))
        positions = np.arange(len(streams)) + (self.heads - (np.cumsum(counts) - counts))[streams]
        self.heads += counts
        return self.write(streams, positions, rows)

    def write(self, streams: np.ndarray, positions: np.ndarray, rows: Rows) -> np.ndarray:
        """Puts rows at their positions, except those that the rings have no room for."""
        kept = (positions >= (self.heads - self.capacities)[streams]) & (positions < self.heads[streams])
        which = slice(None) if kept.all() else kept
        slots = self.slots(streams[which], positions[which])
        self._steps += np.count_nonzero(rows["kind"][which]) - np.count_nonzero(self.arrays["kind"][slots])
        for name, array in self.arrays.items():
            array[slots] = (
                rows[name][which] if name in rows else 0
            )  # an agent's own columns come with its steps
        return slots

    def clear(self, streams: np.ndarray, heads: np.ndarray) -> None:
        """Empties the streams, and moves their heads for `write` to fill in the rows behind."""
        for stream in streams:
            kinds = self.arrays["kind"][self._offsets[stream] :][: self.capacities[stream]]
            self._steps -= np.count_nonzero(kinds)
            kinds[:] = NO_STEP
        self.heads[streams], self._firsts[streams] = heads, 0

    def close_gaps(self, stream: int, written: np.ndarray) -> None:
        """After a restore that wrote only the slots marked in `written`: no transition may reach into a gap."""
        positions = np.arange(self.tails[stream], self.heads[stream])
        slots = self.slots(np.array(stream), positions)
        present = written[slots]
        last_gap = np.maximum.accumulate(np.where(present, -1, positions))
        broken = slots[self._history_start(slots, positions) <= last_gap]
        self._steps -= np.count_nonzero(self.arrays["kind"][broken])
        self.arrays["kind"][broken] = NO_STEP
        self._firsts[stream] = positions[present][0] if present.any() else self.heads[stream]

    def usable(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Whether each row completes a transition whose every frame is still there."""
        slots = self.slots(streams, positions)
        whole = self._history_start(slots, positions) >= self.tails[streams]
        return whole & (self.arrays["kind"][slots] != NO_STEP)

    def _history_start(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return positions - np.minimum(self.arrays["depth"][slots], self.frame_stack)

    def cut_off_slots(self) -> np.ndarray:
        """The oldest steps, whose earlier frames have been overwritten."""
        positions = self.tails[:, None] + np.arange(self.frame_stack)
        streams, offsets = np.nonzero(positions < self.heads[:, None])
        positions = positions[streams, offsets]
        slots = self.slots(streams, positions)
        return slots[(self.arrays["kind"][slots] != NO_STEP) & ~self.usable(streams, positions)]

    def __len__(self) -> int:
        """The number of usable transitions."""
        return int(self._steps) - len(self.cut_off_slots())

    def usable_slots(self) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(self.arrays["kind"]), self.cut_off_slots(), assume_unique=True)

    def frame_slots(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[..., frame_stack]: the frames that the policy saw at each row."""
        back = np.arange(self.frame_stack)[::-1]
        slots = self.slots(streams[..., None], positions[..., None] - back)
        return np.where(back <= self.arrays["depth"][slots[..., -1:]], slots, 0)

    def masks(self, slots: np.ndarray) -> np.ndarray:
        if "mask" in self.arrays:
            return self.arrays["mask"][slots]
        return np.broadcast_to(True, (*slots.shape, self._action_count))

    def transitions(
        self, streams: np.ndarray, positions: np.ndarray, gamma: float, n_step: int, reward_clip: float | None
    ) -> Transitions:
        """The n-step transitions that begin with these steps, cut short where the episode or the data ends."""
        ahead = positions[..., None] + np.arange(n_step)
        slots = self.slots(streams[..., None], ahead)
        kinds = self.arrays["kind"][slots]
        inside = (ahead < self.heads[streams][..., None]) & (kinds != NO_STEP)
        inside = np.logical_and.accumulate(inside, axis=-1)
        steps = inside.sum(-1)
        rewards = np.where(inside, self.arrays["reward"][slots], 0) * self.reward_scale
        if reward_clip:
            rewards = rewards.clip(-reward_clip, reward_clip)
        terminal = (inside & (kinds == TERMINAL)).any(-1)
        before = self.frame_slots(streams, positions - 1)
        after = self.frame_slots(streams, positions + steps - 1)
        columns = {
            **self._decisions(slots[..., 0]),
            "reward": (rewards * gamma ** np.arange(n_step)).sum(-1).astype(np.float32),
            "discount": np.where(terminal, 0, gamma**steps).astype(np.float32),
            "mask": self.masks(before[..., -1]),
            "next_mask": self.masks(after[..., -1]),
        }
        return Transitions(columns, {"observation": before, "next_observation": after})

    def _decisions(self, slots: np.ndarray) -> Rows:
        """The actions of these steps, and the columns that the agent stored with them."""
        names = [name for name in self.arrays if not from_env(name) and name != MEMORY]
        return {name: self.arrays[name][slots] for name in names}

    def blank_transitions(self, shape: tuple[int, ...]) -> Transitions:
        """Harmless filler, made of the zero row."""
        slots = np.zeros((*shape, self.frame_stack), np.int64)
        zeros, legal = np.zeros(shape, np.float32), np.ones((*shape, self._action_count), bool)
        columns = {**self._decisions(slots[..., 0]), "reward": zeros, "discount": zeros}
        frames = {"observation": slots, "next_observation": slots}
        return Transitions(columns | {"mask": legal, "next_mask": legal}, frames)

    def observations(self, names: Sequence[str], frame_slots: np.ndarray) -> tuple[np.ndarray, ...]:
        """Copies [..., frame_stack, *shape], one per field."""
        # NumPy's own check of the slots would gather into a temporary array first.
        assert 0 <= frame_slots.min() <= frame_slots.max() < len(self.arrays["kind"])
        return tuple(
            array.take(
                frame_slots, 0, self._buffers.empty(frame_slots.shape + array.shape[1:], array.dtype), "clip"
            )
            for array in (np.asarray(self.arrays[name]) for name in names)
        )
