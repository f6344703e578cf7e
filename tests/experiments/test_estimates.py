"""The statistics against cases worked by hand, and against SciPy."""

import itertools

import numpy as np
import pytest
from scipy import stats

from hvd_rl.experiments.report.estimates import interquartile_mean, mean_score


def test_the_t_interval_of_three_seeds():
    # The standard deviation is 2, and the table's t for two degrees of freedom is 4.303: 4.303 * 2 / √3 = 4.969.
    assert mean_score([8, 10, 12]) == (10, pytest.approx((5.031, 14.969), abs=1e-3))
    assert mean_score([500, 500]) == (500, (500, 500))
    assert mean_score([3]) == (3, None)


@pytest.mark.parametrize("seeds", [2, 5, 40])
def test_the_t_interval_is_that_of_scipys_t_test(seeds):
    scores = np.random.default_rng(seeds).normal(100, 30, seeds)
    assert mean_score(scores).interval == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval())


def test_the_interquartile_mean_drops_a_quarter_of_all_runs_at_each_end():
    assert interquartile_mean([[-50, 1, 2, 4], [6, 12, 13, 900]]).value == (2 + 4 + 6 + 12) / 4
    assert interquartile_mean([[1], [2, 9]]) == ((1 + 5.5) / 2, None)


def test_the_bootstrap_never_mixes_tasks():
    assert interquartile_mean([[0, 0, 0], [1, 1, 1]]) == (0.5, (0.5, 0.5))


def test_the_bootstrap_interval_is_that_of_all_possible_resamples():
    tasks = [[0.0, 0.1, 0.5, 0.9], [0.2, 0.35, 0.7, 1.0]]
    resamples = itertools.product(*(itertools.product(task, repeat=4) for task in tasks))
    means = np.sort([first + second for first, second in resamples])[:, 2:6].mean(axis=1)
    assert interquartile_mean(tasks).interval == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=0.013)
