import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.networks.distributions import random_action
from hvd_rl.networks.heads.action_units import ActionUnits
from hvd_rl.specs.spaces import ActionSpec

LARGEST = float(np.finfo(np.float32).max)
# Two bounds, a low one, a high one, none, none as envs often write it, and a single value.
SPEC = ActionSpec(
    6, shape=(6,), low=(10, 3, -np.inf, -np.inf, -LARGEST, 7), high=(14, np.inf, -2, np.inf, LARGEST, 7)
)


def test_any_output_becomes_an_action_within_the_bounds_and_unbounded_sides_stay_open():
    units = ActionUnits(SPEC)
    lowest, highest = units.to_env(units.squash(tf.constant([[-50.0] * 6, [50.0] * 6]))).numpy()
    assert lowest == pytest.approx([10, 3, -52, -50, -50, 7])
    assert highest == pytest.approx([14, 53, -2, 50, 50, 7])


def test_the_log_slope_is_that_of_the_squashing():
    units = ActionUnits(ActionSpec(4, shape=(4,), low=SPEC.low[:4], high=SPEC.high[:4]))
    raw = tf.constant([[0.3, -1.0, 0.5, 2.0]])
    slopes = (units.squash(raw + 0.01) - units.squash(raw - 0.01)) / 0.02
    assert units.log_slope(raw).numpy()[0] == pytest.approx(np.log(slopes).sum(), abs=1e-3)


def test_a_log_sets_the_scale_of_unbounded_sides_only():
    units = ActionUnits(SPEC)
    units.fit(np.array([11, 50, -100, 1000, 5, 7]), np.array([12, 103, -40, 3000, 5, 7]))
    assert units.from_env(tf.constant([[12.0, 103, -100, 1500, 5, 7]]))[0].numpy() == pytest.approx(
        [0, 1, -1, -0.5, 0, 0]
    )


def test_random_actions_are_finite_whatever_the_bounds():
    assert random_action(None, tf.fill([1, 6], 0.75), SPEC)[0].numpy().tolist() == [
        13,
        4.5,
        -2.5,
        0.5,
        0.5,
        7,
    ]
