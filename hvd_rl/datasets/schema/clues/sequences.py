"""Tells from the values whether rows follow each other, and where unmarked episodes begin."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.schema.clues.chance import is_no_coincidence, lagged_correlation, standardized
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.specs.episodes import index_within_runs

_ENTITY = re.compile(
    r"(customer|cust|client|user|patient|subject|account|subscriber|member|player|student|employee|person"
    r"|visitor|machine|device|unit|vehicle|asset|game|match|run|trial|rollout|case|env|stay)(id|no|number|key)?|u?id"
)
_CALENDAR = re.compile(r"year|quarter|month|week|day|date|hour|minute|season|period|time|^(dow|ts)$")
_LONGEST_LIMIT = 10_000
_MOST_ENVS = 64
_MOST_KEYS = 12
_SCREENED_ROWS = 5000


def is_named_like_entity(name: str) -> bool:
    return bool(_ENTITY.fullmatch(name_key(name)))


def is_named_like_id(name: str) -> bool:
    return is_named_like_entity(name) or bool(re.search(r"(?i:(^|[\W_])(uu)?id)$|[a-z]I[dD]$", name))


def is_named_like_calendar(name: str) -> bool:
    return bool(_CALENDAR.search(name_key(name)))


class Codes(NamedTuple):
    """A column of texts or whole numbers, which might name episodes."""

    of_row: np.ndarray  # its different values, numbered from 0
    distinct: int
    looks_like_ids: bool  # by its name, or it holds texts, or numbers that were handed out in order


def take_turns(codes: Codes) -> bool:
    """Returns whether the column holds many ids, and nearly every row another than the row before."""
    return codes.looks_like_ids and codes.distinct >= 10 and bool(np.mean(np.diff(codes.of_row) != 0) > 0.9)


def is_category(name: str, codes: Codes) -> bool:
    """Returns whether a column such as `device` holds a few kinds, which come in no order, and not ids."""
    if not is_named_like_entity(name) or name_key(name).endswith("id") or codes.distinct >= 10:
        return False
    shares = np.bincount(codes.of_row) / len(codes.of_row)
    repeats = np.mean(np.diff(codes.of_row) == 0)
    return bool(abs(repeats - np.sum(shares**2)) < 0.1)


def without_clocks(observations: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Leaves out row numbers, and an hour or a weekday that many rows share. Even unrelated decisions have those."""
    kept = []
    for name, values in zip(names, observations.T, strict=False):
        changes = np.diff(values)
        is_shared_time = is_named_like_calendar(name) and np.mean(changes == 0) > 0.5
        kept.append(not is_shared_time and not (changes == 1).all())
    return observations[:, np.array(kept, bool)]


def ids_that_flags_confirm(columns: Mapping[str, Codes], ended: np.ndarray, last: np.ndarray) -> str | None:
    """Returns a column whose value never comes again after a flag, and which changes where no episode ends."""
    for name, codes in columns.items():
        changes = np.diff(codes.of_row) != 0
        share = codes.distinct / len(ended)
        if share > 2 / 3 or not (changes & ~last[:-1]).any() or not is_no_coincidence(share, ended.sum()):
            continue
        final_rows = np.zeros(codes.distinct, int)
        np.maximum.at(final_rows, codes.of_row, np.arange(len(ended)))
        flags_are_final = (final_rows[codes.of_row[ended]] == np.flatnonzero(ended)).all()
        if flags_are_final and (codes.looks_like_ids or changes.mean() > 0.9):
            return name
    return None


def ids_of_unmarked_rows(columns: Mapping[str, Codes], last: np.ndarray, *, has_clock: bool) -> str | None:
    """Returns a column that seems to name the episodes, in a log that marks none.

    Its name says so, or each of its values has one run of rows, or with another column it tells all rows apart.
    """
    repeating = {
        name: codes
        for name, codes in columns.items()
        if 2 <= codes.distinct <= 2 / 3 * len(last) and ((np.diff(codes.of_row) != 0) & ~last[:-1]).any()
    }
    for name in repeating:
        if is_named_like_entity(name):
            return name
    for name, codes in repeating.items():
        in_runs = np.count_nonzero(np.diff(codes.of_row)) == codes.distinct - 1
        may_be_ids = is_named_like_id(name) if has_clock else codes.looks_like_ids
        if in_runs and may_be_ids and not is_named_like_calendar(name):
            return name
    if has_clock:
        return None
    by_variety = sorted(repeating, key=lambda name: -repeating[name].distinct)[:_MOST_KEYS]
    for pair in itertools.combinations(by_variety, 2):
        names = [name for name in pair if not is_named_like_calendar(name)]
        if names and _form_a_key(*(repeating[name] for name in pair)):
            return max(names, key=is_named_like_id)
    return None


def _form_a_key(first: Codes, second: Codes) -> bool:
    """Returns whether no two rows agree in both columns, although many would by chance."""
    rows = len(first.of_row)
    chance = math.prod(np.sum((np.bincount(codes.of_row) / rows) ** 2) for codes in (first, second))
    if first.distinct * second.distinct < rows or chance * rows**2 / 2 < 15:
        return False
    keys = first.of_row.astype(np.int64) * second.distinct + second.of_row
    return all(len(np.unique(part)) == len(part) for part in (keys[:_SCREENED_ROWS], keys))


def rows_depend_on_each_other(observations: np.ndarray, outcomes: np.ndarray) -> bool:
    """Returns whether a row's observation or outcomes tell something of the next row's observation."""
    now = standardized(np.column_stack([observations, outcomes]))[:-1]
    after = standardized(observations)[1:]
    correlations = now.T @ after / len(now)
    return bool((np.abs(correlations) > max(0.15, 4.5 / math.sqrt(len(now)))).any())


def ids_that_link_rows(columns: Mapping[str, Codes], observations: np.ndarray) -> str | None:
    """Returns a column among whose equal rows the observation drifts, as an episode's does from step to step."""
    values = standardized(observations)
    for name in list(columns)[:_MOST_KEYS]:
        codes = columns[name].of_row[: len(values)]
        rows = np.argsort(codes, kind="stable")
        sizes = np.bincount(codes)
        if not values.size or len(rows) - np.count_nonzero(sizes) < 100:
            continue
        means = (
            np.stack([np.bincount(codes, column) for column in values.T], 1) / np.maximum(sizes, 1)[:, None]
        )
        drift = (values - means[codes])[rows]
        drift = standardized(drift[:, drift.std(axis=0) > 0.01])
        if (lagged_correlation(drift) > max(0.15, 5 / math.sqrt(len(rows)))).any():
            return name
    return None


def period_of_resets(observations: np.ndarray, last: np.ndarray) -> int | None:
    """Returns the number of steps after which the observation jumps each time, though no episode ends there."""
    columns = standardized(observations)
    linked = ~last[: len(columns) - 1]
    if not linked.any():
        return None
    jumps = np.diff(columns, axis=0)[linked] ** 2
    jumps = jumps[:, jumps.mean(axis=0) < 1.6]  # Noise would give 2, and shows no resets.
    if not jumps.size:
        return None
    lengths = np.diff(np.flatnonzero(np.append(~linked, True)), prepend=-1)
    steps_before = index_within_runs(lengths)[:-1][linked] + 1
    counts = np.bincount(steps_before)
    excess = np.stack([np.bincount(steps_before, _ranks(column) - 0.5) for column in jumps.T], axis=1)
    needed = max(min(2, jumps.shape[1]), math.ceil(jumps.shape[1] / 2))

    best_period = None
    best_score = 0.0
    for period in range(3, min(len(counts), _LONGEST_LIMIT)):
        count = counts[period::period].sum()
        if count < 4:
            break
        mean_excess = excess[period::period].sum(axis=0) / count
        jumping = mean_excess[mean_excess > 0.25]
        if len(jumping) < needed:
            continue
        score = jumping.sum() * math.sqrt(12 * count / len(jumping))  # in standard errors
        if score > max(best_score, 5):
            best_period = period
            best_score = score
    return best_period


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns the share of values that are below each, with ties counting half."""
    _, index, counts = np.unique(values.astype(np.float32), return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[index]


def interleaved_envs(observations: np.ndarray) -> int | None:
    """Returns k if most of the observation resembles that of k rows before, and not that of the row before."""
    columns = standardized(observations[:_SCREENED_ROWS])
    columns = columns[:, [len(np.unique(column)) > _MOST_ENVS for column in columns.T]]
    if not columns.size:
        return None
    adjacent = np.median(lagged_correlation(columns))
    for lag in range(2, min(_MOST_ENVS, len(columns) // 10) + 1):
        if np.median(lagged_correlation(columns, lag)) > max(0.7, adjacent + 0.5):
            return lag
    return None
