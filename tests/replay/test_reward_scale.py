import pytest

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.reward_statistics import longest_episode, reward_scale
from tests.support.buffers import buffer_of_rewards


@pytest.mark.parametrize(
    ("episodes", "clip", "scale"),
    [
        ([[5, 5, 5, 5], [1, 1], [3]], None, 4 / (20 - 2)),
        ([[500, 500, 500, 500], [1, 1], [3]], 5, 4 / (20 - 2)),
        ([[0, 4], [4, 0]], None, 1 / 2),  # equal returns: the rewards' deviation
        ([[-0.1] * 7], None, 10),  # equal rewards: their size
        ([[0, 0]], None, 1),
    ],
)
def test_rewards_are_scaled_by_the_longest_episode_over_the_range_of_returns(episodes, clip, scale):
    assert reward_scale(buffer_of_rewards(episodes), Ranks(), 0.99, clip) == pytest.approx(scale)


@pytest.mark.parametrize(("episodes", "steps"), [([[1], [1, 1, 1], [1, 1]], 3), ([[1], [1]], 1), ([], 1)])
def test_the_longest_episode_is_counted_in_steps(episodes, steps):
    assert longest_episode(buffer_of_rewards(episodes), Ranks()) == steps
