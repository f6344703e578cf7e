"""A constant in the rewards is taken out where that is worth it, and never changes the order of two returns."""

import numpy as np
import pytest

from hvd_rl.replay.value_offset import ANY_CONSTANT, RewardMoments, shifted_rewards

NEVER = np.zeros(4, bool)


@pytest.mark.parametrize(
    ("rewards", "terminal", "offset"),
    [
        ([99, 101, 99, 101], NEVER, 1000),  # 100 / (1 - 0.9)
        ([99, 101, 99, 101], ~NEVER, 100),
        ([99, 101, 99, 101], [0, 0, 0, 1], 0),  # it says what lasting longer is worth
        ([1, 3, 1, 3], NEVER, 0),
        ([-1, -1, -1, -1], NEVER, 0),
        ([0, 0, 0, 0], NEVER, 0),
    ],
)
def test_the_offset_is_the_value_of_a_constant_that_dwarfs_the_variation(rewards, terminal, offset):
    moments = RewardMoments.of(np.array(rewards, float), np.array(terminal, bool))
    assert moments.best_offset(0.9) == pytest.approx(offset)


def test_an_episode_of_any_length_loses_exactly_the_offset():
    for length in (1, 2, 7):
        rewards = np.arange(length) + 3.0
        shifted = shifted_rewards(rewards, np.arange(length) == length - 1, 0.9, 40)
        assert (rewards - shifted) @ 0.9 ** np.arange(length) == pytest.approx(40)


def test_an_offset_stops_fitting_when_another_ranks_episode_terminates():
    moments = RewardMoments.of(np.array([99.0, 101, 99, 101]), NEVER)
    assert moments.still_fit(0.9, 1000)
    ending = RewardMoments.of(np.array([100.0]), np.array([True]))
    assert not moments.with_parts([RewardMoments().to_json(), ending.to_json()]).still_fit(0.9, 1000)


@pytest.mark.parametrize(
    ("rewards", "terminal", "offset"),
    [([1, 3, 1, 3], NEVER, 20), ([-9, 10, -9, 10], NEVER, 0), ([1, 3, 1, 3], [0, 0, 0, 1], 0)],
)
def test_a_critic_has_a_smaller_constant_taken_out_too(rewards, terminal, offset):
    moments = RewardMoments.of(np.array(rewards, float), np.array(terminal, bool))
    assert moments.best_offset(0.9, ANY_CONSTANT) == pytest.approx(offset)
