"""Rows that were written twice, and equal rows that are steps of their own."""

import pandas as pd
import pytest

from hvd_rl import open_dataset
from hvd_rl.datasets.notes import WRITTEN_TWICE
from tests.datasets.schema.played import transitions_in, transitions_of


def doubled(steps):
    return pd.concat([steps, steps[::7]]).sort_index()


def timed(steps, unit):
    times = pd.Timestamp("2025-03-01") + pd.to_timedelta(steps.index, "min")
    return steps.drop(columns="step").assign(timestamp=times.floor(unit))


@pytest.mark.parametrize("left_out", [[], ["episode"]])
def test_a_repeated_step_is_dropped_and_counted(save, steps, left_out):
    steps = steps[(steps.step > 0) | ~steps.terminated]  # Without ids, such a row twice may be two episodes.
    log = save(doubled(steps).drop(columns=left_out))
    assert transitions_in(log) == transitions_of(steps)
    assert open_dataset(log).dropped == {WRITTEN_TWICE: len(steps[::7])}


def test_a_time_that_tells_steps_apart_shows_a_repeat_anywhere(steps):
    log = timed(steps, "min")
    assert transitions_in(pd.concat([log, log[::7]], ignore_index=True)) == transitions_of(steps)


def test_equal_rows_stay_unless_a_clock_rules_them_out(steps):
    twice = pd.concat([steps, steps[(steps.step == 1) & ~steps.terminated]]).sort_index()
    assert transitions_in(twice.drop(columns="step").reset_index(drop=True)) == transitions_of(twice)
    assert transitions_in(timed(twice, "D").reset_index(drop=True)) == transitions_of(twice)


def test_episodes_that_run_alike_stay(save, steps):
    twice = pd.concat([steps[steps.episode == 1]] * 2)
    assert transitions_in(save(twice.drop(columns="episode"))) == transitions_of(twice)
