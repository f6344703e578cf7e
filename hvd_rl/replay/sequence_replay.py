"""Replay of sequences for recurrent agents, with stored states and a burn-in (Kapturowski et al., 2019).

A sequence is a window on a stream's rows, so nothing is kept twice. Streams are divided into *blocks* of half a
sequence, and a sequence begins with each block. A step is drawn as `ReplaySampler` draws it, and stands for the
sequence of its block. So shards weigh what their steps do, and priorities are saved and resharded row by row.

With a burn-in of 2, 4 steps and an `n_step` of 1, a window has 7 rows:

    time                  0  1  2  3  4  5  6
    burn-in               x  x
    steps' observations         x  x  x  x
    steps' own rows                x  x  x  x     (the action and reward, and the next observation)
    the block                      x  x

A window pays no heed to where episodes end. So it consists of *runs*: rows that are joined by steps, along which
the recurrent state is carried. One run, the *origin*, starts from its stored state, and the others from zeros.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.priorities import Priorities
from hvd_rl.replay.recurrent_inputs import follows_gap, stored_last_steps, stored_states
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.replay.sampler import sequence_steps
from hvd_rl.specs.rows import SequenceBatch


class Blocks(NamedTuple):
    """The rows of some blocks. Both arrays are [..., block_rows]."""

    slots: np.ndarray
    is_step: np.ndarray


@dataclass(frozen=True)
class Windows:
    """Cuts sequences from a replay buffer. Each has `burn_in` rows, `steps` that are learned from, and `n_step` more.

    In the shapes below, `...` is the shape of the drawn steps, and `time` counts all rows of a window.
    """

    buffer: ReplayBuffer
    steps: int
    burn_in: int
    state_size: int
    gamma: float
    n_step: int
    reward_clip: float | None

    @classmethod
    def of(cls, buffer: ReplayBuffer, config: Config, state_size: int) -> "Windows":
        agent = config.agent
        assert isinstance(agent, OffPolicySettings)
        steps = sequence_steps(config)
        burn_in = steps // 2 if agent.burn_in_steps is None else agent.burn_in_steps
        return cls(buffer, steps, burn_in, state_size, agent.gamma, agent.n_step, agent.reward_clip)

    @property
    def block_rows(self) -> int:
        return math.ceil(self.steps / 2)

    @property
    def _window_rows(self) -> int:
        return self.burn_in + self.steps + self.n_step

    @property
    def _observation_times(self) -> slice:
        """The part of a window that holds the steps' observations."""
        return slice(self.burn_in, self.burn_in + self.steps)

    @property
    def _step_times(self) -> slice:
        """The part of a window that holds the steps' own rows, each of which follows its observation."""
        return slice(self.burn_in + 1, self.burn_in + 1 + self.steps)

    def blocks(self, streams: np.ndarray, positions: np.ndarray) -> Blocks:
        """Returns the block that each of these rows lies in."""
        block_starts = positions - positions % self.block_rows
        block_positions = block_starts[..., None] + np.arange(self.block_rows)
        streams = streams[..., None]
        return Blocks(self.buffer.slots(streams, block_positions), self._is_step(streams, block_positions))

    def cut(self, streams: np.ndarray, positions: np.ndarray) -> Transitions:
        """Returns the sequences of the blocks that hold these steps, with the fields of a `SequenceBatch`."""
        buffer = self.buffer
        shares = self._shares(streams, positions)

        # [..., 1]: the steps that were drawn.
        streams = streams[..., None]
        positions = positions[..., None]
        places_in_block = positions % self.block_rows
        window_starts = positions - places_in_block - (self.burn_in + 1)

        # [..., time]: their windows. The zero row stands in for rows that are overwritten or yet to come.
        times = np.arange(self._window_rows)
        window_positions = window_starts + times
        in_buffer = (window_positions >= buffer.tails[streams]) & (window_positions < buffer.heads[streams])
        slots = np.where(in_buffer, buffer.slots(streams, window_positions), 0)
        frame_slots = buffer.frame_slots(np.broadcast_to(streams, window_positions.shape), window_positions)
        carried = self._is_step(streams, window_positions) & (times > 0)
        origin_times, state_is_known = self._choose_origins(slots, carried, times, places_in_block)

        # [..., steps]: what is learned from. The drawn step fills the other places, so no loss meets a made-up one.
        is_learned = carried[..., self._step_times] & state_is_known[..., self._observation_times]
        step_positions = np.where(is_learned, window_positions[..., self._step_times], positions)
        steps = buffer.transitions(
            np.broadcast_to(streams, step_positions.shape),
            step_positions,
            self.gamma,
            self.n_step,
            self.reward_clip,
        )

        origin_slots = np.take_along_axis(slots, origin_times, axis=-1)[..., 0]
        columns = steps.columns | {
            "state": stored_states(buffer, origin_slots, self.state_size),
            "last": stored_last_steps(buffer, slots),
            "carried": carried,
            "origin": times == origin_times,
            "share": np.where(is_learned, shares, 0).astype(np.float32),
            "successor": self._successor_times(streams, steps),
        }
        return Transitions(columns, {"frames": np.where(in_buffer[..., None], frame_slots, 0)})

    def blank(self, shape: tuple[int, ...]) -> Transitions:
        """Returns harmless filler that is made of the zero row, for a rank that has nothing to sample."""
        buffer = self.buffer
        steps_shape = (*shape, self.steps)
        slots = np.zeros((*shape, self._window_rows), np.int64)
        columns = buffer.blank_transitions(steps_shape).columns | {
            "state": stored_states(buffer, slots[..., 0], self.state_size),
            "last": stored_last_steps(buffer, slots),
            "carried": np.zeros(slots.shape, bool),
            "origin": np.zeros(slots.shape, bool),
            "share": np.zeros(steps_shape, np.float32),
            "successor": np.zeros(steps_shape, np.int32),
        }
        return Transitions(columns, {"frames": np.zeros((*slots.shape, buffer.frame_stack), np.int64)})

    def _is_step(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns whether each row has been written, and completes a usable step."""
        return self.buffer.usable(streams, positions) & (positions < self.buffer.heads[streams])

    def _choose_origins(
        self, slots: np.ndarray, carried: np.ndarray, times: np.ndarray, places_in_block: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the time at which each window takes its stored state, and the rows whose state is then right.

        The origin is the run of the window's first step. A later run usually starts an episode, so zeros are right
        for it. One that follows a gap in its episode needs a stored state too, and there is only one to give. So
        it becomes the origin if the drawn step lies in it, and is otherwise not learned from.

        Shapes: slots and carried [..., time], times [time], places_in_block [..., 1]; returns [..., 1], [..., time].
        """
        # [..., time]: the run that each row lies in, known by the time of its first row.
        runs = np.maximum.accumulate(np.where(carried, 0, times), axis=-1)
        run_follows_gap = np.take_along_axis(follows_gap(self.buffer, slots), runs, axis=-1)

        # [..., 1]: the runs of two steps, found at the times of their observations.
        first_step_times = self.burn_in + carried[..., self._step_times].argmax(axis=-1)[..., None]
        first_step_runs = np.take_along_axis(runs, first_step_times, axis=-1)
        drawn_times = self.burn_in + places_in_block
        drawn_runs = np.take_along_axis(runs, drawn_times, axis=-1)
        drawn_run_follows_gap = np.take_along_axis(run_follows_gap, drawn_times, axis=-1)

        origins = np.where(drawn_run_follows_gap, drawn_runs, first_step_runs)
        state_is_known = (runs == origins) | ((runs > origins) & ~run_follows_gap)
        return origins, state_is_known

    def _successor_times(self, streams: np.ndarray, steps: Transitions) -> np.ndarray:
        """Returns where each step's next observation lies, counted from the end of the burn-in: [..., steps]."""
        slots = steps.frames["observation"][..., -1]
        next_slots = steps.frames["next_observation"][..., -1]
        rows_ahead = (next_slots - slots) % self.buffer.capacities[streams]  # the ring may wrap between them
        return (np.arange(self.steps) + rows_ahead).astype(np.int32)

    def _shares(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns weights with which every stored step counts alike in the long run: [..., steps].

        A sequence is drawn as often as its block has steps, and a step lies in the sequences of two blocks unless
        the earlier has none. A plain mean would favour the steps next to a hole, such as an episode's last.
        """
        steps_in_block = self.blocks(streams, positions).is_step.sum(axis=-1, keepdims=True)
        earlier_block = self.blocks(streams, positions - self.block_rows)
        earlier_is_drawn = earlier_block.is_step.any(axis=-1, keepdims=True)
        places = np.arange(self.steps)
        in_later_sequence = places >= self.block_rows
        in_earlier_sequence = earlier_is_drawn & (places + self.block_rows < self.steps)
        sequences_per_step = np.where(in_later_sequence | in_earlier_sequence, 2, 1)
        return 1 / (steps_in_block * sequences_per_step)


class SequencePriorities(Priorities):
    """Gives every step of a block the priority of the block's sequence."""

    def __init__(self, windows: Windows, exponent: float) -> None:
        super().__init__(windows.buffer, exponent)
        self._windows = windows

    def update(self, slots: np.ndarray, errors: np.ndarray, *, defer: bool = False) -> None:
        blocks = self._windows.blocks(*self._buffer.locate(slots))
        block_errors = np.broadcast_to(errors[..., None], blocks.slots.shape)
        super().update(blocks.slots[blocks.is_step], block_errors[blocks.is_step], defer=defer)


class SequenceReplay(ReplaySampler):
    """Samples sequences, uniformly or by priority."""

    batch = SequenceBatch

    def __init__(
        self, buffer: ReplayBuffer, config: Config, total_updates: int, ranks: Ranks, state_size: int
    ) -> None:
        self.windows = Windows.of(buffer, config, state_size)
        super().__init__(buffer, config, total_updates, ranks)
        if self.batch_size < ranks.size:
            raise InputError(
                f"{config.place('train.batch_size')}: {config.train.batch_size:,} steps are too few to give each of "
                f"{ranks.size} ranks a sequence of {self.windows.steps:,}. Raise it, or lower agent.sequence_steps."
            )

    @staticmethod
    def sample_steps(config: Config) -> int:
        return sequence_steps(config)

    def _new_priorities(self, exponent: float) -> Priorities:
        return SequencePriorities(self.windows, exponent)

    def _cut(self, streams: np.ndarray, positions: np.ndarray, updates: range) -> Transitions:
        return self.windows.cut(streams, positions)

    def _blank(self, shape: tuple[int, ...]) -> Transitions:
        return self.windows.blank(shape)
