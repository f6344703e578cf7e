"""Tells from a log's next observations how a vector env wrote it: how many envs took turns, and when they reset.

Gymnasium's vector envs spend the step after an end on the reset. Stable-Baselines3's reset within the last step, and
give the new episode's first observation in place of the final one. Either way a row holds a move that never happened.
"""

from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.notes import NO_SUCCESSOR, Notes
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS, is_no_coincidence

_ONLY_RESETS = "the step only reset the env after an episode's end"
_MOST_ENVS = 1024
_SCREENED_ROWS = 50
_FEWEST_ENDS = 3
_USUAL_MOVES = 0.95  # a move is a jump if it is larger than this share of them


class Rollout(NamedTuple):
    envs: int  # that took turns, a row each
    only_resets: np.ndarray  # the rows that hold no step
    lost_successors: np.ndarray  # the truncated rows whose next observation is that of a reset

    def steps(self, notes: Notes, *, env_by_env: bool = True) -> np.ndarray | None:
        """Returns the rows that hold true steps, and counts the others as dropped. None stands for all, as they are."""
        notes.drop(_ONLY_RESETS, self.only_resets.sum())
        notes.drop(NO_SUCCESSOR, self.lost_successors.sum())
        rows = np.flatnonzero(~(self.only_resets | self.lost_successors))
        if env_by_env and self.envs > 1:
            return rows[np.argsort(rows % self.envs, kind="stable")]
        return rows if len(rows) < len(self.only_resets) else None


def read_rollout(
    now: np.ndarray,
    after: np.ndarray,
    rewards: np.ndarray,
    ended: np.ndarray,
    truncated: np.ndarray,
    time_limit: int | None,
) -> Rollout | None:
    """Returns None unless each next observation comes again a fixed number of rows later.

    `now` and `after` are matrices with the observations and the next ones of the first rows. The rest is of all rows.
    `time_limit` tells the truncated rows in a log with one flag for both kinds of end.
    """
    if now.shape != after.shape or not now.size:
        return None
    now, after = (np.nan_to_num(values.astype(float)).clip(-1e100, 1e100) for values in (now, after))
    sampled_ends = ended[: len(now)]
    envs = _envs_in_turn(now, after, sampled_ends)
    if envs is None:
        return None
    no_rows = np.zeros_like(ended)
    ends = np.flatnonzero(sampled_ends[:-envs])
    if len(ends) < _FEWEST_ENDS or (after[ends] != now[ends + envs]).any():
        return Rollout(envs, no_rows, no_rows)

    after_end = np.append(no_rows[:envs], ended[:-envs])
    ordinary = ~ended & ~after_end
    if ordinary[: len(now)].sum() < FEWEST_ROWS:
        return Rollout(envs, no_rows, no_rows)
    jumps = _jumps(after - now, ordinary[: len(now)])
    if not rewards[after_end].any() and not (ended & after_end).any():
        # An episode's true first step may pay nothing too, but then so does the log's first.
        rewards_tell = rewards[:envs].all() and is_no_coincidence(
            (np.sum(rewards[ordinary] == 0) + 1) / (ordinary.sum() + 2), after_end.sum()
        )
        if rewards_tell or (jumps[ends + envs].mean() >= 0.6 and jumps[ends].mean() < 0.3):
            return Rollout(envs, after_end, no_rows)
    truncated = truncated | _at_time_limit(ended, envs, time_limit)
    cuts = ends[truncated[ends]]
    resets_at_cuts = len(cuts) >= _FEWEST_ENDS and jumps[cuts].mean() >= 0.6
    return Rollout(envs, no_rows, truncated if resets_at_cuts else no_rows)


def _envs_in_turn(now: np.ndarray, after: np.ndarray, ended: np.ndarray) -> int | None:
    moving = np.flatnonzero((now != after).any(axis=1) & ~ended)
    for envs in range(1, min(_MOST_ENVS, len(now) // 4) + 1):
        rows = moving[moving < len(now) - envs]
        if len(rows) < FEWEST_ROWS:
            return None
        if all((after[some] == now[some + envs]).all() for some in (rows[:_SCREENED_ROWS], rows)):
            return envs
    return None


def _at_time_limit(ended: np.ndarray, envs: int, time_limit: int | None) -> np.ndarray:
    at_limit = np.zeros_like(ended)
    for env in range(envs if time_limit else 0):
        ends = np.flatnonzero(ended[env::envs])
        at_limit[env + envs * ends[np.diff(ends, prepend=-1) == time_limit]] = True
    return at_limit


def _jumps(moves: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    scales = np.sqrt(np.mean(moves[ordinary] ** 2, axis=0))
    sizes = (np.abs(moves[:, scales > 0]) / scales[scales > 0]).max(axis=1, initial=0)
    return sizes > 1.001 * np.quantile(sizes[ordinary], _USUAL_MOVES, method="higher")
