"""Replay of sequences, with stored states and a burn-in (Kapturowski et al., 2019).

A sequence is a window on a stream's rows, so nothing is kept twice. Streams are divided into blocks of half a
sequence, and a sequence begins with each block. A step is drawn as `ReplaySampler` draws it, and stands for the
sequence of its block. So shards weigh what their steps do, and priorities are saved and resharded row by row.
"""

from dataclasses import dataclass

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import OffPolicySettings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.histories import follow_gaps, stored_last_steps, stored_states
from hvd_rl.replay.priorities import Priorities
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.replay.sampler import sequence_steps
from hvd_rl.specs.rows import SequenceBatch


@dataclass(frozen=True)
class Windows:
    """Cuts sequences from a store. Each has `burn_in` rows, `steps` that are learned from, and `n_step` more."""

    buffer: ReplayBuffer
    steps: int
    burn_in: int
    state_size: int
    gamma: float
    n_step: int
    reward_clip: float | None

    @classmethod
    def of(cls, buffer: ReplayBuffer, config: Config, state_size: int) -> "Windows":
        agent, steps = config.agent, sequence_steps(config)
        assert isinstance(agent, OffPolicySettings)
        burn_in = steps // 2 if agent.burn_in_steps is None else agent.burn_in_steps
        return cls(buffer, steps, burn_in, state_size, agent.gamma, agent.n_step, agent.reward_clip)

    @property
    def period(self) -> int:
        return -(-self.steps // 2)

    def block(self, streams: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[..., period]: the slots of these rows' blocks, and which of them hold a step."""
        rows = (positions - positions % self.period)[..., None] + np.arange(self.period)
        return self.buffer.slots(streams[..., None], rows), self._hold_steps(streams[..., None], rows)

    def _hold_steps(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.buffer.usable(streams, positions) & (positions < self.buffer.heads[streams])

    def cut(self, streams: np.ndarray, positions: np.ndarray) -> Transitions:
        """The sequences of the blocks that hold these steps."""
        buffer, burn_in, time = self.buffer, self.burn_in, np.arange(self.burn_in + self.steps + self.n_step)
        streams, positions = streams[..., None], positions[..., None]
        rows = positions - positions % self.period - 1 - burn_in + time
        held = (rows >= buffer.tails[streams]) & (rows < buffer.heads[streams])
        slots = np.where(held, buffer.slots(streams, rows), 0)
        carried = self._hold_steps(streams, rows) & (time > 0)
        # A step is completed by the row after its observation.
        decided, completed = (
            slice(burn_in, burn_in + self.steps),
            slice(burn_in + 1, burn_in + 1 + self.steps),
        )
        # Where each row's unbroken run begins. That of the first step gets the stored state, and later ones zeros.
        began = np.maximum.accumulate(np.where(carried, 0, time), -1)
        first = np.take_along_axis(began, burn_in + carried[..., completed].argmax(-1)[..., None], -1)
        # A run that follows a gap in its episode needs a stored state too, and gets it if its own step was drawn.
        resumes = np.take_along_axis(follow_gaps(buffer, slots), began, -1)
        drawn = burn_in + positions % self.period
        origin = np.where(np.take_along_axis(resumes, drawn, -1), np.take_along_axis(began, drawn, -1), first)
        known = (began == origin) | ((began > origin) & ~resumes)
        counts = carried[..., completed] & known[..., decided]
        # The step that was drawn fills the places that do not count, so that no loss meets a made-up one.
        filled = np.where(counts, rows[..., completed], positions)
        columns, frames = buffer.transitions(
            np.broadcast_to(streams, filled.shape), filled, self.gamma, self.n_step, self.reward_clip
        )
        ahead = (frames["next_observation"][..., -1] - frames["observation"][..., -1]) % buffer.capacities[
            streams
        ]
        columns |= {
            "state": stored_states(buffer, np.take_along_axis(slots, origin, -1)[..., 0], self.state_size),
            "last": stored_last_steps(buffer, slots),
            "carried": carried,
            "origin": time == origin,
            "share": (counts * self._shares(streams[..., 0], positions[..., 0])).astype(np.float32),
            "successor": (np.arange(self.steps) + ahead).astype(np.int32),
        }
        seen = buffer.frame_slots(np.broadcast_to(streams, rows.shape), rows)
        return Transitions(columns, {"frames": np.where(held[..., None], seen, 0)})

    def _shares(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[..., steps]: weights with which every stored step counts alike in the long run.

        A sequence is drawn as often as its block has steps, and a step lies in the sequences of two blocks unless
        the earlier has none. A plain mean would favour the steps next to a hole, such as an episode's last.
        """
        own, earlier = (
            self.block(streams, at)[1].sum(-1, keepdims=True) for at in (positions, positions - self.period)
        )
        places = np.arange(self.steps)
        twice = (places >= self.period) | ((earlier > 0) & (places + self.period < self.steps))
        return 1 / (own * (1 + twice))

    def blank(self, shape: tuple[int, ...]) -> Transitions:
        """Harmless filler, made of the zero row."""
        buffer, steps = self.buffer, (*shape, self.steps)
        slots = np.zeros((*shape, self.burn_in + self.steps + self.n_step), np.int64)
        columns = buffer.blank_transitions(steps).columns | {
            "state": stored_states(buffer, slots[..., 0], self.state_size),
            "last": stored_last_steps(buffer, slots),
            "carried": slots > 0,
            "origin": slots > 0,
            "share": np.zeros(steps, np.float32),
            "successor": np.zeros(steps, np.int32),
        }
        return Transitions(columns, {"frames": slots[..., None].repeat(buffer.frame_stack, -1)})


class SequencePriorities(Priorities):
    """Every step of a block has the priority of the block's sequence."""

    def __init__(self, windows: Windows, exponent: float) -> None:
        super().__init__(windows.buffer, exponent)
        self._windows = windows

    def update(self, slots: np.ndarray, errors: np.ndarray, *, defer: bool = False) -> None:
        slots, steps = self._windows.block(*self._buffer.locate(slots))
        super().update(slots[steps], np.broadcast_to(errors[..., None], slots.shape)[steps], defer=defer)


class SequenceReplay(ReplaySampler):
    batch = SequenceBatch  # type: ignore[assignment]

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

    def _cut(self, streams: np.ndarray, positions: np.ndarray) -> Transitions:
        return self.windows.cut(streams, positions)

    def _blank(self, shape: tuple[int, ...]) -> Transitions:
        return self.windows.blank(shape)
