"""Columns that order the rows without a usual name, and features that have the name of a clock."""

import numpy as np
import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.schema.played import advised, features_of, transitions_in, transitions_of


@pytest.fixture
def log(steps):
    return steps[["episode", "x", "action", "reward", "terminated"]]


@pytest.fixture
def expected(steps):
    return transitions_of(steps[~steps.truncated])


def shuffled(log):
    return log.sample(frac=1, random_state=0)


def newest_first(log):
    return log[::-1]


@pytest.mark.parametrize(
    ("name", "arrange"), [("week", newest_first), ("week", shuffled), ("woche", shuffled)]
)
def test_rows_out_of_the_order_of_an_unnamed_counter_are_refused(steps, log, expected, name, arrange):
    log = arrange(log.assign(**{name: steps.step}))
    assert transitions_in(log, **advised(log, f"dataset.columns.time={name}")) == expected


def test_a_counter_that_agrees_with_the_rows_or_counts_down_is_a_feature(steps, log):
    log = log.assign(week=steps.step, month=(steps.step + steps.episode) % 12, days_left=30 - steps.step)
    log = log.assign(phase=5 * log.index % 12)
    assert features_of(log) == ["x", "week", "month", "days_left", "phase"]


@pytest.mark.parametrize(("name", "unit"), [("created_at", "s"), ("month", "M")])
def test_dates_under_another_name_order_the_rows(steps, log, expected, name, unit):
    dates = np.datetime64("2024-01", unit) + steps.step.to_numpy().astype(f"timedelta64[{unit}]")
    assert transitions_in(newest_first(log.assign(**{name: dates.astype(str)}))) == expected


def test_dates_that_may_be_anything_have_to_be_named(steps, log, expected):
    dates = pd.date_range("2024-01-01", periods=20).strftime("%Y-%m-%d")[steps.step]
    log = log.assign(billed=dates)
    assert transitions_in(shuffled(log), **advised(log, "dataset.columns.time=billed")) == expected


@pytest.mark.parametrize("name", ["T", "steps", "time"])
@pytest.mark.parametrize("with_ids", [True, False])
def test_rows_are_not_sorted_by_a_measurement_with_the_name_of_a_clock(steps, log, expected, name, with_ids):
    log = log.assign(
        truncated=steps.truncated, **{name: np.random.default_rng(0).integers(0, 9000, len(log))}
    )
    log = log if with_ids else log.drop(columns="episode")
    options = advised(log, f"dataset.columns.known_before=[{name}]")
    assert (features_of(log, **options), transitions_in(log, **options)) == (["x", name], expected)


def test_uneven_times_are_read_in_order_and_even_ones_in_any(steps, log, expected):
    uneven = np.random.default_rng(0).exponential(size=len(log)).cumsum()
    assert transitions_in(log.assign(t=uneven)) == expected
    assert transitions_in(newest_first(log.assign(time=uneven))) == expected
    assert transitions_in(shuffled(log.assign(time=uneven))) == expected
    assert transitions_in(shuffled(log.assign(t=0.05 * steps.step))) == expected
    log = shuffled(log.assign(t=uneven))
    assert transitions_in(log, **advised(log, "dataset.columns.time=t")) == expected


def test_a_repeated_step_among_shuffled_rows_is_reported_as_such(steps, log):
    log = log.assign(t=steps.step)
    with pytest.raises(InputError, match="in the same episode"):
        open_dataset(shuffled(pd.concat([log, log[:1].assign(reward=9)])))
