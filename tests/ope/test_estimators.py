"""The arithmetic of off-policy evaluation, against values worked by hand."""

import dataclasses

import numpy as np
import pytest

from hvd_rl.ope.behaviour_model import Behaviour, fit_behaviour
from hvd_rl.ope.calibration import calibration
from hvd_rl.ope.estimate import Estimate
from hvd_rl.ope.fitted_q import FittedQ, PolicyFit
from hvd_rl.ope.importance_sampling import importance_weights, weighted_estimates
from hvd_rl.ope.logged_steps import LoggedSteps, standardized
from hvd_rl.ope.logger_change import present_behaviour
from hvd_rl.ope.periods import parse_since, period_names
from hvd_rl.ope.policy_selection import judgeable, preferred
from hvd_rl.ope.verdict import Judge, decide, obstacle_to_judging
from hvd_rl.replay.reward_statistics import return_bounds, return_bounds_by_ending, returns_to_go
from hvd_rl.specs.spaces import ActionSpec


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
    state_values = np.array([2.0, 99, 4, 6, 8])
    td_errors = np.array([3 - 1, 6 + 3 - 5, 2 + 4 - 4])
    weighted = weighted_estimates(steps, np.ones(3), td_errors, state_values)
    assert {name: estimate.value for name, estimate in weighted.returns.items()} == pytest.approx(
        {
            "importance_sampling": (2 * 3 + 6 + 0.5 * 4 * (2 + 4)) / 2,
            "self_normalized": (2 * 3 + 6) / 3 + 0.5 * 4 * (2 + 4) / (4 + 2),
            "doubly_robust": (2 + 4) / 2 + (2 * (3 - 1) + (6 + 3 - 5)) / 3 + 0.5 * 4 * (2 + 4 - 4) / 6,
        }
    )
    assert (weighted.largest_weight, weighted.effective_sample_size) == pytest.approx((4, 36 / 20))


def test_weights_of_long_episodes_do_not_overflow():
    steps = log_of([3000, 3000], [1] * 6000, [0] * 6000, [0.01] * 6000)
    weighted = weighted_estimates(steps, np.ones(6000), np.zeros(6000), np.zeros(6002))
    assert (weighted.returns["self_normalized"].value, weighted.effective_sample_size) == pytest.approx(
        (2, 2)
    )


def test_an_interval_is_students_and_takes_in_further_doubts():
    estimate = Estimate(np.array([1.0, 2, 3, 6]))  # whose variance is 14 / 3
    assert estimate.interval().high == pytest.approx(3 + 3.182 * (14 / 12) ** 0.5, abs=1e-3)
    doubtful = estimate.with_doubt(2)
    assert doubtful.standard_error == pytest.approx((14 / 12 + 4) ** 0.5)
    assert (doubtful - doubtful).interval() == (0, 0, 0), (
        "what two estimates share drops out of their difference"
    )


def test_a_ratios_interval_is_fiellers():
    generator = np.random.default_rng(0)
    held = 0
    for _ in range(1000):  # The true ratio is 2, and the divisor's mean is 3 standard errors from 0.
        above, below = generator.normal([[2], [1]], [[0.1], [3.3]], (2, 100))
        ratio = above.mean() / below.mean()
        scores = ratio + (above - ratio * below) / below.mean()
        _, low, high = Estimate(scores, tilts=-below / below.mean()).interval()
        held += low < 2 < high
    assert held == pytest.approx(960, abs=20)


def around(value, standard_error):
    """Returns an estimate from 100 episodes."""
    return Estimate(value + np.resize([1, -1], 100) * standard_error * 99**0.5)


@pytest.mark.parametrize(
    ("fitted", "weighted", "verdict", "words"),
    [
        ((2, 0.5), (1, 1), "better", "above 0"),
        ((-2, 0.5), (-2, 0.5), "worse", "below 0"),
        ((1.9, 1), (2, 0.5), "unknown", "includes 0"),
        ((2, 0.5), (-2, 0.5), "unknown", "contradict"),
    ],
)
def test_a_verdict_gives_its_reason(fitted, weighted, verdict, words):
    comparison = decide({"fitted_q": around(*fitted), "doubly_robust": around(*weighted)}, "fitted_q")
    assert comparison.verdict == verdict
    assert words in comparison.reason
    assert (comparison.lift is None) == (words == "contradict")


@pytest.mark.parametrize(("episodes", "gamma", "words"), [(9, 0.5, "the log has 9"), (10, 1.0, "no bound")])
def test_some_logs_can_judge_nothing(episodes, gamma, words):
    assert words in obstacle_to_judging(log_of([1] * episodes, [0] * episodes, [0] * episodes, gamma=gamma))


@pytest.mark.parametrize(
    ("mild", "bold", "picked"),
    [
        ((0.5, 1), (1, 2), 0),  # Neither shows a gain.
        ((3, 1), (3.5, 4), 2),  # One does, and nothing speaks against the boldest.
        ((3, 1), (-1, 2), 1),
    ],
)
def test_the_most_cautious_policy_stands_until_another_shows_a_gain(mild, bold, picked):
    lifts = [around(0, 0), around(*mild), around(*bold)]
    assert preferred(lifts, lifts, boldness=[0, 0.1, 0.5]) == picked


def ladder_log(seed, episodes=3000, top_pay=4.0):
    """Climbing from the bottom costs 1. Either action ends the episode at the top, where it pays `top_pay`.

    Resting at the bottom pays 0.5 and ends it. The log climbs in 30%. With gamma 0.5 and a pay of 4, climbing is worth
    1 and the log 0.65.
    """
    generator = np.random.default_rng(seed)
    rows = []
    for climbs in generator.random(episodes) < 0.3:
        rows.append((0, 0, 0, 0))
        rows += [(1, 1, -1, 1), (1, generator.random() < 0.3, top_pay, 2)] if climbs else [(0, 0, 0.5, 2)]
    level, action, reward, kind = np.array(rows).T
    columns = {"action": action, "reward": reward + generator.normal(size=len(rows)), "kind": kind}
    columns["features"] = np.c_[level, generator.normal(size=len(rows))]
    steps = LoggedSteps.from_rows(columns, ActionSpec(2), gamma=0.5)
    return steps, Behaviour(np.tile(np.float32([0.7, 0.3]), (len(steps.reward), 1)), None)


def always(action, steps):
    return np.eye(2, dtype=np.float32)[np.full(len(steps.reward), action)]


def test_fitted_q_intervals_hold_the_lift_of_a_reward_that_comes_later():
    errors = []
    for seed in range(30):
        steps, behaviour = ladder_log(seed, 600)
        lift = FittedQ(steps, behaviour).fit(always(1, steps)).lift
        errors.append((lift.value - 0.35) / lift.standard_error)
    assert np.mean(errors) == pytest.approx(0, abs=0.6)
    assert np.std(errors) == pytest.approx(1, abs=0.35)


def test_a_paired_lift_is_the_difference_of_two_values_and_the_loggers_own_is_0():
    steps, behaviour = ladder_log(0)
    judge = Judge(steps, behaviour)
    climbing, resting, logger = map(judge.appraise, [always(1, steps), always(0, steps), behaviour.mean])
    assert judge.logged_return.value == pytest.approx(0.65, abs=0.05)
    assert judge.compare(climbing, resting).lift.value == pytest.approx(0.5, abs=0.1)
    assert judge.compare(resting, climbing).verdict == "worse"
    assert judge.compare(logger).lift.value == pytest.approx(0, abs=0.01)


def test_a_cut_episode_is_completed_with_what_would_follow():
    # Every step pays about 1 and none ends the task, so the return is 10, of which three steps show 2.71.
    rewards = 1 + 0.1 * np.random.default_rng(0).normal(size=600)
    rows = {"kind": np.resize([0, 1, 1, 1], 600), "action": np.arange(600) % 2, "reward": rewards}
    steps = LoggedSteps.from_rows(rows | {"features": np.zeros((600, 1))}, ActionSpec(2), gamma=0.9)
    fitted_q = FittedQ(steps, Behaviour(np.full((450, 2), 0.5, np.float32), None))
    assert fitted_q.logged_return.value == pytest.approx(10, abs=0.15)


def one_step_log(features, actions, rewards, spec, **more):
    rows = {"features": features, "action": actions, "reward": rewards, **more}
    rows = {name: column.repeat(2, axis=0) for name, column in rows.items()}
    return LoggedSteps.from_rows(rows | {"kind": np.resize([0, 2], 2 * len(rewards))}, spec, gamma=0.99)


def test_logged_densities_give_a_quantitys_lift():
    # Prices are uniform from 0 to 10, and the profit is -|price - 6|: -2.6 in the mean, and -3 at a price of 3.
    generator = np.random.default_rng(0)
    prices = generator.uniform(0, 10, (6000, 1)).astype(np.float32)
    box = ActionSpec(1, low=(0,), high=(10,))
    profits = -np.abs(prices[:, 0] - 6)
    steps = one_step_log(
        generator.normal(size=(6000, 1)), prices, profits, box, propensity=np.full(6000, 0.1)
    )
    judge = Judge(steps, fit_behaviour(steps))
    appraisal = judge.appraise(steps.scaled(np.full((6000, 1), 3.0)))
    comparison = judge.compare(appraisal)
    assert (comparison.estimator, comparison.verdict) == ("doubly_robust", "worse")
    assert appraisal.weighted.mean_weight == pytest.approx(1, abs=0.05)
    assert comparison.lift.value == pytest.approx(-3 + 2.6, abs=0.08)


def test_an_action_that_the_log_never_takes_gets_no_figure():
    level = np.random.default_rng(0).normal(size=(2000, 1))
    steps = one_step_log(level, (level[:, 0] > 0).astype(int), level[:, 0], ActionSpec(2))
    judge = Judge(steps, fit_behaviour(steps))
    comparison = judge.compare(judge.appraise(always(1, steps)))
    assert (comparison.verdict, comparison.lift) == ("unknown", None)
    assert "never takes the policy's action" in comparison.reason


@pytest.mark.parametrize(
    ("late_threshold", "late_epsilon", "changed"), [(0, 0.3, None), (1, 0.3, 70), (0, 0.05, 70)]
)
def test_a_change_of_the_logger_is_dated_and_a_drift_of_the_states_is_none(
    late_threshold, late_epsilon, changed
):
    generator = np.random.default_rng(0)
    days = np.arange(10_000) // 100
    features = generator.normal(days[:, None] / 100, 1, (10_000, 3))
    actions = features[:, 0] > np.where(days < 70, 0, late_threshold)
    explores = generator.random(10_000) < np.where(days < 70, 0.3, late_epsilon)
    actions = np.where(explores, generator.integers(0, 2, 10_000), actions)
    date, _ = present_behaviour(one_step_log(features, actions, np.zeros(10_000), ActionSpec(2)), days, 2000)
    assert date == (changed and pytest.approx(changed, abs=1))


def test_dates_fall_into_the_finest_periods_that_are_few():
    def names(*dates):
        return period_names(np.array(list(map(parse_since, dates)))).tolist()

    assert names("2025-01-08", "2025-01-09T23:59") == ["2025-01-08", "2025-01-09"]
    assert names(*(f"2025-01-{day:02}" for day in range(4, 14)))[1:3] == [
        "week of 2024-12-30",
        "week of 2025-01-06",
    ]
    assert names(*(f"2025-{month:02}" for month in range(1, 13)))[2:4] == ["2025 Q1", "2025 Q2"]


@pytest.mark.parametrize(("level_error", "shift"), [(0.01, -6), (100, 5)])
def test_calibration_takes_out_only_the_error_that_the_episodes_show(level_error, shift):
    q_values = np.c_[np.linspace(0, 20, 500), np.zeros(500)]
    steps = dataclasses.replace(log_of([1] * 500, [0] * 500, [1] * 500), action=np.tile([1, 0], (500, 1)))
    returns = 0.5 * q_values[:, 0] - 6
    fit = PolicyFit(None, state_values=returns.repeat(2), advantages=np.zeros(500), td_errors=np.zeros(500))
    assert calibration(steps, q_values, steps.action, fit, level_error) == pytest.approx(
        [shift, 0.5], abs=0.01
    )


def test_returns_stop_at_the_end_of_an_episode():
    rewards = np.array([1, 2, 4, 8, 16, 32])
    discounts = np.array([0.5, 0.5, 0.5, 0, 0.5, 0])
    assert returns_to_go(rewards, discounts).tolist() == [4, 6, 8, 8, 32, 32]


def test_features_lose_their_unit_and_keep_what_was_missing():
    features = np.array([[1e6, 7, 2], [3e6, 7, np.nan], [1e6, 7, 4], [3e6, 7, np.nan]])
    assert standardized(features).tolist() == [[-1, -1, 0, 1], [1, 0, 1, 1], [-1, 1, 0, 1], [1, 0, 1, 1]]


def test_returns_lie_between_the_worst_and_the_best_reward_for_ever():
    assert return_bounds(np.array([-3.0, 1.0]), 0.5) == (-6, 2)
    assert return_bounds(np.array([1.0, 2.0]), 0.5) == (0, 4)  # an episode may end at once
    assert return_bounds(np.array([1.0]), 1) == (-np.inf, np.inf)


def test_a_reward_that_ends_an_episode_counts_once():
    terminal = np.array([False, True, True])
    assert return_bounds_by_ending(np.array([0.0, 0, 1]), terminal, 1) == (0, 1)
    assert return_bounds_by_ending(np.array([-1.0, -1.5, 3]), terminal, 0.5) == (-2, 3)


def test_agreeing_with_a_good_logger_is_no_evidence_for_a_policys_other_choices():
    # The usual action 0 pays 1 more than exploring. The policy keeps it, but for a fifth of the states.
    generator = np.random.default_rng(0)
    level = generator.random((20_000, 1))
    explores = generator.random(20_000) < 0.03
    steps = one_step_log(level, explores.astype(int), generator.normal(~explores), ActionSpec(2))
    fitted_q = FittedQ(steps, Behaviour(np.tile(np.float32([0.97, 0.03]), (20_000, 1)), None))
    policy = np.eye(2, dtype=np.float32)[(level[:, 0] < 0.2).astype(int)]
    assert fitted_q.first_order_lift(policy).value == pytest.approx(0.03 - 0.2, abs=0.06)


def wear_log(repairs, seed=0):
    """Wear rises by 1 in half of the steps, up to 6, and action 1 takes it back to 0 at a cost of 1.

    The log repairs with the probability `repairs`. A step at a wear of 6 costs 20.
    """
    generator = np.random.default_rng(seed)
    wear = np.zeros(300, int)
    rows = [(wear, wear, wear, wear)]
    for _ in range(40):
        action = generator.random(300) < repairs
        reward = generator.normal(-1.0 * action - 20 * (wear == 6))
        wear = np.minimum(wear + (generator.random(300) < 0.5), 6) * ~action
        rows.append((wear, action, reward, np.ones(300)))
    wear, action, reward, kind = np.transpose(rows, (1, 2, 0)).reshape(4, -1)
    features = np.c_[wear, generator.normal(size=(len(wear), 5))]
    columns = {"features": features, "action": action, "reward": reward, "kind": kind}
    steps = LoggedSteps.from_rows(columns, ActionSpec(2), gamma=0.95)
    return steps, Behaviour(np.tile(np.float32([1 - repairs, repairs]), (12_000, 1)), None)


def test_a_policy_that_drifts_to_states_which_the_log_hardly_shows_gets_no_figure():
    # Never repairing saves a cost in every logged state, and ends at a wear that this log never came to.
    steps, behaviour = wear_log(repairs=0.7)
    judge = Judge(steps, behaviour)
    comparison = judge.compare(judge.appraise(always(0, steps)))
    assert (comparison.verdict, comparison.lift) == ("unknown", None)
    assert "states that the log seldom comes to" in comparison.reason
    repairing = judge.appraise(always(1, steps))
    assert judge.compare(repairing).lift.value == pytest.approx(-0.3 / 0.05, abs=1)
    assert "The baseline would" in judge.compare(repairing, judge.appraise(always(0, steps))).reason


def test_a_log_that_follows_the_drift_shows_what_it_costs():
    steps, behaviour = wear_log(repairs=0.1)
    judge = Judge(steps, behaviour)
    assert judge.compare(judge.appraise(always(0, steps))).verdict == "worse"


@pytest.mark.parametrize(
    ("width", "length", "judged"), [(6, 50, [0, 1]), (6, 49, [0, 1, 2]), (1, 50, [0, 1, 2])]
)
def test_over_long_episodes_of_several_quantities_only_candidates_near_the_clone_are_judged(
    width, length, judged
):
    zeros = np.zeros((2 * length, width))
    steps = log_of([length] * 2, zeros[:, 0], zeros[:, 0])
    steps = dataclasses.replace(steps, action=zeros, discrete=False)
    behaviour = Behaviour(zeros, zeros + 0.1)
    # Half a deviation in six elements is 0.75 nats, and two deviations are 12. Five are untried in any log.
    policies = np.stack([zeros + 0.1 * deviations for deviations in (0, 0.5, 2, 5)])
    assert behaviour.divergence(policies[1], policies[0]) == pytest.approx(width / 8)
    assert judgeable(steps, behaviour, policies, episodes=2) == judged
