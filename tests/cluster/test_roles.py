"""Which ranks learn."""

import pytest

from hvd_rl.cluster.roles import Offer, choose_learners


@pytest.mark.parametrize(
    ("gpus", "checkpoints", "wanted", "learners"),
    [
        ([None, None, None], [0, 0, 0], None, [0, 1, 2]),
        (["a:0", "a:1", "a:0"], [0, 0, 0], None, [0, 1, 2]),
        ([None, "b:0", None, "c:0"], [0, 0, 0, 0], None, [1, 3]),
        (["a:0", "a:0", "a:0", None], [0, 0, 0, 0], None, [0]),
        (["a:0", "a:0", None, "b:0"], [0, 0, 0, 0], 2, [0, 3]),
        ([None, "a:0", "a:0"], [0, 0, 0], 2, [1, 2]),
        ([None, None, "b:0"], [0, 0, 0], 2, [0, 2]),
        ([None, None, None], [0, 3, 7], 1, [2]),
        ([None, None], [0, 0], 4, [0, 1]),
    ],
)
def test_ranks_with_a_gpu_learn_first_and_then_those_that_have_the_run(gpus, checkpoints, wanted, learners):
    assert choose_learners(list(map(Offer, gpus, checkpoints)), wanted) == learners
