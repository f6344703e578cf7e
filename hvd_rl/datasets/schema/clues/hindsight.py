"""Finds the columns that only a step's outcome can have filled in, or that only number the rows."""

import math
from collections.abc import Mapping

import numpy as np

from hvd_rl.datasets.schema.clues.chance import (
    FEWEST_ROWS,
    is_no_coincidence,
    lagged_correlation,
    standardized,
)
from hvd_rl.specs.episodes import index_within_runs

_MOST_TERMS = 64
_MOST_ACTIONS = 8
_REGRESSED_ROWS = 5000
_LASTING = 0.3  # A column that correlates so with its next value is a state.


def marked_last_rows(values: np.ndarray, last: np.ndarray) -> np.ndarray | None:
    """Returns the rows in which a column departs from its one usual value, if all are among the `last`."""
    inner = values[~last]
    if len(inner) < FEWEST_ROWS // 2 or not ((inner == inner[0]).all() or np.isnan(inner).all()):
        return None
    marked = (values != inner[0]) & ~np.isnan(values)
    return marked if is_no_coincidence(last.mean(), marked.sum()) else None


def sum_of_rewards(values: np.ndarray, rewards: np.ndarray, last: np.ndarray) -> str | None:
    """Says how a column adds up rewards that are not yet known when the row's action is taken, if it does."""
    linked = ~last[:-1] & ~np.isnan(rewards[:-1] + rewards[1:])
    if np.count_nonzero(rewards[:-1][linked] != rewards[1:][linked]) < FEWEST_ROWS // 2:
        return None
    changes = np.diff(values)[linked]
    tolerance = 0.01 * np.std(rewards[1:][linked])
    if np.count_nonzero(changes) >= FEWEST_ROWS // 2:
        if (np.abs(changes - rewards[1:][linked]) <= tolerance).all():
            return "grows by the row's own reward"
        # A balance falls by each payment too, but an episode may end with some of it left.
        runs_out = ~(np.abs(values - rewards)[last] > tolerance)
        if (np.abs(changes + rewards[:-1][linked]) <= tolerance).all() and runs_out.mean() >= 0.8:
            return "holds the rewards that are still to come"
    if changes.any():
        return None
    starts = np.flatnonzero(np.append(True, last[:-1]))
    totals = np.add.reduceat(np.nan_to_num(rewards), starts)[:-1]  # The last episode may be cut off.
    is_total = len(totals) >= FEWEST_ROWS // 2 and np.ptp(totals) > 0
    if is_total and np.allclose(values[starts[:-1]], totals, rtol=1e-3, atol=tolerance):
        return "holds the sum of its episode's rewards"
    return None


def is_copy(values: np.ndarray, original: np.ndarray) -> bool:
    """Returns whether a column is the original in other units, or under other names."""
    known = ~np.isnan(values + original)
    if not known.any():
        return False
    columns = standardized(np.column_stack([values[known], original[known]]))
    if columns.shape[1] == 2 and abs(np.mean(columns[:, 0] * columns[:, 1])) > 0.9999:
        return True
    return follows_from(values, original) and follows_from(original, values)


def follows_from(values: np.ndarray, original: np.ndarray) -> bool:
    """Returns whether a column varies, and has one value for each of the original's, which have to repeat."""
    known = ~np.isnan(values + original)
    distinct = len(np.unique(original[known]))
    if not 1 < distinct <= known.sum() / 2:
        return False
    return len(np.unique(values[known] + 1j * original[known])) == distinct and bool(np.ptp(values[known]))


def parts_of_reward(columns: Mapping[str, np.ndarray], actions: np.ndarray, rewards: np.ndarray) -> list[str]:
    """Returns the columns that give the row's reward away, although its action makes a difference to it.

    The reward is a weighted sum of them, or is 0 just where one of them is.
    """
    rows = np.flatnonzero(~np.isnan(rewards + actions))[:_REGRESSED_ROWS]
    if len(rows) < FEWEST_ROWS:
        return []
    target = standardized(rewards[rows, None])
    scaled = {name: standardized(values[rows, None]) for name, values in columns.items()}
    scaled = {name: column for name, column in scaled.items() if column.size}
    if not target.size or not scaled:
        return []

    fleeting = [name for name, column in scaled.items() if abs(lagged_correlation(column)[0]) < _LASTING]
    is_zero = rewards[rows] == 0
    parts = [name for name in fleeting if abs(np.mean(scaled[name] * target)) > 0.9999]
    if not parts and min(is_zero.sum(), (~is_zero).sum()) >= FEWEST_ROWS // 2:
        parts = [name for name in fleeting if ((np.nan_to_num(columns[name][rows]) == 0) == is_zero).all()]
    if not parts and 1 < len(scaled) <= min(_MOST_TERMS, len(rows) // 4):
        weights, unexplained = _regress(np.hstack(list(scaled.values())), target)
        if unexplained < 1e-4:
            terms = [name for name, weight in zip(scaled, weights, strict=True) if abs(weight) > 0.01]
            parts = [name for name in terms if name in fleeting]
    others = [column for name, column in scaled.items() if name not in parts][:_MOST_TERMS]
    return parts if parts and _action_matters(others, actions[rows], target) else []


def _regress(inputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the least-squares weights for a standardized target, and the share of its variance that is left."""
    weights = np.linalg.lstsq(inputs, target[:, 0])[0]
    return weights, float(np.mean((inputs @ weights - target[:, 0]) ** 2))


def _action_matters(observations: list[np.ndarray], actions: np.ndarray, target: np.ndarray) -> bool:
    """Returns whether the action, alone or with the observation, explains more of the target than chance would."""
    plain = np.hstack([np.ones_like(target), *observations])
    choices = np.unique(actions)
    if len(choices) <= _MOST_ACTIONS:
        effects = [(actions == choice)[:, None] for choice in choices[1:]]
    else:
        amount = standardized(actions[:, None])
        effects = [amount, amount**2]
    _, without = _regress(plain, target)
    _, left = _regress(np.hstack([plain, *(plain * effect for effect in effects)]), target)
    freedom = plain.shape[1] * len(effects)
    return len(target) * (without - left) > max(without, 1e-6) * (freedom + 6 * math.sqrt(2 * freedom))


def counts_rows(values: np.ndarray) -> bool:
    return bool(values[0] % 1 == 0 and (np.diff(values) == 1).all())


def counts_episodes(values: np.ndarray, last: np.ndarray, *, any_ids: bool) -> bool:
    """Returns whether a column numbers the episodes in order, or with `any_ids` has its own value for each."""
    ids = values[last]
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    stays = (np.diff(values)[index_within_runs(lengths)[1:] > 0] == 0).all()
    if len(ids) < 8 or not stays:
        return False
    return len(np.unique(ids)) == len(ids) if any_ids else counts_rows(ids)
