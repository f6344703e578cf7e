"""Reads Dopamine's checkpoints of its ring buffer, which are also the DQN Replay dataset.

A checkpoint is one gzipped npy file for each array. A *slot* is a place in those arrays. A *row* counts the
slots that hold steps from 0, oldest first.
"""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.npy import NpyStream
from hvd_rl.datasets.codecs.pickles import load_pickle
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.episodes.steps import Span, Spans, Steps, judge_end, spans_of, unpaired_episode
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import REPEATED, Notes
from hvd_rl.datasets.recognition import CHECKPOINT_NAME
from hvd_rl.datasets.spaces.box_actions import unstated_action
from hvd_rl.datasets.values import action_rows, field_of, flags, per_step
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ObservationSpec

_OBSERVATION = "$store$_observation"
_ACTION = "$store$_action"
_REWARD = "$store$_reward"
_TERMINAL = "$store$_terminal"
_REQUIRED = (_OBSERVATION, _ACTION, _REWARD, _TERMINAL, "add_count", "invalid_range")
_ENDS = "episode_end_indices"
_PICKLED_BYTES_PER_END = 64


def open_dopamine(source: Source, settings: ReadingSettings) -> Log:
    """Opens a folder's checkpoints, or those whose files were named. Each is one part, since gzip cannot seek."""
    folder = source.place
    checkpoints = [_Checkpoint(folder, number) for number in _checkpoint_numbers(source)]
    checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.rows_added] or checkpoints[:1]
    first = checkpoints[0]

    parts = []
    files = []
    previous = None
    for checkpoint in checkpoints:
        if (checkpoint.field, checkpoint.frame_stack) != (first.field, first.frame_stack):
            raise Unreadable(
                f"checkpoints {first.number} and {checkpoint.number} hold different observations."
            )
        if checkpoint.rows_added:
            read = partial(_read_episodes, checkpoint, previous, settings.time_limit_steps)
            parts.append(LogPart(f"{folder}: checkpoint {checkpoint.number}", read))
        files += [file for file in map(checkpoint.file, (*_REQUIRED, _ENDS)) if file.exists()]
        previous = checkpoint

    notes = Notes()
    if not (settings.time_limit_steps or settings.episode_end):
        _note_flagged_lengths(checkpoints, notes)
    with first.stream(_ACTION) as stream:
        logged_actions = (checkpoint.column(_ACTION) for checkpoint in checkpoints)
        action = unstated_action(stream.shape[1:], stream.dtype, logged_actions)
    return Log(
        "Dopamine",
        files,
        ObservationSpec((first.field,)),
        action,
        parts,
        notes,
        frame_stack=first.frame_stack,
    )


def _checkpoint_numbers(source: Source) -> list[str]:
    numbers = set()
    for file in source.files or source.place.iterdir():
        match = CHECKPOINT_NAME.fullmatch(file.name)
        if match and (source.files or match["array"] in _REQUIRED):
            numbers.add(match["number"])
    if not numbers:
        raise Unreadable(f"has no {_OBSERVATION}_ckpt.N.gz, so it is not a Dopamine replay buffer.")
    return sorted(numbers, key=int)


class _Checkpoint:
    """One snapshot of the ring buffer."""

    def __init__(self, folder: Path, number: str) -> None:
        self.folder = folder
        self.number = number
        for name in _REQUIRED:
            if not self.file(name).is_file():
                raise Unreadable(f"checkpoint {number} lacks {self.file(name).name}.")
        with self.stream(_OBSERVATION) as frames:
            self.capacity, *shape = frames.shape
            if shape[1:] == [1]:  # Dopamine gives a vector a second axis that its env does not have
                shape = shape[:1]
            self.field = field_of((), tuple(shape), frames.dtype)
        with self.stream("add_count") as stream:
            self.rows_added = int(stream.whole().item())
            if self.rows_added < 0:
                raise Unreadable(f"claims {self.rows_added} rows.")
        self.rows_held = min(self.rows_added, self.capacity)
        self.rows_overwritten = self.rows_added - self.rows_held
        with self.stream("invalid_range") as stream:
            self.frame_stack = self._frame_stack(invalid_slots=stream.whole())

    def _frame_stack(self, invalid_slots: np.ndarray) -> int:
        """Returns the agent's frame stack, which only the slots that Dopamine never samples reveal.

        Those are the n-step horizon before the cursor, and one frame stack from the cursor on.
        """
        horizon = (self.rows_added - int(invalid_slots[0])) % self.capacity if self.rows_added else 0
        frame_stack = len(invalid_slots) - horizon
        if frame_stack < 1 or (self.rows_added and not horizon):
            raise Unreadable(f"does not fit add_count, {self.rows_added}: the two are from different saves.")
        return frame_stack

    def file(self, name: str) -> Path:
        return self.folder / f"{name}_ckpt.{self.number}.gz"

    @contextmanager
    def stream(self, name: str) -> Iterator[NpyStream]:
        file = self.file(name)
        with reading(file), gzip.open(file) as stream:
            yield NpyStream(cast(IO[bytes], stream), "the array", file.stat().st_size)

    def column(self, name: str) -> np.ndarray:
        """Returns an array by row. Slots that hold no step are uninitialised memory, and are left out."""
        with self.stream(name) as stream:
            if stream.shape[:1] != (self.capacity,):
                raise Unreadable(f"has the shape {list(stream.shape)}, for {self.capacity} observations.")
            stored = stream.whole()
            rows = self._by_row(action_rows(stored) if name == _ACTION else per_step(stored, name))
            return flags(rows, "terminal") if name == _TERMINAL else rows

    def marked_ends(self) -> np.ndarray:
        """Returns which rows end an episode for any reason. Older checkpoints mark none."""
        marked = np.zeros(self.capacity, bool)
        file = self.file(_ENDS)
        if file.exists():
            with reading(file), gzip.open(file) as stream:
                slots = load_pickle(stream.read(1024 + self.capacity * _PICKLED_BYTES_PER_END))
                if not isinstance(slots, list) or not all(map(self._is_slot, slots)):
                    raise Unreadable(f"is not a set of row numbers below {self.capacity}.")
                marked[slots] = True
        return self._by_row(marked)

    def slot_of(self, row: int) -> int:
        return (self.rows_overwritten + row) % self.capacity

    def _is_slot(self, value: object) -> bool:
        return isinstance(value, int | np.integer) and 0 <= int(value) < self.capacity

    def _by_row(self, by_slot: np.ndarray) -> np.ndarray:
        return np.roll(by_slot, -self.slot_of(0), axis=0)[: self.rows_held]


class _Stretch(NamedTuple):
    """The rows to read of one episode."""

    span: Span
    lead: int  # how many of the first are there only to fill the frame stack


def _note_flagged_lengths(checkpoints: list[_Checkpoint], notes: Notes) -> None:
    """Notes the lengths of episodes whose `terminal` may be a time limit, unless a longer piece rules that out."""
    lengths: list[int] = []
    longest_piece = 0
    for previous, checkpoint in zip([None, *checkpoints], checkpoints, strict=False):
        if checkpoint.rows_added:
            new_lengths, longest = _flagged_lengths(checkpoint, previous)
            lengths += new_lengths
            longest_piece = max(longest_piece, longest)
    if longest_piece <= max(lengths, default=0):
        notes.unclear_ends.update(lengths)


def _flagged_lengths(checkpoint: _Checkpoint, previous: _Checkpoint | None) -> tuple[list[int], int]:
    """Returns the lengths of the new, whole episodes that `terminal` alone ends, and that of the longest piece."""
    terminal = checkpoint.column(_TERMINAL)
    ends = checkpoint.marked_ends()
    if (ends & ~terminal).any():
        return [], 0
    actions = checkpoint.column(_ACTION)
    first_new_row = _first_new_row(checkpoint, previous, actions, checkpoint.column(_REWARD), terminal)
    spans = spans_of(terminal, ends)
    has_start = (spans.starts > 0) | (checkpoint.rows_overwritten == 0)
    lengths = spans.lengths - (checkpoint.frame_stack - 1)  # without the padding
    counted = spans.terminated & has_start & (spans.stops > first_new_row)
    return lengths[counted].tolist(), int(lengths.max())


def _read_episodes(
    checkpoint: _Checkpoint, previous: _Checkpoint | None, time_limit: int | None, notes: Notes
) -> Iterator[Episode]:
    actions = checkpoint.column(_ACTION)
    rewards = checkpoint.column(_REWARD)
    terminal = checkpoint.column(_TERMINAL)
    ends = checkpoint.marked_ends()
    first_new_row = _first_new_row(checkpoint, previous, actions, rewards, ends | terminal)
    notes.drop(REPEATED, first_new_row)
    stretches = _stretches(spans_of(terminal, ends), checkpoint.frame_stack, first_new_row)
    marks_time_limits = (ends & ~terminal).any()
    for (span, lead), frames in _with_frames(checkpoint, stretches):
        # Black frames before the first step are padding, or at least give the same stacks as padding.
        padding = next((row for row in range(lead) if frames[row].any()), lead)
        notes.drop(
            "the steps before it, which its frame stack needs, are not in the checkpoint", lead - padding
        )
        start = span.start + padding
        if time_limit and not marks_time_limits:
            # Without frame stacks there is no padding to show that the oldest episode still has its start.
            may_be_cut = (
                checkpoint.frame_stack == 1
                and checkpoint.rows_overwritten > 0
                and span.start <= first_new_row
            )
            span = judge_end(
                span, span.stop - start, time_limit, notes, whole=padding == lead and not may_be_cut
            )
        steps = Steps((frames[padding:],), actions[start : span.stop], rewards[start : span.stop])
        yield from unpaired_episode(
            f"{checkpoint.number}:{start}", steps, span.terminated, notes, lead - padding
        )


def _first_new_row(
    checkpoint: _Checkpoint,
    previous: _Checkpoint | None,
    actions: np.ndarray,
    rewards: np.ndarray,
    ends: np.ndarray,
) -> int:
    """Returns the first row whose step the previous checkpoint did not give.

    Training checkpoints are snapshots of one ring, so each repeats rows of the one before it.
    """
    if previous is None or not checkpoint.rows_overwritten < previous.rows_added <= checkpoint.rows_added:
        return 0
    shared = previous.rows_added - checkpoint.rows_overwritten
    for name, column in ((_ACTION, actions), (_REWARD, rewards)):
        if not np.array_equal(previous.column(name)[-shared:], column[:shared]):
            return 0
    # Unless it ended an episode, the last shared row had no successor yet, and so gave no step.
    return shared if ends[shared - 1] else shared - 1


def _stretches(spans: Spans, frame_stack: int, first_new_row: int) -> list[_Stretch]:
    """Returns each episode's new steps, with the rows before them that their frame stacks need."""
    history = frame_stack - 1
    stretches = []
    for span in spans:
        start = span.start + history if span.start else 0  # padding follows every end
        first_step = max(start, first_new_row, history)
        if first_step < span.stop:
            lead = min(first_step - start, history)
            stretches.append(_Stretch(span._replace(start=first_step - lead), lead))
    return stretches


def _with_frames(checkpoint: _Checkpoint, stretches: list[_Stretch]) -> Iterator[tuple[_Stretch, np.ndarray]]:
    """Yields each stretch with its frames, in the file's order, so that the file is inflated only once.

    An episode that wraps around the end of the ring comes last.
    """

    def slots_of(stretch: _Stretch) -> range:
        first_slot = checkpoint.slot_of(stretch.span.start)
        return range(first_slot, first_slot + stretch.span.stop - stretch.span.start)

    capacity = checkpoint.capacity
    ordered = sorted(stretches, key=lambda stretch: slots_of(stretch).start)
    wrapped_count = max(0, slots_of(ordered[-1]).stop - capacity) if ordered else 0
    with checkpoint.stream(_OBSERVATION) as stream:
        wrapped_frames = stream[0:wrapped_count]
        for stretch in ordered:
            slots = slots_of(stretch)
            frames = stream[slots.start : min(slots.stop, capacity)]
            if slots.stop > capacity:
                frames = np.concatenate([frames, wrapped_frames])
            yield stretch, frames.reshape(-1, *checkpoint.field.shape)
        stream.finish()
