"""The replay buffer: streams of rows, from which transitions, frame stacks and n-step returns are cut.

`specs/rows.py` says what a row is. Three words say where one lies:

- A *stream* is the rows of one env in the order of time, kept in a ring of its own. A dataset is one more stream.
- A row's *position* counts the rows before it in its stream, and is never reused.
- A row's *slot* is its index in the arrays. Slot 0 stays zero, and pads frame stacks at the start of an episode.

A step, or a transition, is named by the row that completes it. Its observation is in the row before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hvd_rl.replay.aligned_memory import AlignedArrayPool
from hvd_rl.replay.value_offset import shifted_rewards
from hvd_rl.specs.rows import GREEDY, NO_STEP, RECURRENT_STATE, TERMINAL, Column, Rows, is_env_column


class Transitions(NamedTuple):
    """Samples whose observations have not been gathered yet, since those are large."""

    columns: dict[str, np.ndarray]  # all but the observations
    frames: dict[str, np.ndarray]  # [..., frame_stack]: the slots of each observation's frames, oldest first


def rows_between(starts: ArrayLike, stops: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns the streams and positions of the rows from `starts[i]` up to `stops[i]` of each stream i."""
    counts = np.subtract(stops, starts)
    streams = np.repeat(np.arange(len(counts)), counts)
    return streams, _consecutive_positions(streams, counts, starts)


def _consecutive_positions(streams: np.ndarray, counts: np.ndarray, starts: ArrayLike) -> np.ndarray:
    """Numbers rows that are sorted by stream, so that the `counts[i]` rows of stream i count up from `starts[i]`.

    Shapes: streams [rows], counts and starts [streams]; returns [rows].
    """
    first_indices = np.cumsum(counts) - counts
    return np.arange(len(streams)) + np.subtract(starts, first_indices)[streams]


class ReplayBuffer:
    """One rank's rows, as one array for each column.

    Where a method takes `streams` and `positions`, they are integer arrays that name one row for each element.
    """

    def __init__(self, arrays: Rows, capacities: Sequence[int], frame_stack: int, action_count: int) -> None:
        self.arrays = arrays
        self.frame_stack = frame_stack
        self.capacities = np.array(capacities, np.int64)
        self.heads = np.zeros(len(capacities), np.int64)  # the next position of each stream
        self.reward_scale = 1.0  # multiplies the rewards of transitions
        self.reward_constant = 0.0  # is subtracted from them first
        self.value_offset = 0.0  # is taken out of their values; see `value_offset.py`
        self.clips_scaled_rewards = False  # otherwise a `reward_clip` is in the unit of the stored rewards
        self.gives_next_action = False  # whether transitions have the action that was taken at their end
        self._action_count = action_count
        self._first_slots = 1 + np.cumsum(self.capacities) - self.capacities  # of each stream's ring
        self._first_positions = self.heads.copy()  # above 0 where a restored stream's older rows were lost
        self._step_count: int | np.integer = 0  # the rows that are not NO_STEP
        self._array_pool = AlignedArrayPool()

    @classmethod
    def empty(
        cls, columns: dict[str, Column], capacities: Sequence[int], frame_stack: int, action_count: int
    ) -> "ReplayBuffer":
        """Returns a buffer with one empty stream for each capacity."""
        size = 1 + sum(capacities)
        arrays = {name: np.zeros((size, *column.shape), column.dtype) for name, column in columns.items()}
        return cls(arrays, capacities, frame_stack, action_count)

    @classmethod
    def over(cls, arrays: Rows, frame_stack: int, action_count: int) -> "ReplayBuffer":
        """Returns a buffer of one full stream that uses these arrays in place. They begin with the zero row."""
        row_count = len(arrays["kind"]) - 1
        buffer = cls(arrays, [max(row_count, 1)], frame_stack, action_count)
        buffer.heads[0] = row_count
        buffer._step_count = int(np.count_nonzero(arrays["kind"]))
        return buffer

    # Where rows lie

    @property
    def tails(self) -> np.ndarray:
        """The oldest position that each stream still holds."""
        return np.maximum(self._first_positions, self.heads - self.capacities)

    def slots(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the slots for these rows, whether or not the rings still hold them."""
        return self._first_slots[streams] + positions % self.capacities[streams]

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the streams and positions of the rows that these slots hold."""
        streams = np.searchsorted(self._first_slots, slots, side="right") - 1
        tails = self.tails[streams]
        rows_after_tail = (slots - self._first_slots[streams] - tails) % self.capacities[streams]
        return streams, tails + rows_after_tail

    # Writing

    def append(self, streams: np.ndarray, rows: Rows) -> np.ndarray:
        """Adds rows, which are sorted by stream and then by time. Returns the slots written."""
        if not len(streams):
            return np.zeros(0, np.int64)
        counts = np.bincount(streams, minlength=len(self.heads))
        positions = _consecutive_positions(streams, counts, self.heads)
        self.heads += counts
        return self.write(streams, positions, rows)

    def write(self, streams: np.ndarray, positions: np.ndarray, rows: Rows) -> np.ndarray:
        """Puts rows at their positions, except those that the rings have no room for. Returns the slots written.

        A column that `rows` lacks is set to 0: an agent's own columns come only with the steps that it took.
        """
        fits = (positions >= (self.heads - self.capacities)[streams]) & (positions < self.heads[streams])
        kept = slice(None) if fits.all() else fits  # a slice copies nothing
        slots = self.slots(streams[kept], positions[kept])
        steps_added = np.count_nonzero(rows["kind"][kept])
        steps_overwritten = np.count_nonzero(self.arrays["kind"][slots])
        self._step_count += steps_added - steps_overwritten
        for name, array in self.arrays.items():
            array[slots] = rows[name][kept] if name in rows else 0
        return slots

    def clear(self, streams: np.ndarray, heads: np.ndarray) -> None:
        """Empties the streams and moves their heads, so that `write` can fill in the rows behind those."""
        for stream in streams:
            first_slot = self._first_slots[stream]
            kinds = self.arrays["kind"][first_slot : first_slot + self.capacities[stream]]
            self._step_count -= np.count_nonzero(kinds)
            kinds[:] = NO_STEP
        self.heads[streams] = heads
        self._first_positions[streams] = 0

    def close_gaps(self, stream: int, written: np.ndarray) -> None:
        """Drops the steps whose frames reach into rows that a restore could not read back.

        `written` has a flag for each slot of the buffer, which is set where the restore wrote.
        """
        positions = np.arange(self.tails[stream], self.heads[stream])
        slots = self.slots(np.array(stream), positions)
        present = written[slots]
        latest_gap = np.maximum.accumulate(np.where(present, -1, positions))
        broken_slots = slots[self._oldest_frame_positions(slots, positions) <= latest_gap]
        self._step_count -= np.count_nonzero(self.arrays["kind"][broken_slots])
        self.arrays["kind"][broken_slots] = NO_STEP
        self._first_positions[stream] = positions[present][0] if present.any() else self.heads[stream]

    # Which rows can be sampled

    def usable(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns whether each row completes a transition whose every frame is still in the buffer."""
        slots = self.slots(streams, positions)
        has_all_frames = self._oldest_frame_positions(slots, positions) >= self.tails[streams]
        return has_all_frames & (self.arrays["kind"][slots] != NO_STEP)

    def holds_step(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns whether each row has been written and completes a step, for rows that follow a usable one."""
        is_written = positions < self.heads[streams]
        return is_written & (self.arrays["kind"][self.slots(streams, positions)] != NO_STEP)

    def _oldest_frame_positions(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the position of the oldest frame that each row's transition needs."""
        return positions - np.minimum(self.arrays["depth"][slots], self.frame_stack)

    def cut_off_slots(self) -> np.ndarray:
        """Returns the slots of the oldest steps, whose earlier frames have been overwritten."""
        oldest_positions = self.tails[:, None] + np.arange(self.frame_stack)  # [streams, frame_stack]
        streams, offsets = np.nonzero(oldest_positions < self.heads[:, None])
        positions = oldest_positions[streams, offsets]
        slots = self.slots(streams, positions)
        is_step = self.arrays["kind"][slots] != NO_STEP
        return slots[is_step & ~self.usable(streams, positions)]

    def __len__(self) -> int:
        """Returns the number of usable transitions."""
        return int(self._step_count) - len(self.cut_off_slots())

    def usable_slots(self) -> np.ndarray:
        """Returns the slots of all usable transitions, in rising order."""
        step_slots = np.flatnonzero(self.arrays["kind"])
        return np.setdiff1d(step_slots, self.cut_off_slots(), assume_unique=True)

    # Reading

    def frame_slots(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the slots of the frames that the policy saw at each row, oldest first, as [..., frame_stack]."""
        ages = np.arange(self.frame_stack)[::-1]
        slots = self.slots(streams[..., None], positions[..., None] - ages)
        in_episode = ages <= self.arrays["depth"][slots[..., -1:]]
        return np.where(in_episode, slots, 0)

    def masks(self, slots: np.ndarray) -> np.ndarray:
        """Returns the legal actions at these rows, as [..., actions]. All are legal if the task has no masks."""
        if "mask" in self.arrays:
            return self.arrays["mask"][slots]
        return np.broadcast_to(True, (*slots.shape, self._action_count))

    def rewards(self, slots: np.ndarray, gamma: float, clip: float | None) -> np.ndarray:
        """Returns the rewards of these steps as an agent learns from them: clipped, shifted and scaled."""
        terminal = self.arrays["kind"][slots] == TERMINAL
        return self.as_learned(self.arrays["reward"][slots], terminal, gamma, clip)

    def as_learned(
        self, rewards: np.ndarray, terminal: np.ndarray, gamma: float | np.ndarray, clip: float | None
    ) -> np.ndarray:
        """Returns what `rewards` does, given the env's own rewards and which steps terminate."""
        if clip and not self.clips_scaled_rewards:
            rewards = rewards.clip(-clip, clip)
        if self.reward_constant:
            rewards = rewards.astype(np.float64) - self.reward_constant
        if self.value_offset:
            rewards = shifted_rewards(rewards, terminal, gamma, self.value_offset)
        rewards = rewards * self.reward_scale
        return rewards.clip(-clip, clip) if clip and self.clips_scaled_rewards else rewards

    def transitions(
        self, streams: np.ndarray, positions: np.ndarray, gamma: float, n_step: int, reward_clip: float | None
    ) -> Transitions:
        """Returns the n-step transitions that begin with these steps.

        They are cut short where the episode or the data ends, and before an exploratory action if those are marked.
        """
        # [..., n_step]: each step and those that follow it.
        step_positions = positions[..., None] + np.arange(n_step)
        step_slots = self.slots(streams[..., None], step_positions)
        kinds = self.arrays["kind"][step_slots]
        is_step = (step_positions < self.heads[streams][..., None]) & (kinds != NO_STEP)
        if GREEDY in self.arrays:
            is_step[..., 1:] &= self.arrays[GREEDY][step_slots[..., 1:]]
        included = np.logical_and.accumulate(is_step, axis=-1)
        rewards = np.where(included, self.rewards(step_slots, gamma, reward_clip), 0)

        # [...]: each transition as a whole.
        step_counts = included.sum(-1)
        terminated = (included & (kinds == TERMINAL)).any(-1)
        frames = self.frame_slots(streams, positions - 1)
        next_frames = self.frame_slots(streams, positions + step_counts - 1)
        columns = {
            **self._agent_columns(step_slots[..., 0]),
            "reward": (rewards * gamma ** np.arange(n_step)).sum(-1).astype(np.float32),
            "discount": np.where(terminated, 0, gamma**step_counts).astype(np.float32),
            "mask": self.masks(frames[..., -1]),
            "next_mask": self.masks(next_frames[..., -1]),
        }
        if self.gives_next_action:
            following = positions + step_counts
            is_known = self.holds_step(streams, following) & ~terminated
            columns |= self._next_action_columns(np.where(is_known, self.slots(streams, following), 0))
        return Transitions(columns, {"observation": frames, "next_observation": next_frames})

    def _next_action_columns(self, slots: np.ndarray) -> Rows:
        """Slot 0 stands for an action that is not known, because the episode or the data ends before it."""
        return {"next_action": self.arrays["action"][slots], "has_next_action": slots > 0}

    def blank_transitions(self, shape: tuple[int, ...]) -> Transitions:
        """Returns harmless filler that is made of the zero row, for a rank that has nothing to sample."""
        frames = np.zeros((*shape, self.frame_stack), np.int64)
        zeros = np.zeros(shape, np.float32)
        all_legal = np.ones((*shape, self._action_count), bool)
        columns = {
            **self._agent_columns(frames[..., 0]),
            "reward": zeros,
            "discount": zeros,
            "mask": all_legal,
            "next_mask": all_legal,
        }
        if self.gives_next_action:
            columns |= self._next_action_columns(frames[..., 0])
        return Transitions(columns, {"observation": frames, "next_observation": frames})

    def _agent_columns(self, slots: np.ndarray) -> Rows:
        """Returns the actions of these steps and the columns that the agent itself stored with them."""
        names = [
            name for name in self.arrays if not is_env_column(name) and name not in (RECURRENT_STATE, GREEDY)
        ]
        return {name: self.arrays[name][slots] for name in names}

    def observations(self, names: Sequence[str], frame_slots: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns a copy of these frames for each named field, as [..., frame_stack, *field.shape]."""
        # The slots are checked here because NumPy's own check, mode="raise", gathers into a temporary array first.
        assert 0 <= frame_slots.min() <= frame_slots.max() < len(self.arrays["kind"])
        leaves = []
        for name in names:
            array = np.asarray(self.arrays[name])
            out = self._array_pool.empty(frame_slots.shape + array.shape[1:], array.dtype)
            leaves.append(array.take(frame_slots, axis=0, out=out, mode="clip"))
        return tuple(leaves)
