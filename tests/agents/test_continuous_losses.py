"""The losses for Box actions, worked by hand on networks whose weights are set to make them linear.

Actions lie in [10, 14], so the stored 13 is 0.5 to a network. The state is 1, and the next one 2.
"""

import math
from statistics import NormalDist

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hvd_rl
from hvd_rl.agents.agent import Networks
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.specs.rows import Batch
from tests.experiments.made_up import task_of
from tests.support.buffers import buffer_of_rewards

BOX, LIFT = spaces.Box(10, 14, (1,)), 8
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Noise:
    """A key whose every draw lies this many deviations above the mean."""

    def __init__(self, deviations):
        self.draw = NormalDist().cdf(deviations)

    def fold(self, name):
        return self

    def uniform_per_sample(self, count):
        return tf.fill([1, count], self.draw)


class Alone(Networks):
    def batch_mean(self, values):
        return tf.reduce_mean(values, 0)


def set_linear(weights, slopes, offsets):
    """Through the one hidden unit, which is lifted clear of its kink. Only the first output follows the inputs."""
    first = np.eye(1, len(offsets))
    values = np.transpose([slopes]), [LIFT], first, offsets - LIFT * first[0]
    for weight, value in zip(weights, values, strict=True):
        weight.assign(value)


def networks_of(name, *overrides, action=BOX, policy=(0.5,)):
    """Online, Q1 = s + 2a, Q2 = 3s - 2a and V = s / 2. In the target, Q1 = 2s + a and Q2 = 5 - a.

    Before squashing, the actor gives `policy` whatever the state, and the target's gives -1.
    """
    config = hvd_rl.load_config(
        "offline-continuous", [f"agent.name={name}", "agent.hidden_units=[1]", *overrides]
    )
    online = make_agent(config.agent).network(task_of(spaces.Box(-9, 9, (1,)), action), 1)
    target = online.twin()
    set_linear(online.heads["policy"].weights, [0], policy)
    set_linear(target.heads["policy"].weights, [0], [-1] * len(policy))
    if "critics" in online.heads:
        set_linear(online.heads["critics"].weights[:4], [1, 2], [0])
        set_linear(online.heads["critics"].weights[4:8], [3, -2], [0])
        set_linear(target.heads["critics"].weights[:4], [2, 1], [0])
        set_linear(target.heads["critics"].weights[4:8], [0, -1], [5])
    if name == "iql":
        set_linear(online.heads["state_value"].weights, [0.5], [0])
    return Alone(online, target, config.agent)


def step(states=(1.0,), action=(13.0,), discount=0.5, mask=(True,)):
    now, count = tf.constant(states)[:, None], len(states)
    reward, discount, mask = tf.ones(count), tf.fill([count], discount), tf.constant([mask] * count)
    return Batch(now, tf.constant([action] * count), reward, discount, now + 1, mask, mask)


def first_loss(networks, batch=None, deviations=1.0):
    return networks.online.agent.loss(networks, batch or step(), Noise(deviations))


def loss_of(*arguments, **options):
    return tf.nest.map_structure(np.asarray, first_loss(*arguments, **options))


def near(value):
    return pytest.approx(value, rel=1e-4, abs=1e-5)


def critics_loss(target):
    """Both value the logged step at 2."""
    return (target - 2) ** 2


def slope_of(networks, weight, loss=first_loss):
    with tf.GradientTape() as tape:
        total = loss(networks).losses[0]
    return tape.gradient(total, weight.value, unconnected_gradients="zero").numpy()


# With a mean of 0.5 and a deviation of 0.25, SAC draws 0.75.
SAC_POLICY, DRAWN = (0.5, math.log(0.25)), math.tanh(0.75)
LOG_PROB = -0.5 - math.log(0.25) - HALF_LOG_2PI - math.log(1 - DRAWN**2)


def test_sac_bootstraps_from_the_lower_target_critic_less_the_log_density():
    loss = loss_of(networks_of("sac", "agent.temperature=0.3", policy=SAC_POLICY))
    target = 1 + 0.5 * (5 - DRAWN - 0.3 * LOG_PROB)  # the other critic has 4 + DRAWN, which is more
    actor = 0.3 * LOG_PROB - (3 - 2 * DRAWN)
    assert loss.losses[0] == near(critics_loss(target) + actor)
    assert loss.priorities[0] == near(target - 2)
    assert loss.metrics["entropy"][0] == near(-LOG_PROB)


def test_sac_trains_each_part_by_its_own_term_alone():
    networks = networks_of("sac", policy=SAC_POLICY)
    heads, target = networks.online.heads, 1 + 0.5 * (5 - DRAWN - LOG_PROB)
    # The second critic is the one that the actor ascends, and that must not move it.
    assert slope_of(networks, heads["critics"].weights[7]) == near([2 - target])
    assert slope_of(networks, heads["policy"].weights[3])[0] == near(2 * DRAWN + 2 * (1 - DRAWN**2))
    assert slope_of(networks, heads["log_temperature"].weights[0]) == near(-LOG_PROB + 1)
    networks = networks_of("sac", "agent.target_entropy=0.5", policy=SAC_POLICY)
    assert slope_of(networks, networks.online.heads["log_temperature"].weights[0]) == near(-LOG_PROB - 0.5)


@pytest.mark.parametrize(("high", "temperature"), [(14, 1), (np.inf, 0.2)])
def test_sac_starts_cooler_where_a_bound_is_missing(high, temperature):
    networks = networks_of("sac", action=spaces.Box(10, high, (1,)), policy=SAC_POLICY)
    assert loss_of(networks).metrics["temperature"] == near([temperature])


def test_sac_stays_finite_where_tanh_rounds_to_1():
    loss = loss_of(networks_of("sac", policy=(30, 0)), deviations=0)
    assert loss.metrics["entropy"][0] == near(HALF_LOG_2PI + math.log(4) - 60)


@pytest.mark.parametrize(
    ("deviations", "action"), [(1, math.tanh(-1) + 0.2), (4, math.tanh(-1) + 0.5), (-2, -1)]
)
def test_td3_bootstraps_from_the_target_actor_with_clipped_noise(deviations, action):
    assert loss_of(networks_of("td3"), deviations=deviations).losses[0] == near(
        critics_loss(1 + 0.5 * (4 + action))
    )


def test_a_terminal_step_is_worth_its_reward():
    assert loss_of(networks_of("td3"), step(discount=0.0)).losses[0] == near(critics_loss(1))


def test_td3s_actor_ascends_the_first_critic_even_where_it_is_the_higher():
    networks = networks_of("td3", policy=(1,))
    assert networks.online.agent.actor_loss(networks, step(), None).losses.numpy()[0] == near(
        -1 - 2 * math.tanh(1)
    )


@pytest.mark.parametrize(("stored", "slope"), [(-0.9, 2), (2.9, 2), (-1.1, 0), (3.1, 0)])
def test_an_unbounded_actor_learns_only_from_steps_whose_action_is_within_2_of_its_own(stored, slope):
    unbounded, batch = spaces.Box(-np.inf, np.inf, (1,)), step(action=(stored,))
    td3 = networks_of("td3", action=unbounded, policy=(1,))
    offset = td3.online.heads["policy"].weights[3]
    assert slope_of(td3, offset, lambda n: n.online.agent.actor_loss(n, batch, None)) == near([-slope])
    # SAC draws 1.25, where the second critic is the lower. Its deviation also feels the entropy.
    sac = networks_of("sac", "agent.temperature=0.3", action=unbounded, policy=(1, math.log(0.25)))
    offsets = sac.online.heads["policy"].weights[3]
    assert slope_of(sac, offsets, lambda n: first_loss(n, batch)) == near(np.array([1, 0.1]) * slope)


def test_td3_bc_divides_by_the_batchs_mean_size_of_q_and_takes_that_as_constant():
    networks, action = networks_of("td3_bc"), math.tanh(0.5)
    values, size = np.array([1 + 2 * action, -5 + 2 * action]), 3

    def loss(networks):
        return networks.online.agent.actor_loss(networks, step(states=(1.0, -5.0)), None)

    assert loss(networks).losses.numpy() == near((action - 0.5) ** 2 - 2.5 * values / size)
    slope = (2 * (action - 0.5) - 2.5 * 2 / size) * (1 - action**2)
    assert slope_of(networks, networks.online.heads["policy"].weights[3], loss) == near([slope])


def surprise(action):
    """Under a Gaussian around tanh(0.5) with a deviation of 1."""
    return 0.5 * (action - math.tanh(0.5)) ** 2 + HALF_LOG_2PI


@pytest.mark.parametrize(
    ("state", "beta", "advantage", "side", "weight"),
    [(1.0, 0.5, 2.0, 0.7, math.e), (1.0, 3, 2.0, 0.7, 100), (-1.0, 3, -1.0, 0.3, math.exp(-3))],
)
def test_iql_fits_an_expectile_and_copies_actions_by_their_capped_advantage(
    state, beta, advantage, side, weight
):
    loss = loss_of(networks_of("iql", f"agent.advantage_weight={beta}"), step(states=(state,)))
    target = 1 + 0.5 * (state + 1) / 2
    critics = 0.5 * (target - (state + 1)) ** 2 + 0.5 * (target - (3 * state - 1)) ** 2
    assert loss.losses[0] == near(critics + side * advantage**2 + weight * surprise(0.5))


def test_iql_scales_the_advantages_of_short_episodes_for_the_actor_alone():
    networks = networks_of("iql", "agent.advantage_weight=0.1")
    log = buffer_of_rewards([[1] * 40])
    log.arrays["action"] = np.full((42, 1), 12.0)
    networks.online.agent.fit_to_data([networks.online], log, Ranks())
    metrics = loss_of(networks).metrics  # 40 steps are a 25th of the paper's
    assert metrics["actor_loss"][0] == near(math.exp(0.1 * 5 * 2) * surprise(0.5))
    assert metrics["value_loss"][0] == near(0.7 * 2**2)
    networks.online.heads["critics"].reward_scale.assign(4)  # inherited: the advantage is half a reward
    assert loss_of(networks).metrics["actor_loss"][0] == near(math.exp(0.1 * 5 * 0.5) * surprise(0.5))


def test_iqls_state_value_learns_from_its_expectile_alone():
    networks = networks_of("iql", "agent.advantage_weight=0.5")
    assert slope_of(networks, networks.online.heads["state_value"].weights[3]) == near([-2 * 0.7 * 2])


def test_discrete_iql_copies_among_the_legal_actions():
    networks = networks_of(
        "iql", "agent.advantage_weight=1", action=spaces.Discrete(3), policy=(0, math.log(3), 9)
    )
    for network, values in [(networks.online, (4, 2)), (networks.target, (7, 1.5))]:
        for first, value in zip((0, 4), values, strict=True):
            set_linear(network.heads["q"].weights[first : first + 4], [0], [-8, value, 20])
    loss = loss_of(networks, step(action=1, mask=(True, True, False)))
    assert loss.losses[0] == near(0.5 * 2.5**2 + 0.5 * 0.5**2 + 0.7 * 1**2 - math.e * math.log(0.75))


@pytest.mark.parametrize(("stored", "action"), [(13.0, 0.5), (14.0, 1), (10.0, -1)])
def test_bc_has_a_finite_likelihood_also_for_an_action_on_a_bound(stored, action):
    assert loss_of(networks_of("bc"), step(action=(stored,))).losses[0] == near(surprise(action))


def test_critics_learn_scaled_rewards_and_report_values_in_the_rewards_unit():
    networks = networks_of("td3")
    online = networks.online
    online.heads["critics"].reward_scale.assign(4)
    loss = loss_of(networks, step(discount=0.0))
    assert (loss.losses[0], loss.metrics["q_mean"][0]) == (near(critics_loss(4)), near(0.5))
    assert online.agent.action_value(online, tf.ones([1, 1]), tf.constant([[14.0]])).numpy()[0] == near(1 / 4)
