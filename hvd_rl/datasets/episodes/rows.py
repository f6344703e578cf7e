"""A table's rows as arrays in the order of episodes and time, and the transitions that they give."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.episodes.steps import Steps, block_of, differing, spans_of
from hvd_rl.datasets.notes import NO_SUCCESSOR, Notes
from hvd_rl.datasets.schema.ends import Ends
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.specs.episodes import EpisodeBlock

# The reasons for which a row gives no transition.
_INCOMPLETE = "a feature, the action or the reward is missing"
_NO_OUTCOME = "the action, the reward or the flag of its end is missing"
_SKIPPED_STEP = "the next step is missing (to pair rows across gaps, set dataset.break_at_gaps=false)"
_SKIPPED_PERIOD = "the next period is missing (to pair rows across gaps, set dataset.break_at_gaps=false)"


class Successors(NamedTuple):
    """The next observations in a table's successor columns."""

    observations: np.ndarray
    present: np.ndarray  # the row has a value in one of those columns


class _NextObservations(NamedTuple):
    """What each of some rows led to, from the next row or from its successor columns."""

    observations: np.ndarray
    known: np.ndarray
    from_next_row: np.ndarray


@dataclass
class Rows:
    """Each array has an element for each row, in `order`. NaN stands for what is missing."""

    order: RowOrder
    ends: Ends
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    drop_incomplete_rows: bool  # a row that lacks a feature gives no transition
    has_episode_ids: bool
    successors: Successors | None = None
    masks: np.ndarray | None = None
    next_masks: np.ndarray | None = None
    propensities: np.ndarray | None = None

    def block(self, episodes: slice, notes: Notes) -> EpisodeBlock:
        """Returns the transitions of these episodes, and notes the rows that give none.

        An episode with such a row in its middle comes in several pieces, which share its id.
        """
        order = self.order
        rows = slice(order.bounds[episodes.start], order.bounds[episodes.stop])
        observations = self.observations[rows]
        terminated = self.ends.terminated[rows]
        next_observations, has_next, from_next_row = self._next_observations(rows)
        if self.drop_incomplete_rows:
            has_next = has_next & ~np.isnan(next_observations).any(axis=1)
        # Nothing is bootstrapped from a terminal observation, so any stands in for a missing one.
        stand_in = terminated & ~has_next
        next_observations[stand_in] = observations[stand_in]

        complete = self._complete(rows)
        usable = complete & (terminated | has_next)
        self._note_dropped(rows, complete, usable, notes)

        steps = Steps(
            observations=(observations,),
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            next_observations=(next_observations,),
            masks=None if self.masks is None else self.masks[rows],
            propensities=None if self.propensities is None else self.propensities[rows],
            next_masks=self._next_masks(rows, from_next_row),
        )
        goes_on = order.followed[rows] & np.roll(usable, -1)
        spans = spans_of(terminated[usable], self.ends.truncated[rows][usable], ~goes_on[usable])
        episode_of_span = order.episode[rows][usable][spans.starts]
        block = block_of(
            order.ids[episode_of_span],
            steps.rows(usable),
            spans,
            notes,
            groups=episode_of_span - episodes.start,
            breaks_are_resets=not self.has_episode_ids,
            chained=self.successors is None,
        )
        return replace(block, table_rows=order.rows[rows][usable])

    def _next_observations(self, rows: slice) -> _NextObservations:
        in_next_row = np.roll(self.observations[rows], -1, axis=0)
        followed = self.order.followed[rows]
        if self.successors is None:
            return _NextObservations(in_next_row, known=followed, from_next_row=followed)
        stated = self.successors.observations[rows]
        is_stated = self.successors.present[rows]
        # A value that only one of the two has is no disagreement.
        either_missing = np.isnan(stated) | np.isnan(in_next_row)
        agrees = ~differing(np.where(either_missing, in_next_row, stated), in_next_row)
        from_next_row = followed & (agrees | ~is_stated)
        observations = np.where(from_next_row[:, None], in_next_row, stated)
        return _NextObservations(observations, known=followed | is_stated, from_next_row=from_next_row)

    def _next_masks(self, rows: slice, from_next_row: np.ndarray) -> np.ndarray | None:
        """Returns what each next observation allows. Where that is unknown, or nothing, it is every action."""
        if self.masks is None:
            return None
        masks = np.roll(self.masks[rows], -1, axis=0) | ~from_next_row[:, None]
        if self.next_masks is not None:
            masks &= self.next_masks[rows]
        return masks | ~masks.any(axis=1, keepdims=True)

    def _complete(self, rows: slice) -> np.ndarray:
        """Returns which rows have all that a step needs, apart from a next observation."""
        rewards = self.rewards[rows]
        lacking = np.isnan(self.actions[rows]).reshape(len(rewards), -1).any(axis=1) | np.isnan(rewards)
        lacking |= self.ends.unknown[rows] & self.order.last[rows]
        if self.drop_incomplete_rows:
            lacking |= np.isnan(self.observations[rows]).any(axis=1)
        return ~lacking

    def _note_dropped(self, rows: slice, complete: np.ndarray, usable: np.ndarray, notes: Notes) -> None:
        incomplete = ~complete & ~self.ends.final_observation[rows]
        without_next = complete & ~usable
        before_gap = without_next & ~self.order.followed[rows] & ~self.order.last[rows]
        notes.drop(_INCOMPLETE if self.drop_incomplete_rows else _NO_OUTCOME, incomplete.sum())
        notes.drop(_SKIPPED_PERIOD if self.order.steps is None else _SKIPPED_STEP, before_gap.sum())
        notes.drop(NO_SUCCESSOR, without_next.sum() - before_gap.sum())
