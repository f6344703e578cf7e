"""The arithmetic of off-policy evaluation, against values worked by hand."""

import numpy as np
import pytest

from hvd_rl.ope.bootstrap import Interval, fitted_interval
from hvd_rl.ope.importance_sampling import importance_weights, weighted_estimates
from hvd_rl.ope.logged_steps import LoggedSteps, standardized
from hvd_rl.ope.policy_selection import preferred
from hvd_rl.ope.verdict import confirmed, decide
from hvd_rl.replay.reward_statistics import return_bounds, returns_to_go


def log_of(lengths, rewards, terminal, propensity=None, gamma=0.5):
    """Returns episodes of these lengths, whose features and actions are all zeros."""
    state = np.arange(sum(lengths)) + np.repeat(np.arange(len(lengths)), lengths)
    return LoggedSteps(
        features=np.zeros((state[-1] + 2, 1)),
        state=state,
        action=np.zeros((len(state), 2)),
        reward=np.array(rewards, float),
        terminal=np.array(terminal, bool),
        gamma=gamma,
        propensity=np.array(propensity),
    )


def test_weights_multiply_within_an_episode_and_stay_0_after_another_action():
    steps = log_of([3, 2], [0] * 5, [0] * 5, [0.5, 0.5, 0.5, 0.25, 0.5])
    assert importance_weights(steps, np.array([1, 0, 1, 1, 0.25])) == pytest.approx([2, 0, 0, 4, 2])


def test_the_three_weighted_estimates_count_ended_and_cut_episodes():
    # Weights are 2 in an episode that ends at once, and 1 then 4 in one that is cut where the value is 8.
    steps = log_of([1, 2], [3, 6, 2], [1, 0, 0], [0.5, 1, 0.25])
    weighted = weighted_estimates(
        steps,
        probabilities=np.ones(3),
        action_values=np.array([1.0, 5, 4]),
        state_values=np.array([2.0, 99, 4, 6, 8]),
        logged_returns=np.array([3.0, 9]),
        generator=np.random.default_rng(0),
    )
    assert {name: draws[0] for name, draws in weighted.returns.items()} == pytest.approx(
        {
            "importance_sampling": (2 * 3 + 6 + 0.5 * 4 * (2 + 4)) / 2,
            "self_normalized": (2 * 3 + 6) / 3 + 0.5 * 4 * (2 + 4) / (4 + 2),
            "doubly_robust": (2 + 4) / 2 + (2 * (3 - 1) + (6 + 3 - 5)) / 3 + 0.5 * 4 * (2 + 4 - 4) / 6,
        }
    )
    assert (weighted.logged_return[0], weighted.largest_weight) == pytest.approx((6, 4))
    assert weighted.effective_sample_size == pytest.approx(36 / 20)
    assert set(weighted.logged_return) == {3, 6, 9}, "whole episodes are resampled"


def test_weights_of_long_episodes_do_not_overflow():
    steps = log_of([3000, 3000], [1] * 6000, [0] * 6000, [0.01] * 6000)
    weighted = weighted_estimates(
        steps, np.ones(6000), np.zeros(6000), np.zeros(6002), np.ones(2), np.random.default_rng(0)
    )
    assert (weighted.returns["self_normalized"][0], weighted.effective_sample_size) == pytest.approx((2, 2))


def test_an_interval_from_twenty_fits_holds_the_truth_95_times_in_100():
    generator = np.random.default_rng(0)
    intervals = [fitted_interval(generator.normal(generator.normal(), 1, 20)) for _ in range(2000)]
    assert np.mean([interval.sign == 0 for interval in intervals]) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize(
    ("episodes", "gamma", "lift", "checks", "untried", "verdict", "words"),
    [
        (10, 0.5, (2, 1, 3), [(1, -1, 2)], 0.05, "better", "above 0"),
        (10, 0.5, (-2, -3, -1), [], 0, "worse", "below 0"),
        (10, 0.5, (2, -1, 3), [], 0, "unknown", "includes 0"),
        (9, 0.5, (2, 1, 3), [], 0, "unknown", "the log has 9"),
        (10, 1.0, (2, 1, 3), [], 0, "unknown", "no bound"),
        (10, 0.5, (2, 1, 3), [], 0.3, "unknown", "In 30% of the logged states"),
        (10, 0.5, (2, 1, 3), [(-2, -3, -1)], 0, "unknown", "contradict"),
    ],
)
def test_a_verdict_gives_its_reason(episodes, gamma, lift, checks, untried, verdict, words):
    steps = log_of([1] * episodes, [0] * episodes, [0] * episodes, gamma=gamma)
    decided, reason = decide(steps, Interval(*lift), [Interval(*check) for check in checks], untried)
    assert decided == verdict
    assert words in reason


@pytest.mark.parametrize(("lift", "verdict"), [(5, "better"), (1, "unknown")])
def test_better_on_the_training_log_needs_the_held_out_episodes(lift, verdict):
    held_out = {"lift": lift, "lift_low": lift - 6, "lift_high": lift + 6, "episodes": 50}
    assert confirmed({"verdict": "better"}, held_out)["verdict"] == verdict
    assert confirmed({"verdict": "better"}, None)["verdict"] == "unknown"


def test_a_pick_follows_a_steady_gain_and_not_a_larger_noisy_one():
    values = np.array([[10, 11, 30, 9], [20, 21, 5, 19], [30, 31, 37, 29]])
    assert (preferred(values, 1), preferred(values[:, [0, 2, 3]], 1)) == (1, 0)


def test_returns_stop_at_the_end_of_an_episode():
    rewards = np.array([1, 2, 4, 8, 16, 32])
    discounts = np.array([0.5, 0.5, 0.5, 0, 0.5, 0])
    assert returns_to_go(rewards, discounts).tolist() == [4, 6, 8, 8, 32, 32]


def test_features_lose_their_unit_and_keep_what_was_missing():
    features = np.array([[1e6, 7, 2], [3e6, 7, np.nan], [1e6, 7, 4], [3e6, 7, np.nan]])
    assert standardized(features).tolist() == [[-1, -1, 0, 1], [1, 0, 1, 1], [-1, 1, 0, 1], [1, 0, 1, 1]]


def test_a_policy_that_every_fit_prefers_is_picked_however_much_one_fit_prefers_it():
    bold = [99, 99, 99, 99, 99, 0]
    safe = [100] * 6
    assert preferred(np.array([bold, safe], float).T, 1) == 1


def test_returns_lie_between_the_worst_and_the_best_reward_for_ever():
    assert return_bounds(np.array([-3.0, 1.0]), 0.5) == (-6, 2)
    assert return_bounds(np.array([1.0, 2.0]), 0.5) == (0, 4)  # an episode may end at once
    assert return_bounds(np.array([1.0]), 1) == (-np.inf, np.inf)
