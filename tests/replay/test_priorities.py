"""Drawing by priority, on one rank and on several."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_rl.replay.priorities import SumTree
from tests.support.jobs import run_script


@given(st.lists(st.sampled_from([0, 0, 1, 2, 64]), min_size=1, max_size=600).filter(any))
def test_the_tree_draws_each_index_in_proportion_to_its_weight(weights):
    tree = SumTree(len(weights))
    tree.set(np.arange(len(weights)), np.array(weights))
    drawn = tree.find((np.arange(sum(weights)) + 0.5) / sum(weights))
    assert np.bincount(drawn, minlength=len(weights)).tolist() == weights
    assert all(weights[index] for index in tree.find(np.array([0.0, 1.0])))


def test_unlike_shards_together_give_the_mean_of_one_uniform_buffer():
    result = run_script("weighted_draws.py", ranks=2)
    uniform = (sum(range(10)) + sum(range(100, 130))) / 40
    assert result["masses"][0] / result["masses"][1] == pytest.approx(100, rel=1e-3)
    assert result["uniform"] == pytest.approx(uniform, rel=0.005)
    assert result["prioritized"] == pytest.approx(uniform, rel=0.005)
