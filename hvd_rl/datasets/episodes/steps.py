"""The rules that turn logged rows into episodes, for every format that does not store T + 1 observations."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.log import LogPart
from hvd_rl.datasets.notes import NO_SUCCESSOR, Notes
from hvd_rl.specs.episodes import Episode, EpisodeBlock, index_within_runs, rank_among_equals
from hvd_rl.specs.spaces import Leaves, ObservationSpec

_BLOCK_BYTES = 1 << 20
# Every rank reads a block to take its own episodes, so larger ones are parts of their own.
_SHORT_EPISODE_BYTES = 64 << 10
_BROKEN_CHAIN = (
    "Some next observations differ from the observation in the following row. Every row is still a "
    "transition, but n-step returns and frame stacks stop at those places."
)


class Steps(NamedTuple):
    """Rows in time order. Each has an observation, the action taken from it and the reward that followed."""

    observations: Leaves
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Leaves = ()  # empty if the log has none
    masks: np.ndarray | None = None  # the legal actions at each observation
    propensities: np.ndarray | None = None  # the behaviour policy's probability of each action
    next_masks: np.ndarray | None = None  # the legal actions at each next observation

    def rows(self, index: slice | np.ndarray) -> "Steps":
        return Steps(
            observations=tuple(leaf[index] for leaf in self.observations),
            actions=self.actions[index],
            rewards=self.rewards[index],
            next_observations=tuple(leaf[index] for leaf in self.next_observations),
            masks=None if self.masks is None else self.masks[index],
            propensities=None if self.propensities is None else self.propensities[index],
            next_masks=None if self.next_masks is None else self.next_masks[index],
        )


class Span(NamedTuple):
    """The rows of one logged episode, and how it ended."""

    start: int
    stop: int
    terminated: bool
    truncated: bool


@dataclass(frozen=True)
class Spans:
    """The rows and the ends of many logged episodes, as an array for each attribute of `Span`."""

    starts: np.ndarray
    stops: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def of(cls, span: Span) -> "Spans":
        return cls(*(np.array([value]) for value in span))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Span]:
        arrays = (self.starts, self.stops, self.terminated, self.truncated)
        return map(Span, *(array.tolist() for array in arrays))

    def __getitem__(self, index: slice | np.ndarray) -> "Spans":
        return Spans(self.starts[index], self.stops[index], self.terminated[index], self.truncated[index])

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def rows(self) -> np.ndarray:
        """The numbers of all spans' rows, end to end."""
        return self.starts.repeat(self.lengths) + index_within_runs(self.lengths)


def join_steps(runs: Sequence[Steps]) -> Steps:
    """Returns the runs end to end, without masks, and with propensities only if all have them."""
    propensities = [run.propensities for run in runs if run.propensities is not None]
    return Steps(
        observations=_join_leaves([run.observations for run in runs]),
        actions=np.concatenate([run.actions for run in runs]),
        rewards=np.concatenate([run.rewards for run in runs]),
        next_observations=_join_leaves([run.next_observations for run in runs]),
        propensities=np.concatenate(propensities) if len(propensities) == len(runs) else None,
    )


def _join_leaves(runs: Sequence[Leaves]) -> Leaves:
    return tuple(map(np.concatenate, zip(*runs, strict=True)))


def spans_of(terminated: np.ndarray, truncated: np.ndarray, last: np.ndarray | bool = False) -> Spans:
    """Cuts rows into spans after every flag. Without a flag, a `last` row or the very last ends an unfinished one."""
    ends = terminated | truncated | last
    ends[-1:] = True
    last_rows = np.flatnonzero(ends)
    return Spans(
        starts=np.append(0, last_rows + 1)[:-1],
        stops=last_rows + 1,
        terminated=terminated[last_rows],
        truncated=truncated[last_rows] & ~terminated[last_rows],
    )


def judge_ends(
    spans: Spans, lengths: np.ndarray, limit: int | None, notes: Notes, *, whole: np.ndarray | bool = True
) -> Spans:
    """Returns the spans with each end at the step limit as a truncation, for logs with one flag for all ends.

    An episode whose start is lost is not `whole`. Given a limit, its end could be either, and so is neither.
    Without a limit, the lengths are noted, since they may show that there was one.
    """
    if not limit:
        notes.unclear_ends.update(lengths[spans.terminated & whole].tolist())
        return spans
    too_long = lengths[lengths > limit]
    if too_long.size:
        raise Unreadable(f"has an episode of {too_long[0]} steps, but dataset.time_limit_steps is {limit}.")
    at_limit = lengths == limit
    return replace(
        spans, terminated=spans.terminated & whole & ~at_limit, truncated=spans.truncated | at_limit
    )


def judge_end(span: Span, length: int, limit: int | None, notes: Notes, *, whole: bool = True) -> Span:
    """Applies `judge_ends` to one episode."""
    (judged,) = judge_ends(Spans.of(span), np.array([length]), limit, notes, whole=whole)
    return judged


def differing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns which rows of two runs of observations are not the same."""
    if first.shape != second.shape:
        shapes = f"{list(first.shape[1:])} and {list(second.shape[1:])}"
        raise Unreadable(f"has observations and next observations of different shapes, {shapes}.")
    are_floats = first.dtype.kind == second.dtype.kind == "f"
    if are_floats and first.dtype != second.dtype:
        with np.errstate(over="ignore"):
            first = first.astype(np.float32)
            second = second.astype(np.float32)
    unequal = first != second
    if are_floats:
        unequal &= ~(np.isnan(first) & np.isnan(second))  # a table's missing values
    return unequal.any(axis=tuple(range(1, first.ndim)))


def block_parts(
    lengths: np.ndarray,
    spec: ObservationSpec,
    place: Callable[[int], str],
    read: Callable[[slice, Notes], EpisodeBlock],
) -> list[LogPart]:
    """Returns the parts of a log whose episodes have these lengths. Short ones share a part, as its groups.

    `place` says where an episode is, given its number, and `read` returns the episodes of a slice of numbers.
    """
    row_bytes = sum(math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in spec.fields)
    sizes = lengths * row_bytes
    is_large = sizes > _SHORT_EPISODE_BYTES
    fills_block = np.diff(sizes.cumsum() // _BLOCK_BYTES, prepend=-1) > 0
    begins_part = is_large | np.roll(is_large, 1) | fills_block

    def part(first: int, stop: int) -> LogPart:
        return LogPart(
            place=f"{place(first)} and on" if stop - first > 1 else place(first),
            read=lambda notes: [read(slice(first, stop), notes)],
            groups=stop - first,
            group_place=lambda group: place(first + group),
        )

    return [
        part(first, stop) for first, stop in pairwise([*np.flatnonzero(begins_part).tolist(), len(sizes)])
    ]


def block_of(
    names: Sequence[int | str] | np.ndarray,
    steps: Steps,
    spans: Spans,
    notes: Notes,
    *,
    groups: np.ndarray | None = None,
    breaks_are_resets: np.ndarray | bool = False,
    chained: bool = False,
) -> EpisodeBlock:
    """Returns the episodes of `spans`, whose rows are `steps`, end to end. `names` has an id for each span.

    Each span is a group, unless `groups` says otherwise: a reader that drops rows from the middle of a logged
    episode gives its pieces one name and one group.

    A span is cut at each break, where a next observation is not the following row's observation. In a log that
    leaves some ends unmarked, `breaks_are_resets`, and each piece gets a name of its own. Steps that are known
    to be `chained` are not searched for breaks.
    """
    span_ids = np.array(names, object)
    if groups is None:
        groups = np.arange(len(spans))
    if not steps.next_observations:
        return _unpaired_block(span_ids, groups, steps, spans, notes)

    leaves = list(zip(steps.observations, steps.next_observations, strict=True))
    ends_piece = np.zeros(len(steps.actions), bool)
    if not chained:
        for now, after in leaves:
            ends_piece[:-1] |= differing(after[:-1], now[1:])
    last_row_of_span = spans.lengths.cumsum() - 1
    ends_piece[last_row_of_span] = True

    # From here on, arrays have an element for each piece.
    last_rows = np.flatnonzero(ends_piece)
    span = last_row_of_span.searchsorted(last_rows)
    closes_span = last_row_of_span[span] == last_rows
    number_in_span = rank_among_equals(span)
    is_reset = np.broadcast_to(breaks_are_resets, len(spans))[span]
    if number_in_span[~is_reset].any():
        notes.warn(_BROKEN_CHAIN)
    ids = span_ids[span]
    for piece in np.flatnonzero(is_reset & (number_in_span > 0)):
        ids[piece] = f"{ids[piece]}+{number_in_span[piece]}"

    final_masks = True if steps.next_masks is None else steps.next_masks[last_rows]
    return EpisodeBlock(
        ids=ids,
        terminated=spans.terminated[span] & closes_span,
        truncated=spans.truncated[span] & closes_span,
        leads=np.zeros(len(last_rows), int),
        lengths=np.diff(last_rows, prepend=-1),
        groups=groups[span],
        observations=tuple(_insert_after(now, last_rows, after[last_rows]) for now, after in leaves),
        actions=steps.actions,
        rewards=steps.rewards,
        masks=None if steps.masks is None else np.insert(steps.masks, last_rows + 1, final_masks, axis=0),
        propensities=steps.propensities,
    )


def _unpaired_block(
    ids: np.ndarray, groups: np.ndarray, steps: Steps, spans: Spans, notes: Notes
) -> EpisodeBlock:
    """Returns the episodes of rows without next observations.

    A terminal last step needs none, so its observation is repeated. Any other last step is dropped, and its
    observation is the final one.
    """
    last_rows = spans.lengths.cumsum() - 1
    terminal_rows = last_rows[spans.terminated]
    dropped_rows = last_rows[~spans.terminated]
    notes.drop(NO_SUCCESSOR, len(dropped_rows))
    lengths = np.where(spans.terminated, spans.lengths, spans.lengths - 1)
    block = EpisodeBlock(
        ids=ids,
        terminated=spans.terminated,
        truncated=np.zeros(len(spans), bool),
        leads=np.zeros(len(spans), int),
        lengths=lengths,
        groups=groups,
        observations=tuple(
            _insert_after(leaf, terminal_rows, leaf[terminal_rows]) for leaf in steps.observations
        ),
        actions=np.delete(steps.actions, dropped_rows, axis=0),
        rewards=np.delete(steps.rewards, dropped_rows, axis=0),
        masks=None if steps.masks is None else np.insert(steps.masks, terminal_rows + 1, True, axis=0),
        propensities=None
        if steps.propensities is None
        else np.delete(steps.propensities, dropped_rows, axis=0),
    )
    return block.select(lengths > 0)


def _insert_after(array: np.ndarray, positions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if not len(positions):
        return array
    return np.insert(array.astype(np.result_type(array, rows), copy=False), positions + 1, rows, axis=0)


def episodes_of(
    name: int | str, steps: Steps, span: Span, notes: Notes, *, breaks_are_resets: bool = False
) -> Iterator[Episode]:
    """Applies `block_of` to one logged episode, whose rows are `steps`. Only the flags of `span` are read."""
    spans = Spans.of(Span(0, len(steps.actions), bool(span.terminated), bool(span.truncated)))
    return iter(block_of([name], steps, spans, notes, breaks_are_resets=breaks_are_resets))


def unpaired_episode(
    name: int | str, steps: Steps, terminated: bool, notes: Notes, lead: int = 0
) -> Iterator[Episode]:
    """Yields the episode of T rows without a final observation, if it has a step after the `lead` ones."""
    lengths = {len(array) for array in (*steps.observations, steps.actions, steps.rewards)}
    if len(lengths) > 1:
        raise Unreadable(f"episode {name}: its observations, actions and rewards differ in number.")
    if not len(steps.actions):
        return
    span = Span(0, len(steps.actions), terminated, truncated=False)
    for episode in episodes_of(name, steps, span, notes):
        if len(episode) > lead:
            yield replace(episode, lead=lead)
