"""Decides whether a batch's features are like those of the policy's log, in Python and in an exported graph alike.

A feature is judged on the whole batch: one unusual row among ordinary ones shows that the unit is right.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.console import number_text
from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.features import first_elements
from hvd_rl.errors import InputError, suggestion
from hvd_rl.serving.feature_ranges import FeatureRange
from hvd_rl.serving.waivers import accepting
from hvd_rl.specs.spaces import Feature

Values = Any  # a NumPy array or a tensor
Count = Callable[[Values], Values]  # sums flags [rows, features] over the rows, as floats

_FAR_SPANS = 3  # a value is far if it lies so many of the log's spans beyond it
_FAR_SPANS_OF_STATES = 8  # a simulator's states stray further, and all of a batch at once
_OUTLIER_SHARE = 0.02  # of a batch
_TELLING_ROWS = 5  # fewer say nothing about a batch as a whole
_UNIT_FACTOR = 30  # below the 60 between minutes and hours, and far above any drift


class Fault(NamedTuple):
    """A value that cannot be served."""

    row: int
    feature: int
    problem: str  # continues "`price` is 12"


class _Limits(NamedTuple):
    """What the rules compare a feature's values with. By default no value breaks a rule."""

    lowest: Values = -np.inf
    highest: Values = np.inf
    drift_low: Values = -np.inf  # most of a batch has to lie between these two
    drift_high: Values = np.inf
    far_low: Values = -np.inf  # all but outliers have to lie between these two
    far_high: Values = np.inf
    far_size: Values = 0.0  # a smaller size is far too
    small_size: Values = 0.0
    shrunk_size: Values = 0.0  # most of a batch's sizes have to lie between these two
    grown_size: Values = np.inf


def _limits_of(logged: FeatureRange, *, of_table: bool) -> _Limits:
    lowest = logged.lowest
    highest = logged.highest
    span = highest - lowest or 4.0  # the network does not scale a constant
    if not of_table:
        return _Limits(
            far_low=lowest - _FAR_SPANS_OF_STATES * span, far_high=highest + _FAR_SPANS_OF_STATES * span
        )
    size = max(-lowest, highest)
    stays_clear_of_zero = logged.least_size >= size / 100 and (lowest >= 0 or highest <= 0)
    # A quantity that swings about 0, such as a speed, gets small by itself under a good policy.
    swings = min(-lowest, highest) > size / 4
    is_flag = lowest == 0 and highest == logged.least_size == 1
    return _Limits(
        lowest=lowest,
        highest=highest,
        # A year or a price index drifts by much of its span, and by little of its size.
        drift_low=lowest - max(span / 4, abs(lowest) / 5),
        drift_high=highest + max(span / 4, abs(highest) / 5),
        far_low=-0.5 if is_flag else lowest - _FAR_SPANS * span,  # Access and VBA write true as -1.
        far_high=highest + _FAR_SPANS * span,
        far_size=logged.least_size / 10 if stays_clear_of_zero else 0.0,
        small_size=logged.small_size,
        shrunk_size=0.0 if swings else logged.median_size / _UNIT_FACTOR,
        grown_size=logged.median_size * _UNIT_FACTOR or np.inf,
    )


def more_than_outliers(odd: Values, rows: Values) -> Values:
    """Returns whether `odd` of so many rows are too many to pass for a few unusual ones."""
    return ((odd > 0) & (odd >= rows)) | ((odd > 1) & (odd > _OUTLIER_SHARE * rows))


class FeatureChecks:
    """The checks of a policy's features. Those named in `accept` pass them all.

    Unless they are `of_table`, they are the elements of a log's vectors, which are only checked for far values.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        ranges: Mapping[str, FeatureRange],
        accept: Sequence[str] = (),
        *,
        of_table: bool = True,
    ) -> None:
        self.features = features
        self.ranges = ranges
        self.elements = first_elements(features)
        self.checked = ~_named(features, accept)
        # The policy has learned what it means that a nullable feature is missing.
        self.required = self.checked & np.array([not feature.nullable for feature in features], bool)
        limits = [
            _limits_of(ranges[feature.name], of_table=of_table)
            if checked and feature.name in ranges
            else _Limits()
            for feature, checked in zip(features, self.checked, strict=True)
        ]
        with np.errstate(over="ignore"):
            self._limits = _Limits(*np.array(limits, np.float32).reshape(-1, len(_Limits._fields)).T)

    def unlike_the_log(self, values: Values, count: Count) -> Values:
        """Returns which features are in another unit, or far outside the log, given `values` [rows, features]."""
        limits = self._limits
        sizes = abs(values)
        has_size = sizes > 0
        present = count(sizes >= 0)  # NaN fails every comparison
        sized = count(has_size)

        far = count(self._is_far(values))
        is_telling = (present >= _TELLING_ROWS) | (far > 0)
        has_moved = is_telling & (2 * count(self._has_drifted(values)) > present)
        # Customers who are all new have the same small tenure, in the right unit.
        varies = 2 * count((values < values[:1]) | (values > values[:1])) > sized
        has_shrunk = (
            varies
            & (2 * count(has_size & (sizes < limits.shrunk_size)) > sized)
            & (10 * count(has_size & (sizes >= limits.small_size)) <= sized)
        )
        # The span of a feature with a long tail is so wide that few values lie far beyond it in any unit.
        leaves_range = count((values < limits.lowest) | (values > limits.highest)) > 0
        has_grown = leaves_range & (2 * count(sizes > limits.grown_size) > sized)
        return (
            more_than_outliers(far, present)
            | has_moved
            | ((sized >= _TELLING_ROWS) & (has_shrunk | has_grown))
        )

    def _is_far(self, values: Values) -> Values:
        limits = self._limits
        is_tiny = (abs(values) > 0) & (abs(values) < limits.far_size)
        return (values < limits.far_low) | (values > limits.far_high) | is_tiny

    def _has_drifted(self, values: Values) -> Values:
        return (values < self._limits.drift_low) | (values > self._limits.drift_high)

    def first_fault(self, vectors: np.ndarray, unseen: np.ndarray | None = None) -> Fault | None:
        """Returns a value of `vectors` [rows, width] that cannot be served, if there is one.

        `unseen` [rows, features] marks the categories that the log never had. They are NaN, but not missing.
        """
        values = vectors[:, self.elements]
        if unseen is None:
            unseen = np.zeros(values.shape, bool)
        return self._missing(np.isnan(values) & ~unseen) or self._unseen(unseen) or self._unlike(values)

    def _missing(self, missing: np.ndarray) -> Fault | None:
        missing = missing & self.required
        if not missing.any():
            return None
        row, index = np.argwhere(missing)[0].tolist()
        problem = (
            f" ({missing[:, index].sum():,} of {len(missing):,} rows lack it), and the policy's log always had a "
            f"value. Fill it in. To let the log's mean stand in, {accepting(self.features[index].name)}."
        )
        return Fault(row, index, problem)

    def _unseen(self, unseen: np.ndarray) -> Fault | None:
        counts = unseen.sum(axis=0)
        refused = more_than_outliers(counts, len(unseen)) & self.checked
        if not refused.any():
            return None
        index = int(refused.argmax())
        feature = self.features[index]
        problem = (
            f" ({counts[index]:,} of {len(unseen):,} rows hold such a category), and the policy's log has only "
            f"{listing(feature.categories)}. Use those names. To serve a new category as an unknown one, "
            f"{accepting(feature.name)}."
        )
        return Fault(int(unseen[:, index].argmax()), index, problem)

    def _unlike(self, values: np.ndarray) -> Fault | None:
        refused = self.unlike_the_log(values, lambda flags: flags.sum(axis=0))
        if not refused.any():
            return None
        index = int(refused.argmax())
        name = self.features[index].name
        column = values[:, index]
        # The row to show: a far one, else one that has drifted, else one with a size.
        oddness = np.sum([self._is_far(values), self._has_drifted(values), abs(values) > 0], axis=0)
        given = ""
        if len(column) > 1:
            given = (
                f"these rows have {number_text(np.nanmin(column))} to {number_text(np.nanmax(column))}, and "
            )
        logged = self.ranges[name]
        problem = (
            f", which is far from the policy's log: {given}the log has about {number_text(logged.lowest)} to "
            f"{number_text(logged.highest)}. Give it in the log's unit. If it is, {accepting(name)}."
        )
        return Fault(int(oddness[:, index].argmax()), index, problem)

    def example(self, rows: int) -> np.ndarray:
        """Returns random values [rows, features] that pass, with 0 for a category and NaN where one may be missing."""
        generator = np.random.default_rng(0)
        values = np.zeros((rows, len(self.features)), np.float32)
        for index, feature in enumerate(self.features):
            if not feature.categories:
                logged = self.ranges.get(feature.name, FeatureRange(-2, 2))
                values[:, index] = generator.choice([logged.lowest, logged.highest], rows)
                values[:2, index] = [logged.lowest, logged.highest]
        values[-1, ~self.required] = np.nan
        return values


def _named(features: Sequence[Feature], names: Sequence[str]) -> np.ndarray:
    """Returns which features have one of these names, or are elements of a list that has."""
    keys = [name_key(feature.name) for feature in features]
    named = np.zeros(len(features), bool)
    for name in names:
        matches = np.array([name_key(name) in (key, key.split("[")[0]) for key in keys], bool)
        if not matches.any():
            known = [feature.name for feature in features]
            advice = suggestion(name, known) or f" Its features are: {listing(known)}."
            raise InputError(f"accept: the policy has no feature `{name}`.{advice}")
        named |= matches
    return named
