"""Finds, by their values, the columns that hold the future: what one row has there, the next has elsewhere.

A policy that saw `stock_after` would look excellent on its log, and be useless in service.
"""

import math
import re
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.fitting import advice_for_feature, advice_for_leak
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.tables.cells import MISSING
from hvd_rl.datasets.tables.table import Sheets

_MOST_COLUMNS = 2000
_MOST_CELLS = 1 << 19
_MOST_PAIRS = 8192
_SCREENED_PAIRS = 64
_ODDS = 50  # against finding such a pair of columns by chance
_BLANK = -(2.0**100)  # the number that a missing cell is compared as
_PAST_WORD = re.compile(
    r"(?<![a-z])(prev(ious)?|prior|last|lag(ged)?|past|yesterday|ago|t_?(-|m|minus_?)\d+)(?![a-z])"
)
_FUTURE_WORD = re.compile(r"(?<![a-z])(new|after|next|post|end|result(ing)?)(?![a-z])")


@dataclass(frozen=True)
class _Sample:
    """Some pairs of consecutive steps, with the cells of each column as numbers that can be compared."""

    names: list[str]  # the candidates first, then the actions and the reward, and the ignored columns
    candidate_count: int
    now: np.ndarray  # [columns, pairs]
    after: np.ndarray  # the same, in the next row

    def values_now(self, name: str) -> np.ndarray:
        return self.now[self.names.index(name)]

    def values_after(self, name: str) -> np.ndarray:
        return self.after[self.names.index(name)]


def set_aside_future_columns(
    sheets: Sheets,
    roles: Roles,
    order: RowOrder,
    idle: np.ndarray,
    notes: Notes,
    *,
    features_are_chosen: bool,
    trusted: Collection[str],
    ignored: list[str],
) -> None:
    """Takes the columns that hold the next row's values out of the features.

    They become the successors if the whole observation has them, and are unused if their names say what they are.
    Any other is in doubt, unless it is `trusted`. So is one that holds the next value of an `ignored` column.
    """
    sample = _sample_pairs(sheets, roles, order, idle, ignored)
    if sample is None:
        return
    # Unless the ends of episodes are marked, some neighbouring rows are no consecutive steps.
    ends_are_marked = roles.has_any(Role.EPISODE, Role.STEP) or (
        Role.TERMINATED in roles and Role.TRUNCATED in roles
    )
    foretold = {
        column: source
        for column, source in _find_foretold(sample, ends_are_marked).items()
        if source not in roles.spare and not (source in ignored and column in roles.spare)
    }

    file = sheets.first.file
    outcomes = [name for name in sample.names[sample.candidate_count :] if name not in ignored]
    leaks = {}
    for column, source in foretold.items():
        finding = f"{file}: `{column}` holds the next row's `{source}`"
        if column in roles.spare:
            leaks[column] = source
        elif column in trusted or _is_in_window(column, source, foretold):
            continue
        elif _has_word(_PAST_WORD, source) and not _has_word(_FUTURE_WORD, column):
            # `prev_x` holds the past of `x`. That is harmless, unless `prev_x` is the whole observation.
            successors = {past: present for present, past in foretold.items() if past in roles.features}
            if not features_are_chosen and _covers_observation(sample, roles.features, successors):
                notes.doubt(
                    f"{finding}. If it is known only after the action, list it in dataset.columns.next_features. "
                    + advice_for_feature(column)
                )
        elif _differ_by_constant(sample, column, source) and (ends_are_marked or source in outcomes):
            continue  # They are two counters, of which neither says more than the other.
        elif features_are_chosen or source in ignored:
            notes.doubt(f"{finding}. {advice_for_leak(column, features_are_chosen)}")
        else:
            leaks[column] = source
    _reassign(sheets, roles, sample, leaks, notes)


def _reassign(sheets: Sheets, roles: Roles, sample: _Sample, leaks: dict[str, str], notes: Notes) -> None:
    """Gives new roles to the `leaks`, which map each column to the one whose next value it holds."""
    features = roles.features
    remaining = [name for name in features if name not in leaks]
    if not leaks or not remaining:
        return
    named_successors = roles.successors
    successors = named_successors | {
        source: column for column, source in leaks.items() if source in remaining
    }
    are_successors = bool(named_successors) or _covers_observation(sample, features, successors)
    for column, source in leaks.items():
        if column in features:
            is_successor = are_successors and successors.get(source) == column
            if not is_successor and not _has_word(_FUTURE_WORD, column):
                finding = f"{sheets.first.file}: `{column}` holds the next row's `{source}`"
                notes.doubt(f"{finding}. {advice_for_leak(column, features_are_chosen=False)}")
            roles.leave_out(Role.FEATURE, [column], _evidence_of_leak(source))
    if are_successors:
        for source, column in successors.items():
            if source not in named_successors:
                roles.pair(source, column, _evidence_of_leak(source))


def _evidence_of_leak(source: str) -> Evidence:
    return Evidence(Basis.VALUES, f"it holds the next row's `{source}`")


def _is_in_window(column: str, source: str, foretold: dict[str, str]) -> bool:
    """Returns whether the two columns are part of a sliding window, such as the last three prices."""
    in_chain = source in foretold or column in foretold.values()
    return in_chain or column.split("[")[0] == source.split("[")[0]


def _has_word(pattern: re.Pattern[str], name: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(pattern.search(snake_case))


def _differ_by_constant(sample: _Sample, column: str, source: str) -> bool:
    return len(np.unique(sample.values_now(column) - sample.values_now(source))) == 1


def _covers_observation(sample: _Sample, features: Iterable[str], successors: dict[str, str]) -> bool:
    """Returns whether these successors give the whole next observation, since no other feature ever changes."""
    if not successors:
        return False
    agreements = [
        sample.values_now(successor) == sample.values_after(feature)
        for feature, successor in successors.items()
    ]
    chained = np.all(agreements, axis=0)
    paired = {*successors, *successors.values()}
    return not any(
        ((sample.values_now(name) != sample.values_after(name)) & chained).any()
        for name in features
        if name not in paired
    )


def _sample_pairs(
    sheets: Sheets, roles: Roles, order: RowOrder, idle: np.ndarray, ignored: list[str]
) -> _Sample | None:
    """Returns the same sample on every host, or None if the table is too short or too wide to search."""
    candidates = [*roles.features, *roles.spare]
    pairs = np.flatnonzero(order.followed & ~idle[order.rows])
    if not 0 < len(candidates) <= _MOST_COLUMNS or len(pairs) < 2:
        return None
    count = min(len(pairs), _MOST_PAIRS, _MOST_CELLS // (len(candidates) + len(ignored)))
    pairs = pairs[np.sort(np.random.default_rng(0).choice(len(pairs), count, replace=False))]
    rows = order.rows[np.append(pairs, pairs + 1)]
    names = [
        *candidates,
        *roles.columns(Role.ACTION),
        *roles.columns(Role.REWARD),
        *roles.columns(Role.COST),
        *ignored,
    ]
    now, after = np.split(np.array([_comparable(sheets, name, rows) for name in names]), 2, axis=1)
    return _Sample(names, len(candidates), now, after)


def _comparable(sheets: Sheets, name: str, rows: np.ndarray) -> np.ndarray:
    """Returns a number for each cell, the same for equal cells of any column."""
    encoded = sheets.cells_at(name, rows).dictionary_encode()
    with suppress(pa.ArrowInvalid), np.errstate(over="ignore"):
        values = pc.replace_substring(encoded.dictionary, ",", ".").cast(pa.float64()).to_numpy()
        return np.nan_to_num(values.astype(np.float32), nan=_BLANK)[encoded.indices].astype(float)
    return np.array([_comparable_cell(cell) for cell in encoded.dictionary.to_pylist()])[encoded.indices]


def _comparable_cell(cell: str) -> float:
    text = cell.casefold()
    if text in MISSING and text != "none":
        return _BLANK
    with suppress(ValueError), np.errstate(over="ignore"):
        return float(np.nan_to_num(np.float32(text.replace(",", "."))))
    return zlib.crc32(text.encode()) + 0.5


def _find_foretold(sample: _Sample, ends_are_marked: bool) -> dict[str, str]:
    """Maps each candidate that holds the next row's value of some column to that column."""
    candidates = sample.now[: sample.candidate_count]
    least_surprise = math.log(_ODDS * len(candidates) * len(sample.names))
    sources: dict[int, str] = {}
    for source, now, after in zip(sample.names, sample.now, sample.after, strict=True):
        changes = np.flatnonzero((now != after) & (after != _BLANK))
        if not len(changes):
            continue
        # A few pairs single out the three likeliest candidates, which are then tested on all.
        screened = changes[:: len(changes) // _SCREENED_PAIRS + 1]
        hit_rates = (candidates[:, screened] == after[screened]).mean(axis=1)
        for index in np.argsort(-hit_rates, kind="stable")[:3].tolist():
            if hit_rates[index] < 0.4 or index in sources:
                continue
            forecast = candidates[index]
            chance = max(_chance_of_equality(forecast, after), 1e-9)
            # A column that seldom changes agrees with the next row's anyway.
            errors_by_chance = min(len(changes), np.sum(forecast != now), (1 - chance) * len(now))
            errors = np.sum((forecast != after) & (forecast != _BLANK) & (after != _BLANK))
            few_errors = errors <= _tolerated_share(chance, ends_are_marked) * errors_by_chance
            surprise = -math.log(chance) * np.sum(forecast[changes] == after[changes])
            if few_errors and surprise >= least_surprise:
                sources[index] = source
    return {sample.names[index]: source for index, source in sources.items()}


def _tolerated_share(chance: float, ends_are_marked: bool) -> float:
    """Returns the share of an unrelated column's errors that a successor may make, as it does at unmarked ends."""
    if ends_are_marked:
        return 0.02
    return 0.6 if chance < 0.05 else 0.35


def _chance_of_equality(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the probability that a value drawn from one array equals a value drawn from the other."""
    ordered = np.sort(second)
    return float(np.mean(ordered.searchsorted(first, "right") - ordered.searchsorted(first)) / len(second))
