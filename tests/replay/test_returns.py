"""One env: a step, a terminal step, a step that meets a time limit, and a step cut by the round's end."""

import numpy as np
import pytest

from hvd_rl.replay import returns

STEPS = returns.Sequences(
    reward=np.array([[1.0, 2, 3, 4]]),
    discount=np.array([[0.5, 0, 0.5, 0.5]]),
    continues=np.array([[True, False, False, False]]),
    value=np.array([[10.0, 20, 30, 40]]),
    next_value=np.array([[20.0, 999, 8, 6]]),
)
# The one-step errors are 1, -18, -23 and -33.


def test_gae_bootstraps_through_a_time_limit_but_carries_no_trace_across_it():
    assert returns.gae(STEPS, 0.5)[0] == pytest.approx([1 + 0.25 * -18, -18, -23, -33])


def test_q_lambda_mixes_the_next_value_with_the_next_return():
    assert returns.q_lambda(STEPS, 0.25)[0] == pytest.approx([1 + 0.5 * (0.75 * 20 + 0.25 * 2), 2, 7, 7])
    assert returns.q_lambda(STEPS, 0)[0] == pytest.approx([11, 2, 7, 7])


def test_v_trace_clips_the_importance_ratio_at_one():
    targets, advantages = returns.v_trace(STEPS, np.array([[0.5, 0.25, 4, 0.5]]), 1)
    assert targets[0] == pytest.approx([10 + 0.5 + 0.5 * 0.5 * -4.5, 15.5, 7, 23.5])
    assert advantages[0] == pytest.approx([0.5 * (1 + 0.5 * 15.5 - 10), -4.5, -23, -16.5])
