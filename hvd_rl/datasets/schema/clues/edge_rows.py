"""Tells from the first and last rows of episodes what a row holds.

An episode of T steps has T + 1 observations. A log that keeps them all has a row too many for its actions and
rewards, and fills it up with blanks or zeros. Where those fillers are shows the layout.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from enum import IntEnum, auto

import numpy as np

from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS, is_no_coincidence, standardized
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Finding, Layout

_RARE = 0.01
_RULE_SHARE = 0.85  # of like observations get the same action, from a behaviour policy that follows a rule
_COMPARED_ROWS = 1500
_FEWEST_EPISODES = 5


@dataclass(frozen=True)
class Fillers:
    """How many of some rows have an action or a reward that may be a filler. The zeros include the blanks."""

    rows: int = 0
    blank_actions: int = 0
    zero_actions: int = 0
    odd_actions: int = 0  # a Box's exact zero, or -1, which hardly stand for "stop" or "wait"
    blank_rewards: int = 0
    zero_rewards: int = 0
    zero_both: int = 0

    def __add__(self, other: "Fillers") -> "Fillers":
        return Fillers(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class EdgeRows:
    """The fillers of a log. Those of several files add up, since each may hold one episode."""

    first: Fillers = Fillers()
    inner: Fillers = Fillers()
    last: Fillers = Fillers()
    flags_before_last: int = 0  # episodes whose end is flagged on the row before their last
    rows_with_neighbours: int = 0  # that have the filler's action
    like_their_neighbours: int = 0  # those whose nearest observation has it too
    scripted_openings: int = 0  # episodes whose second rows all have one action, and a reward
    has_successors: bool = False
    marks_boundaries: bool = False  # as with `is_first` or `step_type`, whose writers keep T + 1 rows
    has_step_types: bool = False
    has_next_step_types: bool = False

    def __add__(self, other: "EdgeRows") -> "EdgeRows":
        return EdgeRows(
            first=self.first + other.first,
            inner=self.inner + other.inner,
            last=self.last + other.last,
            flags_before_last=self.flags_before_last + other.flags_before_last,
            rows_with_neighbours=self.rows_with_neighbours + other.rows_with_neighbours,
            like_their_neighbours=self.like_their_neighbours + other.like_their_neighbours,
            scripted_openings=self.scripted_openings + other.scripted_openings,
            has_successors=self.has_successors or other.has_successors,
            marks_boundaries=self.marks_boundaries or other.marks_boundaries,
            has_step_types=self.has_step_types or other.has_step_types,
            has_next_step_types=self.has_next_step_types or other.has_next_step_types,
        )


def count_edge_rows(
    actions: np.ndarray,
    rewards: np.ndarray,
    last: np.ndarray,
    ended: np.ndarray,
    observations: Callable[[], np.ndarray],
    *,
    continuous: bool,
) -> EdgeRows:
    """Counts the fillers of rows that are in order. NaN is a blank, and `ended` marks the flagged rows.

    `observations` returns a matrix with those of the first rows.
    """
    first = np.append(True, last[:-1])
    inner = ~first & ~last
    actions = actions.reshape(len(rewards), -1)
    blank_action = np.isnan(actions).all(axis=1)
    zero = (actions == 0).all(axis=1)
    minus_one = (actions == -1).all(axis=1)
    if minus_one.any() and not minus_one[inner].any():
        zero = minus_one
        odd_action = minus_one
    else:
        odd_action = zero & continuous
    zero_action = zero | blank_action
    blank_reward = np.isnan(rewards)
    zero_reward = blank_reward | (rewards == 0)
    kinds = (blank_action, zero_action, odd_action, blank_reward, zero_reward, zero_action & zero_reward)

    def fillers(rows: np.ndarray) -> Fillers:
        return Fillers(int(rows.sum()), *(int(np.count_nonzero(kind & rows)) for kind in kinds))

    first_rows = first & ~last
    last_rows = last & ~first
    if first_rows.sum() > _FEWEST_EPISODES:  # The log may begin and stop in the middle of an episode.
        first_rows[0] &= zero_reward[0]
        last_rows[-1] &= zero_reward[-1] | ended[-1]
    compared = like = 0
    if first_rows.any() and (zero_action & zero_reward)[first_rows].all():
        compared, like = _compare_neighbours(observations(), zero_action, inner)
    return EdgeRows(
        first=fillers(first_rows),
        inner=fillers(inner),
        last=fillers(last_rows),
        flags_before_last=int((ended[:-1] & ~last[:-1] & last[1:]).sum()),
        rows_with_neighbours=compared,
        like_their_neighbours=like,
        scripted_openings=_scripted_openings(actions, zero_reward, np.flatnonzero(first_rows) + 1),
    )


def _scripted_openings(actions: np.ndarray, zero_reward: np.ndarray, second_rows: np.ndarray) -> int:
    """Returns the number of episodes if all open alike, as under a fixed rota. Then equal first rows say nothing."""
    if len(second_rows) < 2 or zero_reward[second_rows].any():
        return 0
    return len(second_rows) if (actions[second_rows] == actions[second_rows[0]]).all() else 0


def _compare_neighbours(observations: np.ndarray, chosen: np.ndarray, among: np.ndarray) -> tuple[int, int]:
    """Returns how many chosen rows were compared, and for how many the nearest observation is chosen too."""
    rows = np.flatnonzero(among[: len(observations)])[:_COMPARED_ROWS]
    if len(rows) < 2:
        return 0, 0
    points = standardized(observations[rows])
    norms = (points**2).sum(axis=1)
    distances = norms[:, None] + norms - 2 * points @ points.T
    np.fill_diagonal(distances, np.inf)
    is_chosen = chosen[rows]
    return int(is_chosen.sum()), int((is_chosen & is_chosen[distances.argmin(axis=1)]).sum())


class _Sign(IntEnum):
    """How clearly the first rows, or the last, hold a filler."""

    NONE = auto()
    POSSIBLE = auto()  # all are zero, as they may be by chance
    UNLIKELY = auto()  # all are zero, which is no coincidence
    UNIQUE = auto()  # all are zero, and hardly any other row is
    BLANK = auto()


def _sign(edge: Fillers, inner: Fillers, zeros: str, blanks: str) -> _Sign:
    """Grades the edge by two of the counts, which `zeros` and `blanks` name."""
    if not edge.rows or getattr(edge, zeros) < edge.rows:
        return _Sign.NONE
    if getattr(edge, blanks) == edge.rows and 5 * getattr(inner, blanks) <= inner.rows:
        return _Sign.BLANK
    share = (getattr(inner, zeros) + 1) / (inner.rows + 2)
    if inner.rows < FEWEST_ROWS or not is_no_coincidence(share, edge.rows):
        return _Sign.POSSIBLE
    return _Sign.UNIQUE if getattr(inner, zeros) <= _RARE * inner.rows else _Sign.UNLIKELY


@dataclass(frozen=True)
class _Edge:
    """The signs of the first rows, or of the last."""

    action: _Sign
    reward: _Sign
    is_no_action: bool  # what stands for the action cannot be one

    @classmethod
    def of(cls, edge: Fillers, inner: Fillers) -> "_Edge":
        action = _sign(edge, inner, "zero_actions", "blank_actions")
        reward = _sign(edge, inner, "zero_rewards", "blank_rewards")
        is_odd = action is _Sign.UNIQUE and edge.odd_actions == edge.rows and edge.rows >= _FEWEST_EPISODES
        return cls(action, reward, is_no_action=action is _Sign.BLANK or is_odd)


@dataclass(frozen=True)
class OpenLayout:
    """What the rows suggest without settling it."""

    reason: str
    likely: Layout

    def __str__(self) -> str:
        meaning = {
            Layout.PREVIOUS_ACTION: "a row holds the action and reward that led to its observation",
            Layout.PREVIOUS_REWARD: "a row holds the reward that led to its observation, and the next action",
            Layout.FINAL_OBSERVATION: "an episode's last row holds only its final observation",
        }[self.likely]
        return (
            f"{self.reason}. If {meaning}, set dataset.row_layout={self.likely}. If every row holds an action "
            "taken from its observation, and the reward that followed, set dataset.row_layout=step."
        )


def judge_layout(edges: EdgeRows) -> Finding[Layout] | OpenLayout:
    """Returns what a row holds, or else what leaves that open."""
    first = _Edge.of(edges.first, edges.inner)
    last = _Edge.of(edges.last, edges.inner)
    if edges.has_next_step_types:
        return _found(Layout.FINAL_OBSERVATION, "each row has a step type and the next one")
    if edges.flags_before_last and last.reward > _Sign.NONE and edges.inner.rows >= FEWEST_ROWS:
        return _found(Layout.FINAL_OBSERVATION, "a row without a reward follows the flag of an end")
    answer = None
    if not edges.has_successors:
        answer = _by_first_rows(edges, first, last) or _by_last_rows(edges, first, last)
    return answer or _found(Layout.STEP, "the first and last rows of episodes hold no fillers")


def _found(layout: Layout, reason: str) -> Finding[Layout]:
    return Finding(layout, Evidence(Basis.VALUES, reason))


def _by_first_rows(edges: EdgeRows, first: _Edge, last: _Edge) -> Finding[Layout] | OpenLayout | None:
    if first.reward is _Sign.NONE:
        return None
    if first.is_no_action and not last.is_no_action:
        return _found(Layout.PREVIOUS_ACTION, "no episode's first row has an action or a reward")
    if last.is_no_action and last.reward is _Sign.NONE:
        return _found(Layout.PREVIOUS_REWARD, "first rows have no reward, and last rows no action")

    if first.action > _Sign.NONE and not last.is_no_action:
        reason = "every episode's first row has an action and a reward of 0"
        share = (edges.inner.zero_both + 1) / (edges.inner.rows + 2)
        follows_rule = edges.like_their_neighbours > _RULE_SHARE * edges.rows_with_neighbours
        follows_rule |= edges.scripted_openings == edges.first.rows
        is_telling = is_no_coincidence(share, edges.first.rows) and edges.inner.rows >= FEWEST_ROWS
        is_telling &= not follows_rule or first.reward >= _Sign.UNIQUE
        if edges.marks_boundaries and is_telling and edges.last.zero_both < edges.last.rows:
            return _found(Layout.PREVIOUS_ACTION, reason)
        if edges.marks_boundaries or (is_telling and edges.first.rows >= 3):
            return OpenLayout(reason, Layout.PREVIOUS_ACTION)
    if first.reward >= _Sign.UNIQUE and edges.first.rows >= 3:
        return OpenLayout("no episode's first row has a reward, and other rows have", Layout.PREVIOUS_REWARD)
    return None


def _by_last_rows(edges: EdgeRows, first: _Edge, last: _Edge) -> Finding[Layout] | OpenLayout | None:
    # An action that only last rows have may well be the one that stops.
    has_filler_action = last.action is _Sign.UNLIKELY and edges.last.rows >= _FEWEST_EPISODES
    if last.reward is _Sign.NONE:
        if first.reward > _Sign.NONE and (
            edges.has_step_types or (has_filler_action and edges.marks_boundaries)
        ):
            return OpenLayout("no episode's first row has a reward", Layout.PREVIOUS_REWARD)
        return None
    reason = "no episode's last row has a reward"
    if last.is_no_action or (edges.has_step_types and first.reward is _Sign.NONE):
        return _found(Layout.FINAL_OBSERVATION, reason)
    if has_filler_action or edges.has_step_types or (edges.marks_boundaries and last.reward > _Sign.POSSIBLE):
        return OpenLayout(reason, Layout.FINAL_OBSERVATION)
    return None


def fillers_after_flags(ended: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Returns the rows after flags if they are final observations, as from an env that resets a step later.

    They are if they alone lack a reward, although the log's very first row has one.
    """
    after = np.append(False, ended[:-1])
    unrewarded = np.isnan(rewards) | (rewards == 0)
    are_fillers = (
        after.sum() >= 3
        and (~after).sum() >= FEWEST_ROWS
        and not unrewarded[0]
        and unrewarded[after].all()
        and unrewarded[~after].mean() <= _RARE
    )
    return after & are_fillers
