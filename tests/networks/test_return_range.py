import numpy as np
import pytest

import hvd_rl
from hvd_rl.networks.heads.return_range import ReturnRange

BOUNDS = np.array([-50.0, 7.0])


@pytest.fixture
def return_range():
    return ReturnRange(hvd_rl.load_config("rainbow", ["env.id=CartPole-v1", "agent.atoms=3"]).agent)


def test_an_end_moves_to_twice_the_return_that_passed_it_but_not_beyond_what_is_possible(return_range):
    return_range.cover(np.array([-10.0, 5.0]), BOUNDS)
    assert return_range.support().numpy().tolist() == [-20, -6.5, 7]
    return_range.cover(np.array([-19.0, 1.0]), BOUNDS)
    assert return_range.support().numpy().tolist() == [-20, -6.5, 7]


def test_doubling_stops_at_what_is_possible(return_range):
    return_range.cover(np.array([-10.0, 1.0]), BOUNDS)
    return_range.double(down=True, up=True, bounds=BOUNDS)
    assert return_range.ends.numpy().tolist() == [-42, 7]
