"""The rules that turn logged rows into episodes, for every format that does not store T + 1 observations."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import NO_SUCCESSOR, Notes
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import Leaves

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

    def rows(self, index: slice | np.ndarray) -> "Steps":
        return Steps(
            tuple(leaf[index] for leaf in self.observations),
            self.actions[index],
            self.rewards[index],
            tuple(leaf[index] for leaf in self.next_observations),
        )


class Span(NamedTuple):
    """The rows of one logged episode, and how it ended."""

    start: int
    stop: int
    terminated: bool
    truncated: bool


def join_steps(runs: Sequence[Steps]) -> Steps:
    return Steps(
        tuple(map(np.concatenate, zip(*(run.observations for run in runs), strict=True))),
        np.concatenate([run.actions for run in runs]),
        np.concatenate([run.rewards for run in runs]),
        tuple(map(np.concatenate, zip(*(run.next_observations for run in runs), strict=True))),
    )


def spans_of(terminated: np.ndarray, truncated: np.ndarray) -> list[Span]:
    """Cut rows after every flag. The rows after the last flag are an unfinished episode."""
    stops = (np.flatnonzero(terminated | truncated) + 1).tolist()
    if len(terminated) and stops[-1:] != [len(terminated)]:
        stops.append(len(terminated))
    return [
        Span(start, stop, bool(terminated[stop - 1]), bool(truncated[stop - 1] and not terminated[stop - 1]))
        for start, stop in pairwise([0, *stops])
    ]


def judge_end(span: Span, length: int, limit: int | None, notes: Notes, *, whole: bool = True) -> Span:
    """For logs with one flag for every kind of end: an end at the step limit is a truncation.

    An episode whose start is lost is not `whole`. Given a limit, its end could be either, and is neither.
    """
    if limit and length > limit:
        raise Unreadable(f"has an episode of {length} steps, but dataset.time_limit_steps is {limit}.")
    if length == limit:
        return span._replace(terminated=False, truncated=True)
    if limit and not whole:
        return span._replace(terminated=False)
    if span.terminated and whole and not limit:
        notes.unclear_ends[length] += 1
    return span


def differing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which rows of two runs of observations are not the same."""
    if first.shape != second.shape:
        shapes = f"{list(first.shape[1:])} and {list(second.shape[1:])}"
        raise Unreadable(f"has observations and next observations of different shapes, {shapes}.")
    if first.dtype.kind == second.dtype.kind == "f" and first.dtype != second.dtype:
        with np.errstate(over="ignore"):
            first, second = first.astype(np.float32), second.astype(np.float32)
    return (first != second).any(axis=tuple(range(1, first.ndim)))


def episodes_of(
    name: int | str, steps: Steps, span: Span, notes: Notes, *, breaks_are_resets: bool = False
) -> Iterator[Episode]:
    """`steps` are the rows of `span`. Where some ends have no mark, a break starts a new episode."""
    if not steps.next_observations:
        yield from unpaired_episode(name, steps, span.terminated, notes)
        return
    count = len(steps.actions)
    broken = np.zeros(count - 1, bool)
    for now, after in zip(steps.observations, steps.next_observations, strict=True):
        broken |= differing(after[:-1], now[1:])
    if broken.any() and not breaks_are_resets:
        notes.warn(_BROKEN_CHAIN)
    for number, (start, stop) in enumerate(pairwise([0, *(np.flatnonzero(broken) + 1).tolist(), count])):
        yield Episode(
            f"{name}+{number}" if number and breaks_are_resets else name,
            tuple(
                np.concatenate([now[start:stop], after[stop - 1 : stop]])
                for now, after in zip(steps.observations, steps.next_observations, strict=True)
            ),
            steps.actions[start:stop],
            steps.rewards[start:stop],
            terminated=span.terminated and stop == count,
            truncated=span.truncated and stop == count,
        )


def unpaired_episode(
    name: int | str, steps: Steps, terminated: bool, notes: Notes, lead: int = 0
) -> Iterator[Episode]:
    """T rows with no final observation: a terminal last step is kept, and any other is dropped."""
    lengths = {len(array) for array in (*steps.observations, steps.actions, steps.rewards)}
    if len(lengths) > 1:
        raise Unreadable(f"episode {name}: its observations, actions and rewards differ in number.")
    if not len(steps.actions):
        return
    if terminated:
        observations = tuple(np.concatenate([leaf, leaf[-1:]]) for leaf in steps.observations)
        yield Episode(name, observations, steps.actions, steps.rewards, terminated=True, lead=lead)
        return
    notes.drop(NO_SUCCESSOR)
    if len(steps.actions) - 1 > lead:
        yield Episode(name, steps.observations, steps.actions[:-1], steps.rewards[:-1], False, lead=lead)
