"""Dopamine's ring checkpoints, which are also the DQN Replay dataset."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.npy import NpyStream
from hvd_rl.datasets.codecs.pickles import load_pickle
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import REPEATED, Notes
from hvd_rl.datasets.recognition import CHECKPOINT_NAME
from hvd_rl.datasets.spaces.box_actions import unstated_action
from hvd_rl.datasets.steps import Span, Spans, Steps, judge_end, spans_of, unpaired_episode
from hvd_rl.datasets.values import action_rows, field_of, flags, per_step
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ObservationSpec

_OBSERVATION, _ACTION, _REWARD, _TERMINAL = (
    f"$store$_{name}" for name in ("observation", "action", "reward", "terminal")
)
_REQUIRED = (_OBSERVATION, _ACTION, _REWARD, _TERMINAL, "add_count", "invalid_range")
_ENDS = "episode_end_indices"
_PICKLED_BYTES_PER_END = 64


def open_dopamine(source: Source, settings: ReadingSettings) -> Log:
    """A part is a whole checkpoint, since gzip cannot seek. Naming one of its files chooses it."""
    folder, chosen = source.place, source.files
    matches = (CHECKPOINT_NAME.fullmatch(file.name) for file in chosen or folder.iterdir())
    numbers = {match["number"] for match in matches if match and (chosen or match["array"] in _REQUIRED)}
    if not numbers:
        raise Unreadable(f"has no {_OBSERVATION}_ckpt.N.gz, so it is not a Dopamine replay buffer.")
    rings = [_Ring(folder, number) for number in sorted(numbers, key=int)]
    rings = [ring for ring in rings if ring.added] or rings[:1]
    first = rings[0]
    for ring in rings:
        if (ring.field, ring.stack) != (first.field, first.stack):
            raise Unreadable(f"checkpoints {first.number} and {ring.number} hold different observations.")
    parts = [
        LogPart(
            f"{folder}: checkpoint {ring.number}", partial(_read, ring, before, settings.time_limit_steps)
        )
        for before, ring in zip([None, *rings], rings, strict=False)
        if ring.added
    ]
    files = [file for ring in rings for name in (*_REQUIRED, _ENDS) if (file := ring.file(name)).exists()]
    with first.stream(_ACTION) as stream:
        action = unstated_action(stream.shape[1:], stream.dtype, (ring.column(_ACTION) for ring in rings))
    return Log("Dopamine", files, ObservationSpec((first.field,)), action, parts, frame_stack=first.stack)


class _Ring:
    """One checkpoint. Its live rows are numbered from 0, oldest first."""

    def __init__(self, folder: Path, number: str) -> None:
        self.folder, self.number = folder, number
        for name in _REQUIRED:
            if not self.file(name).is_file():
                raise Unreadable(f"checkpoint {number} lacks {self.file(name).name}.")
        with self.stream(_OBSERVATION) as frames:
            self.capacity, *shape = frames.shape
            # Dopamine gives a vector a second axis that its env does not have.
            self.field = field_of((), tuple(shape[:1] if shape[1:] == [1] else shape), frames.dtype)
        with self.stream("add_count") as stream:
            self.added = int(stream.whole().item())
            if self.added < 0:
                raise Unreadable(f"claims {self.added} rows.")
        self.live = min(self.added, self.capacity)
        self.oldest = self.added - self.live
        with self.stream("invalid_range") as stream:
            invalid = stream.whole()
            horizon = (self.added - int(invalid[0])) % self.capacity if self.added else 0
            self.stack = len(invalid) - horizon
            if self.stack < 1 or (self.added and not horizon):
                raise Unreadable(f"does not fit add_count, {self.added}: the two are from different saves.")

    def file(self, name: str) -> Path:
        return self.folder / f"{name}_ckpt.{self.number}.gz"

    @contextmanager
    def stream(self, name: str) -> Iterator[NpyStream]:
        with reading(self.file(name)), gzip.open(self.file(name)) as stream:
            inflating: Any = stream
            yield NpyStream(inflating, "the array", self.file(name).stat().st_size)

    def column(self, name: str) -> np.ndarray:
        """Only the live rows: the others are uninitialised memory, or left from an earlier lap."""
        with self.stream(name) as stream:
            if stream.shape[:1] != (self.capacity,):
                raise Unreadable(f"has the shape {list(stream.shape)}, for {self.capacity} observations.")
            stored = stream.whole()
            live = self._in_time_order(action_rows(stored) if name == _ACTION else per_step(stored, name))
            return flags(live, "terminal") if name == _TERMINAL else live

    def marked_ends(self) -> np.ndarray:
        marked = np.zeros(self.capacity, bool)
        if self.file(_ENDS).exists():
            with reading(self.file(_ENDS)), gzip.open(self.file(_ENDS)) as stream:
                slots = load_pickle(stream.read(1024 + self.capacity * _PICKLED_BYTES_PER_END))
                if not isinstance(slots, list) or not all(
                    isinstance(slot, int | np.integer) and 0 <= slot < self.capacity for slot in slots
                ):
                    raise Unreadable(f"is not a set of row numbers below {self.capacity}.")
                marked[slots] = True
        return self._in_time_order(marked)

    def slot(self, row: int) -> int:
        return (self.oldest + row) % self.capacity

    def _in_time_order(self, slots: np.ndarray) -> np.ndarray:
        return np.roll(slots, -self.slot(0), axis=0)[: self.live]


_Stretch = tuple[Span, int]  # an episode's rows, and how many of the first are there for the frame stack only


def _read(ring: _Ring, before: _Ring | None, limit: int | None, notes: Notes) -> Iterator[Episode]:
    actions, rewards, terminal = (ring.column(name) for name in (_ACTION, _REWARD, _TERMINAL))
    ends = ring.marked_ends()
    fresh = _first_fresh_row(ring, before, actions, rewards, ends | terminal)
    notes.drop(REPEATED, fresh)
    stretches = _stretches(spans_of(terminal, ends), ring.stack, fresh)
    flags_are_clear = (ends & ~terminal).any()
    for (span, lead), frames in _with_frames(ring, stretches):
        # Black frames before the first step are padding, or at least give the same stacks as padding.
        blank = next((row for row in range(lead) if frames[row].any()), lead)
        notes.drop(
            "the steps before it, which its frame stack needs, are not in the checkpoint", lead - blank
        )
        start = span.start + blank
        if not flags_are_clear:
            whole = blank == lead and (span.start > fresh or ring.stack > 1 or not ring.oldest)
            span = judge_end(span, span.stop - start, limit, notes, whole=whole)
        steps = Steps((frames[blank:],), actions[start : span.stop], rewards[start : span.stop])
        yield from unpaired_episode(f"{ring.number}:{start}", steps, span.terminated, notes, lead - blank)


def _first_fresh_row(
    ring: _Ring, before: _Ring | None, actions: np.ndarray, rewards: np.ndarray, ends: np.ndarray
) -> int:
    """Training checkpoints are snapshots of one ring, so each repeats rows of the one before it."""
    if before is None or not ring.oldest < before.added <= ring.added:
        return 0
    shared = before.added - ring.oldest
    for name, column in ((_ACTION, actions), (_REWARD, rewards)):
        if not np.array_equal(before.column(name)[-shared:], column[:shared]):
            return 0
    # Its last row had no successor yet.
    return shared if ends[shared - 1] else shared - 1


def _stretches(spans: Spans, stack: int, fresh: int) -> list[_Stretch]:
    stretches = []
    for span in spans:
        start = span.start + stack - 1 if span.start else 0  # padding follows every end
        first = max(start, fresh, stack - 1)
        if first < span.stop:
            lead = min(first - start, stack - 1)
            stretches.append((span._replace(start=first - lead), lead))
    return stretches


def _with_frames(ring: _Ring, stretches: list[_Stretch]) -> Iterator[tuple[_Stretch, np.ndarray]]:
    """In the file's order, so that it is inflated once. An episode that wraps around comes last."""
    ordered = sorted(stretches, key=lambda stretch: ring.slot(stretch[0].start))
    ranges = [(ring.slot(span.start), ring.slot(span.start) + span.stop - span.start) for span, _ in ordered]
    with ring.stream(_OBSERVATION) as stream:
        wrapped = stream[0 : max(0, ranges[-1][1] - ring.capacity) if ranges else 0]
        for stretch, (start, stop) in zip(ordered, ranges, strict=True):
            frames = stream[start : min(stop, ring.capacity)]
            if stop > ring.capacity:
                frames = np.concatenate([frames, wrapped])
            yield stretch, frames.reshape(-1, *ring.field.shape)
        stream.finish()
