"""The episodes that a dataset's reader yields, and the transitions that a user reads from a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.specs.spaces import Leaves


@dataclass(frozen=True)
class Episode:
    """An unbroken run of T steps, in which step t goes from observation t to observation t + 1.

    A logged episode with a hole in it is several of these under one id. A terminal step whose successor
    was not logged gets any finite filler as the last observation.
    """

    id: int | str
    observations: Leaves  # each [T + 1, *field.shape], in the field's dtype
    actions: np.ndarray  # [T, *shape], the env's own values; indices of text labels; flat if composite
    rewards: np.ndarray  # [T] float32
    terminated: bool  # the last step ended the task, so nothing is bootstrapped from its successor
    truncated: bool = False  # the last step is known to have met a time limit; never set with `terminated`
    masks: np.ndarray | None = None  # [T + 1, actions] bool: the legal actions at each observation
    # How many leading steps are not transitions. Their observations only fill the frame stacks of later steps.
    lead: int = 0
    # [T] float32: the probability that the behaviour policy gave to its action, or for a Box action the density.
    propensities: np.ndarray | None = None

    def __len__(self) -> int:
        """Returns the number of transitions."""
        return len(self.actions) - self.lead


@dataclass(frozen=True)
class EpisodeBlock:
    """E episodes of S steps in all, laid end to end, so that a short episode costs no more than its rows.

    A reader of flat rows need not build this itself. It finds its episodes as `Spans`, and gives `block_parts` a
    function that returns `block_of` their rows. All three are in `datasets/episodes/steps.py`.
    """

    # Each of these four is [E], and means what it does in an `Episode`.
    ids: np.ndarray  # of dtype object
    terminated: np.ndarray
    truncated: np.ndarray
    leads: np.ndarray
    lengths: np.ndarray  # [E] steps, leading ones included
    # [E], never falling: the group of each episode, within its part of the dataset. Ranks take whole groups in turn.
    groups: np.ndarray
    observations: Leaves  # each [S + E, *field.shape]
    actions: np.ndarray  # [S, *shape]
    rewards: np.ndarray  # [S]
    masks: np.ndarray | None = None  # [S + E, actions]
    propensities: np.ndarray | None = None  # [S]
    table_rows: np.ndarray | None = None  # [S]: the row of a table that each step is from

    @classmethod
    def of(cls, episode: "Episode | EpisodeBlock") -> "EpisodeBlock":
        """Returns a block of one episode. A block is returned as it is."""
        if isinstance(episode, EpisodeBlock):
            return episode
        return cls(
            ids=np.array([episode.id], object),
            terminated=np.array([bool(episode.terminated)]),
            truncated=np.array([bool(episode.truncated)]),
            leads=np.array([episode.lead], np.int64),
            lengths=np.array([len(episode.actions)], np.int64),
            groups=np.zeros(1, np.int64),
            observations=episode.observations,
            actions=episode.actions,
            rewards=episode.rewards,
            masks=episode.masks,
            propensities=episode.propensities,
        )

    def __iter__(self) -> Iterator[Episode]:
        """Yields the episodes, whose arrays are views of the block's."""
        ids = self.ids.tolist()
        terminated = self.terminated.tolist()
        truncated = self.truncated.tolist()
        leads = self.leads.tolist()
        first_step = 0
        for index, length in enumerate(self.lengths.tolist()):
            first_row = first_step + index  # each earlier episode has one more observation than steps
            steps = slice(first_step, first_step + length)
            rows = slice(first_row, first_row + length + 1)
            yield Episode(
                id=ids[index],
                observations=tuple(leaf[rows] for leaf in self.observations),
                actions=self.actions[steps],
                rewards=self.rewards[steps],
                terminated=terminated[index],
                truncated=truncated[index],
                masks=None if self.masks is None else self.masks[rows],
                lead=leads[index],
                propensities=None if self.propensities is None else self.propensities[steps],
            )
            first_step += length

    def select(self, chosen: np.ndarray) -> "EpisodeBlock":
        """Returns the episodes for which `chosen`, of [E], is true."""
        if chosen.all():
            return self
        steps = chosen.repeat(self.lengths)
        rows = chosen.repeat(self.lengths + 1)
        return EpisodeBlock(
            ids=self.ids[chosen],
            terminated=self.terminated[chosen],
            truncated=self.truncated[chosen],
            leads=self.leads[chosen],
            lengths=self.lengths[chosen],
            groups=self.groups[chosen],
            observations=tuple(leaf[rows] for leaf in self.observations),
            actions=self.actions[steps],
            rewards=self.rewards[steps],
            masks=None if self.masks is None else self.masks[rows],
            propensities=None if self.propensities is None else self.propensities[steps],
            table_rows=None if self.table_rows is None else self.table_rows[steps],
        )

    @property
    def final_rows(self) -> np.ndarray:
        """The index of each episode's last observation, as [E]."""
        return (self.lengths + 1).cumsum() - 1

    @property
    def transition_steps(self) -> np.ndarray | slice:
        """An index into [S] that picks the steps which are not leading ones."""
        if not self.leads.any():
            return slice(None)
        return index_within_runs(self.lengths) >= self.leads.repeat(self.lengths)


def index_within_runs(lengths: np.ndarray) -> np.ndarray:
    """Counts from 0 within each run: the lengths [2, 3] give [0, 1, 0, 1, 2]."""
    run_starts = (lengths.cumsum() - lengths).repeat(lengths)
    return np.arange(len(run_starts)) - run_starts


def rank_among_equals(values: np.ndarray) -> np.ndarray:
    """Returns how many equal values come before each of these sorted values: [4, 4, 7] gives [0, 1, 0]."""
    return np.arange(len(values)) - values.searchsorted(values)


class Transition(NamedTuple):
    """One step of a dataset, with observations and an action as the env would have them."""

    episode_id: int | str
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
