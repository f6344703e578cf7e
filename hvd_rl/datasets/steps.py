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


def judge_end(span: Span, length: int, limit: int | None, notes: Notes) -> Span:
    """For logs with one flag for every kind of end: an end at the step limit is a truncation."""
    if limit and length > limit:
        raise Unreadable(f"has an episode of {length} steps, but dataset.time_limit_steps is {limit}.")
    if length == limit:
        return span._replace(terminated=False, truncated=True)
    if span.terminated and not limit:
        notes.unclear_ends[length] += 1
    return span


def episodes_of(
    name: int | str, steps: Steps, span: Span, notes: Notes, *, breaks_are_resets: bool = False
) -> Iterator[Episode]:
    """`steps` are the rows of `span`. Where the log has no mark for some ends, a break starts a new episode."""
    if not steps.next_observations:
        yield from unpaired_episode(name, steps, span.terminated, notes)
        return
    count = len(steps.actions)
    broken = np.zeros(count - 1, bool)
    for now, after in zip(steps.observations, steps.next_observations, strict=True):
        if now.shape != after.shape:
            raise Unreadable(f"has observations of shape {now.shape} but next ones of shape {after.shape}.")
        if now.dtype.kind == after.dtype.kind == "f" and now.dtype != after.dtype:
            with np.errstate(over="ignore"):
                now, after = now.astype(np.float32), after.astype(np.float32)
        broken |= (after[:-1] != now[1:]).any(axis=tuple(range(1, now.ndim)))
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
    if terminated:
        observations = tuple(np.concatenate([leaf, leaf[-1:]]) for leaf in steps.observations)
        yield Episode(name, observations, steps.actions, steps.rewards, terminated=True, lead=lead)
        return
    notes.drop(NO_SUCCESSOR)
    if len(steps.actions) - 1 > lead:
        yield Episode(name, steps.observations, steps.actions[:-1], steps.rewards[:-1], False, lead=lead)
