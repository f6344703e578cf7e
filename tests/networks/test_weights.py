"""Weights are saved, loaded and handed to another agent by their names."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvd_rl
from hvd_rl.learner.optimizers import name_variables
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.support.networks import agent_settings, network_of

VECTOR = ObservationSpec((Field((), (3,), "float32"),))
CHOICES = TaskSpec(VECTOR, ActionSpec(2))
AMOUNTS = TaskSpec(VECTOR, ActionSpec(1, shape=(1,), low=(-1.0,), high=(1.0,)))
OBSERVATIONS = tf.constant([[1.0, -2.0, 0.5], [0.0, 3.0, 1.0]])


def network(name, task=CHOICES, **settings):
    made = network_of(agent_settings(name, **{"hidden_units": [4, 5]} | settings), task, 1)
    for index, weight in enumerate(made.trainable_weights):  # so that no two networks begin alike
        weight.assign(np.random.default_rng([index, *name.encode()]).normal(size=weight.shape))
    return made


def started_from(source, target):
    target.agent.warm_start(target, source.state_dict(), "the source")
    return target


def test_names_follow_from_the_structure_and_not_from_what_the_process_built_before():
    names = [
        "torso/standardize_0/shift",
        "torso/standardize_0/scale",
        "torso/standardize_0/limit",
        "torso/standardize_0/remainder",
        "torso/dense_0/kernel",
        "torso/dense_0/bias",
        *(
            f"heads/q/{stream}dense_{i}/{part}"
            for stream in ("", "state/")
            for i in (0, 1)
            for part in ("kernel", "bias")
        ),
        "units/reward",
        "units/value_offset",
    ]
    for _ in range(2):
        assert list(network("dqn", dueling=True, standardize=True).state_dict()) == names


def test_weights_that_do_not_fit_are_named_and_none_is_loaded():
    narrow, wide = network("dqn"), network("cql", hidden_units=[4, 6])
    before = narrow.state_dict()
    with pytest.raises(
        hvd_rl.InputError, match=r"heads/q/dense_0/kernel has the shape \[4, 6\], not \[4, 5\]"
    ):
        narrow.load_state_dict(wide.state_dict(), "run")
    assert (narrow.state_dict()["torso/dense_0/kernel"] == before["torso/dense_0/kernel"]).all()


def test_an_actor_is_not_taken_for_q_values_because_its_shapes_happen_to_fit():
    with pytest.raises(hvd_rl.InputError, match="do not fit this network"):
        started_from(network("ppo"), network("dqn"))


def test_a_cloned_policys_logits_start_q_learning_and_back():
    clone = network("bc")
    dqn = started_from(clone, network("dqn"))
    assert dqn(OBSERVATIONS).q.numpy() == pytest.approx(clone(OBSERVATIONS).policy.numpy())
    assert started_from(dqn, network("bc", hidden_units=[4, 5]))(
        OBSERVATIONS
    ).policy.numpy() == pytest.approx(dqn(OBSERVATIONS).q.numpy())


@pytest.mark.parametrize("dueling", [False, True])
def test_the_chosen_policys_q_values_carry_over_in_the_rewards_unit(dueling):
    brq = network("brq", scale_rewards=True, dueling=dueling)
    brq.heads["q"].units.assign([2.0, 30.0, 7.0])
    brq.heads["q"].choice.assign(4.0)
    dqn = started_from(brq, network("dqn", dueling=dueling))
    assert dqn(OBSERVATIONS).q.numpy() == pytest.approx(brq(OBSERVATIONS).q.numpy(), rel=1e-5)


@pytest.mark.parametrize(("source", "target"), [("td3", "sac"), ("sac", "iql"), ("bc", "td3")])
def test_an_actor_carries_over_and_critics_do_if_both_have_them(source, target):
    first, second = network(source, AMOUNTS), network(target, AMOUNTS)
    critic = "heads/critics/first/dense_0/kernel"
    expected_critic = first.state_dict().get(critic, second.state_dict()[critic])
    started_from(first, second)
    mask = tf.ones((2, 1), bool)
    assert second.act(OBSERVATIONS, mask).action.numpy() == pytest.approx(
        first.act(OBSERVATIONS, mask).action.numpy()
    )
    assert (second.state_dict()[critic] == expected_critic).all()


def test_an_optimizers_moments_are_named_for_their_weights_even_where_keras_paths_repeat():
    weights = [keras.Variable(np.zeros(size, "f"), name="kernel") for size in (2, 3)]
    rule = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1, 1))
    rule.build(weights)
    shapes = {name: tuple(v.shape) for name, v in name_variables(rule, weights, ["actor", "critic"]).items()}
    assert shapes == {
        "iteration": (),
        "actor/momentum": (2,),
        "actor/velocity": (2,),
        "critic/momentum": (3,),
        "critic/velocity": (3,),
    }


@pytest.mark.parametrize(
    ("name", "settings"),
    [("dqn", {"dueling": True}), ("dqn", {"head": "quantile"}), ("dqn", {"head": "implicit"}), ("pqn", {})],
)
def test_another_reward_unit_leaves_the_q_values_as_they_were(name, settings):
    made = network(name, **settings)
    legal = tf.ones([2, CHOICES.action.count], tf.bool)
    made.fitted_reward_unit = 2
    before = made.act(OBSERVATIONS, legal).values.q.numpy()
    made.agent.rescale_values(made, 2 / 16)
    made.fitted_reward_unit = 16
    assert made(OBSERVATIONS).q.numpy() == pytest.approx(before / 16, rel=1e-4)
    assert made.act(OBSERVATIONS, legal).values.q.numpy() == pytest.approx(before, rel=1e-4)


@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_a_gaussian_policy_begins_in_the_middle_of_the_box_and_as_wide(name):
    task = TaskSpec(VECTOR, ActionSpec(1, shape=(1,), low=(1000.0,), high=(3000.0,)))
    mean, log_deviation = network_of(agent_settings(name), task, 1)(OBSERVATIONS).policy[0].numpy()
    assert mean == pytest.approx(2000, abs=100)
    assert np.exp(log_deviation) == pytest.approx(1000)
