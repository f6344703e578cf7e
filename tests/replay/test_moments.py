import numpy as np
import pytest

from hvd_rl.replay.moments import Moments


def test_merged_moments_equal_those_of_the_whole_despite_a_large_mean():
    values = 1e9 + np.random.default_rng(0).normal(size=(100, 2))
    merged = Moments().merged(Moments.of(values[:3])).merged(Moments.of(values[3:]))
    assert merged.deviation == pytest.approx(values.std(0), rel=1e-6)
    assert merged.mean == pytest.approx(values.mean(0), abs=1e-5)
