"""Costs, blanks, propensities and masks, and the columns that must not become features."""

import numpy as np
import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import SAMPLES, steps_of
from tests.datasets.schema.played import LIMIT, advised, features_of, transitions_in, transitions_of

MEANINGS = SAMPLES.parent / "meanings"


@pytest.fixture
def log(steps):
    return steps.drop(columns="next_x")


@pytest.fixture
def offers():
    """A bandit's log, in which `upsell` sells for 10 in 30% of the cases, and `basic` always for 5."""
    generator = np.random.default_rng(0)
    is_upsell = generator.random(400) < 0.5
    sold = ~is_upsell | (generator.random(400) < 0.3)
    columns = {"x": generator.normal(size=400).round(3), "action": np.where(is_upsell, "upsell", "basic")}
    return pd.DataFrame(columns | {"reward": sold * np.where(is_upsell, 10.0, 5.0), "terminated": True})


def test_a_cost_is_negated_and_never_taken_for_a_reward(save, steps):
    log = save(steps.rename(columns={"reward": "total_cost"}))
    options = advised(log, "dataset.columns.cost=total_cost")
    assert transitions_in(log, **options) == transitions_of(steps.assign(reward=-steps.reward))
    advised(log, "dataset.columns.cost=total_cost", columns={"reward": "total_cost"})
    with pytest.raises(InputError, match="are opposites"):
        open_dataset(log, columns={"reward": "total_cost", "cost": "x"})


@pytest.mark.parametrize(("name", "sign"), [("cost", -1), ("profit_after_cost", 1), ("cost_savings", 1)])
def test_a_reward_may_have_cost_in_its_name(steps, name, sign):
    steps = steps.assign(reward=sign * steps.reward)
    log = steps.rename(columns={"reward": name})
    assert transitions_in(log, columns={"reward": name}) == transitions_of(steps)


def test_a_bandit_log_of_costs_and_probabilities():
    (block,) = open_dataset(MEANINGS / "ads.csv", columns={"cost": "cost"}).blocks()
    assert block.rewards.sum() == pytest.approx(-278.5)
    assert block.propensities == pytest.approx(np.full(400, 0.333))
    assert features_of(MEANINGS / "ads.csv", columns={"cost": "cost"}) == ["segment"]
    with pytest.raises(InputError, match="For a bandit without context, add a column"):
        open_dataset(MEANINGS / "arms.csv")


@pytest.mark.parametrize("share", [1, 0.08])
def test_blank_rewards_of_one_action_need_a_setting(offers, share):
    is_blank = (offers.reward == 0) & (offers.index < share * len(offers))
    log = offers.assign(reward=offers.reward.mask(is_blank))
    options = advised(log, "dataset.missing_reward=0")
    assert [step[2] for step in steps_of(log, **options)] == offers.reward.tolist()


def test_a_few_blank_rewards_are_dropped(offers):
    assert len(steps_of(offers.assign(reward=offers.reward.mask(offers.index % 50 == 0)))) == 392


def test_blank_actions_may_stand_for_doing_nothing(offers):
    log = offers.assign(action=offers.action.mask(offers.index % 4 == 0))
    with pytest.raises(InputError, match=r"dataset.missing_action"):
        open_dataset(log)
    assert [step[1] for step in steps_of(log, missing_action="wait")] == log.action.fillna("wait").tolist()


@pytest.mark.parametrize("name", ["probability", "action_probs", "log_prob", "pscore"])
def test_tables_and_arrays_know_the_same_propensities(save, steps, name):
    log = save(steps.assign(**{name: np.log(1 / 3) if name == "log_prob" else 1 / 3}))
    (block,) = open_dataset(log).blocks()
    assert block.propensities == pytest.approx(np.full(len(steps), 1 / 3))
    assert block.observations[0].shape[1] == 1


def test_a_probability_that_the_actions_do_not_bear_out_is_a_feature(log):
    chances = np.random.default_rng(0).uniform(0.01, 0.3, len(log))
    assert features_of(log.assign(probability=chances)) == ["x", "probability"]


def test_a_propensity_that_is_no_probability_needs_a_setting(log):
    log = log.assign(propensity=33.3)
    assert features_of(log, **advised(log, "dataset.columns.ignore=[propensity]")) == ["x"]
    assert features_of(log, **advised(log, "dataset.columns.known_before=[propensity]")) == [
        "x",
        "propensity",
    ]


def test_the_rows_of_reagent_are_read_as_they_are():
    decisions = pd.read_json(MEANINGS / "decisions.jsonl", lines=True)
    masks = [episode.masks[0].tolist() for episode in open_dataset(MEANINGS / "decisions.jsonl").episodes()]
    assert masks == decisions.possible_actions.tolist()

    timeline = open_dataset(MEANINGS / "timeline.jsonl")
    names = [feature.name for feature in timeline.observation_spec.features]
    assert names == ["state_features.0", "state_features.1", "time_diff"]
    steps = list(timeline.transitions())
    assert (len(steps), sum(step.terminated for step in steps), timeline.masked) == (60, 12, True)


def masks_for(steps):
    masks = np.random.default_rng(0).random((len(steps), 3)) < 0.5
    masks[np.arange(len(steps)), steps.action] = True
    return masks


def first_masks(log, **options):
    return np.concatenate([episode.masks[:-1] for episode in open_dataset(log, **options).episodes()])


@pytest.mark.parametrize(
    "name", ["action_mask", "legal_actions", "possible_actions", "avail_actions", "mask"]
)
def test_tables_and_arrays_know_the_same_masks_and_refuse_inverted_ones(tmp_path, steps, name):
    masks = masks_for(steps)
    columns = {key: steps[key].to_numpy() for key in ("action", "reward", "terminated", "truncated")}
    columns |= {"obs": steps[["x"]].to_numpy(), "next_obs": steps[["next_x"]].to_numpy()}
    np.savez(tmp_path / "good.npz", **columns, **{name: 1 * masks})
    np.savez(tmp_path / "inverted.npz", **columns, **{name: 1 * ~masks})
    for good in (tmp_path / "good.npz", columns | {name: 1 * masks}):
        np.testing.assert_equal(first_masks(good), masks)
    for inverted in (tmp_path / "inverted.npz", columns | {name: 1 * ~masks}):
        assert not open_dataset(inverted, **advised(inverted, f"dataset.columns.ignore=[{name}]")).masked


def test_a_mask_may_have_a_column_for_each_action(steps):
    masks = masks_for(steps)
    labels = np.array(["call", "mail", "wait"])
    flags = {f"can_{label}": masks[:, index] for index, label in enumerate(labels)}
    np.testing.assert_equal(first_masks(steps.assign(action=labels[steps.action], **flags)), masks)
    np.testing.assert_equal(first_masks(steps.assign(**{f"mask_{n}": masks[:, n] for n in range(3)})), masks)


def test_a_mask_that_cannot_be_obeyed_is_refused(tmp_path, log):
    advised(log.assign(action_mask=[[0.5, -1e9, 7]] * len(log)), "dataset.columns.ignore=[action_mask]")
    arrays = {
        "obs": np.zeros((4, 1)),
        "actions": [0, 1, 0, 1],
        "rewards": np.ones(4),
        "terminals": [0, 0, 0, 1],
    }
    np.savez(tmp_path / "log.npz", **arrays, action_mask=np.ones((5, 2)))
    with pytest.raises(InputError, match="needs a row of flags for each of the 4 steps"):
        open_dataset(tmp_path / "log.npz")
    assert not open_dataset(tmp_path / "log.npz", columns={"ignore": "action_mask"}).masked


PLAIN = {
    "row_counter": lambda log: np.arange(len(log)) + 1,
    "event_id": lambda log: np.random.default_rng(0).permutation(len(log)),
    "customer_id": lambda log: "C" + (7 * log.episode).astype(str),
    "action_name": lambda log: log.action.map(dict(enumerate("abc"))),
    "reward_scaled": lambda log: log.reward / 10,
    "cumulative_reward": lambda log: log.groupby("episode").reward.cumsum(),
    "return_to_go": lambda log: log[::-1].groupby("episode").reward.cumsum(),
    "episode_return": lambda log: log.groupby("episode").reward.transform("sum"),
    "x_after": lambda log: log.groupby("episode").x.shift(-1),
    "next_action": lambda log: log.groupby("episode").action.shift(-1),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_column_that_plainly_is_no_feature_is_left_out_without_a_word(log, name):
    dataset = open_dataset(log.assign(y=log.x.abs() % 0.1, **{name: PLAIN[name]}))
    assert [feature.name for feature in dataset.observation_spec.features] == ["x", "y"]
    assert not dataset.warnings


DOUBTFUL = {
    "margin": lambda log: 2 * log.reward + 1,
    "balance": lambda log: 100 + log.groupby("episode").reward.cumsum(),
    "won": lambda log: log.terminated & (log.action > 0),
    "closing": lambda log: log.groupby("episode").x.shift(-1),
    "next_bill": lambda log: log.x.abs(),
    "offer_cost": lambda log: log.action.map({0: 0, 1: 0, 2: 5}),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_column_that_may_follow_the_action_needs_a_setting(log, name):
    log = log.assign(y=log.x.abs() % 0.1, **{name: DOUBTFUL[name]})
    assert features_of(log, **advised(log, f"dataset.columns.ignore=[{name}]")) == ["x", "y"]
    assert features_of(log, **advised(log, f"dataset.columns.known_before=[{name}]")) == ["x", "y", name]


def test_the_parts_of_a_reward_are_no_features(offers):
    log = offers.assign(bought=1 * (offers.reward > 0))
    assert features_of(log, **advised(log, "dataset.columns.ignore=[bought]")) == ["x"]
    spend = np.random.default_rng(1).uniform(0, 9, len(offers))
    log = offers.assign(revenue=offers.reward + spend, spend=spend)
    assert features_of(log, **advised(log, "dataset.columns.ignore=[revenue,spend]")) == ["x"]


def test_a_copy_of_an_ignored_columns_next_value_is_refused(log):
    price = np.random.default_rng(0).normal(size=len(log)).round(3)
    log = log.assign(price=price, settled=np.roll(price, -1))
    with pytest.raises(InputError, match="`settled` holds the next row's `price`"):
        open_dataset(log, columns={"ignore": "price"})
    assert features_of(log, columns={"ignore": ["price", "settled"]}) == ["x"]


HONEST = {
    "discount": lambda log: 1 * (np.random.default_rng(0).random(len(log)) < 0.9),
    "is_last_month": lambda log: log.step == LIMIT - 1,
    "balance": lambda log: 100 + log.groupby("episode").reward.cumsum() - log.reward,
    "last_action": lambda log: log.groupby("episode").action.shift(1, fill_value=0),
    "last_reward": lambda log: log.groupby("episode").reward.shift(1, fill_value=0),
    "debt": lambda log: 100 - log.groupby("episode").reward.cumsum() + log.reward,
    "income": lambda log: log.episode * 7919 % 1000,
    "product_id": lambda log: log.index % 7,
    "reset": lambda log: 1 * (log.index % 3 == 0),
    "cost": lambda log: log.x.abs(),
}


@pytest.mark.parametrize("name", HONEST)
def test_a_feature_that_only_looks_like_something_else_stays(log, name):
    assert features_of(log.assign(**{name: HONEST[name]})) == ["x", name]


def test_earlier_amounts_are_no_copies_although_no_two_are_equal(log):
    actions, rewards = np.random.default_rng(0).normal(size=(2, len(log)))
    log = log.assign(action=actions, reward=rewards)
    log = log.assign(last_action=np.roll(actions, 1), last_reward=np.roll(rewards, 1))
    assert features_of(log) == ["x", "last_action", "last_reward"]


def test_a_feature_may_decide_the_action_only_if_the_behaviour_policy_never_explores(log):
    log = log.assign(colour=log.action.map(dict(enumerate(["red", "green", "blue"]))))
    assert features_of(log.assign(propensity=1)) == ["x", "colour"]
    advised(log.assign(propensity=1 / 3), "dataset.columns.ignore=[colour]")


def test_kinds_of_device_shared_hours_and_request_ids_do_not_link_a_bandits_rows(offers):
    generator = np.random.default_rng(0)
    log = offers.drop(columns="terminated").assign(
        propensity=0.5,
        device=generator.choice(["phone", "tablet"], len(offers)),
        hour=offers.index // 20,
        request_id=[f"r{number}" for number in generator.permutation(len(offers))],
        row=offers.index + 1,
    )
    assert features_of(log) == ["x", "device", "hour"]
    assert [step[3] for step in steps_of(log)] == [None] * len(offers)


@pytest.mark.parametrize("zero", [" $-   ", "$ -", " -   € "])
def test_a_dash_with_a_currency_is_excels_zero(tmp_path, zero):
    (tmp_path / "log.csv").write_text(f"x,action,reward,done\n1,0,(2.50),1\n2,1,{zero},1\n", "utf-8")
    assert [step.reward for step in open_dataset(tmp_path / "log.csv").transitions()] == [-2.5, 0]
