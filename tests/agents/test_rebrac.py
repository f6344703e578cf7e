"""ReBRAC's losses, on networks whose last layers give constants. Actions lie in [10, 14], so 13 is 0.5 to a network."""

import math
from collections import namedtuple

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hvd_rl
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from tests.agents.test_continuous_losses import Alone, Noise
from tests.experiments.made_up import task_of
from tests.programs.one_box_batch import BOX_TASK, log_of

TASK = task_of(spaces.Box(-9, 9, (1,)), spaces.Box(10, 14, (2,)))
Step = namedtuple("Step", "observation action reward discount next_observation next_action has_next_action")


def network_of(*overrides, task=TASK):
    config = hvd_rl.load_config("offline-rebrac", ["agent.hidden_units=[4]", *overrides])
    return make_agent(config.agent).network(task, 1)


def constant(network, action, first_q, second_q):
    streams = [network.heads["policy"], *network.heads["critics"].streams]
    for stream, value in zip(streams, [math.atanh(action), first_q, second_q], strict=True):
        stream.output.kernel.assign(tf.zeros_like(stream.output.kernel))
        stream.output.bias.assign(tf.fill(stream.output.bias.shape, float(value)))
    return network


def losses(has_next_action):
    online = network_of("agent.actor_penalty=3", "agent.critic_penalty=2")
    networks = Alone(constant(online, 0.25, -4, -2), constant(online.twin(), -0.5, 9, 7), online.settings)
    state, action = tf.ones((1, 1)), tf.constant([[13.0, 13.0]])
    batch = Step(
        state, action, tf.ones(1), tf.fill([1], 0.5), state, action - 1, tf.constant([has_next_action])
    )
    return [
        float(loss(networks, batch, Noise(1)).losses[0])
        for loss in (online.agent.loss, online.agent.actor_loss)
    ]


@pytest.mark.parametrize(("has_next_action", "next_value"), [(True, 7 - 2 * 2 * 0.3**2), (False, 7)])
def test_the_target_pays_for_the_noisy_next_actions_distance_from_the_logged_one(has_next_action, next_value):
    target = 1 + 0.5 * next_value  # the next action is -0.5 + 0.2, and the logged one 0
    assert losses(has_next_action)[0] == pytest.approx(
        0.5 * (target + 4) ** 2 + 0.5 * (target + 2) ** 2, rel=1e-5
    )


def test_the_actor_pays_for_its_distance_and_gains_the_lower_q_over_its_size():
    assert losses(True)[1] == pytest.approx(3 * 2 * 0.25**2 - -4 / 4)


def test_the_critics_normalise_after_the_activation():
    stream = network_of().heads["critics"].streams[0]
    stream.named_weights["dense_0/kernel"].assign(np.zeros((3, 4)))
    stream.named_weights["dense_0/bias"].assign([-5, -1, 2, 2])
    assert stream.hidden(tf.ones((1, 3)), None).numpy()[0] == pytest.approx([-1, -1, 1, 1], rel=1e-4)


def test_with_both_penalties_it_has_the_published_number_of_weights():
    task = task_of(spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,)))
    network = network_of(
        "agent.hidden_units=[256,256,256]", "agent.actor_penalty=1", "agent.critic_penalty=1", task=task
    )
    actor = 18 * 256 + 2 * 257 * 256 + 257 * 6
    critic = 24 * 256 + 2 * 257 * 256 + 257 + 3 * 2 * 256
    assert sum(math.prod(weight.shape) for weight in network.trainable_weights) == actor + 2 * critic


def test_each_candidate_acts_as_the_member_with_its_penalties():
    network = network_of("agent.critic_penalty=0.5", task=BOX_TASK)
    agent = network.agent
    agent.fit_to_data([network], log_of(range(4)), Ranks())
    others = network.heads["members"].layers["policy"]
    others.bias.assign(np.arange(12) / 20)
    features, as_trained = network.features(np.ones((1, 4), np.float32)), {}
    for place, (penalty, _) in enumerate(agent._members):
        as_trained[penalty] = agent._action(network, features, tf.one_hot([place], 5)).numpy()
    candidates = agent.candidates(network)
    assert [candidate.settings["agent.actor_penalty"] for candidate in candidates] == [
        1000,
        1,
        0.1,
        0.01,
        0.001,
    ]
    for weights, _, settings in candidates:
        network.load_state_dict(weights, "test")
        assert agent.choose(network, features).numpy() == pytest.approx(
            as_trained[settings["agent.actor_penalty"]]
        )
        assert settings["agent.critic_penalty"] == 0.5


def test_it_starts_from_another_agents_actor_and_keeps_its_own_kind_of_critics():
    source = network_of("agent.name=td3_bc")
    network = network_of()
    critics = network.heads["critics"].weights[0].numpy()
    network.agent.warm_start(network, source.state_dict(), "test")
    for weights, *_ in network.agent.candidates(network):
        assert (
            weights["heads/policy/dense_1/kernel"] == source.state_dict()["heads/policy/dense_1/kernel"]
        ).all()
    assert (network.heads["critics"].weights[0].numpy() == critics).all()
