"""Each loss on one sample, worked by hand. Observation 0 is the present and 1 the next."""

import math
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import hvd_rl
from hvd_rl.agents.agent import Networks
from hvd_rl.agents.registry import make_agent
from hvd_rl.networks.heads.q_head import QHead
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch, RolloutBatch
from hvd_rl.specs.spaces import ActionSpec
from tests.support.networks import agent_settings

KEY = Key(tf.constant([1, 2], tf.int64), range(1), 1)
LOG2, LOG3 = math.log(2), math.log(3)


class Table:
    """A network that looks its outputs up."""

    def __init__(self, settings, values, action):
        self.settings, self.values, self.task = settings, values, SimpleNamespace(action=action)
        self.heads = {}

    def __call__(self, observation, key=None):
        return self.values[observation]

    def in_reward_unit(self, values):
        return values

    as_return = in_reward_unit


def outputs(**fields):
    return Values(**{name: tf.constant([value], tf.float32) for name, value in fields.items()})


def scalar(q, **more):
    return outputs(q=q, atoms=[[value] for value in q], **more)


def whole_loss(agent, online, target, batch, action=None, **settings):
    settings, action = agent_settings(**{"name": agent} | settings), action or ActionSpec(2)
    networks = Networks(Table(settings, online, action), Table(settings, target, action), settings)
    return make_agent(settings).loss(networks, batch, KEY)


def loss_of(*arguments, **settings):
    return float(whole_loss(*arguments, **settings).losses[0])


def step(reward=1.0, discount=0.5, mask=(True, True), next_mask=(True, True)):
    return Batch(
        0, *map(tf.constant, ([0], [reward], [discount])), 1, tf.constant([mask]), tf.constant([next_mask])
    )


def q_loss(online, target, batch=None, **settings):
    return loss_of("dqn", online, target, batch or step(), **{"huber_delta": None} | settings)


ONLINE, TARGET = [scalar([3, 50]), scalar([1, 9])], [scalar([60, 70]), scalar([8, 2])]


def test_dqn_bootstraps_from_the_best_target_value():
    assert q_loss(ONLINE, TARGET) == pytest.approx(0.5 * (1 + 0.5 * 8 - 3) ** 2)


def test_huber_counts_large_errors_linearly():
    assert q_loss(ONLINE, TARGET, huber_delta=1) == pytest.approx(1.5)


def test_double_q_scores_the_online_choice_with_the_target_network():
    assert q_loss(ONLINE, TARGET, double=True) == pytest.approx(0.5 * (1 + 0.5 * 2 - 3) ** 2)


@pytest.mark.parametrize("settings", [{}, {"double": True}])
def test_an_illegal_action_with_a_huge_value_is_not_bootstrapped_from(settings):
    networks = [ONLINE[0], scalar([1e9, 2])]
    assert q_loss(networks, networks, step(next_mask=(False, True)), **settings) == pytest.approx(0.5)


@pytest.mark.parametrize("settings", [{}, {"munchausen_scale": 0.9, "munchausen_temperature": 1e-3}])
def test_a_terminal_step_with_no_legal_action_gives_only_its_reward(settings):
    batch = step(discount=0.0, next_mask=(False, False))
    assert q_loss(ONLINE, [scalar([5, 0]), TARGET[1]], batch, **settings) == pytest.approx(2)


def test_c51_splits_each_moved_atom_between_its_neighbours():
    # Support 0, 1, 2. Masses 1/2, 1/4, 1/4 move to 1.25, 1.75, 2.25: 7/16 lands on atom 1 and 9/16 on atom 2.
    online = [outputs(q=[0, 0], atoms=[[0, LOG2, math.log(5)], [9, 0, 0]])._replace(support=tf.range(3.0))]
    target = [None, outputs(q=[0.1, 0.75], atoms=[[9, 0, 0], [LOG2, 0, 0]])]
    loss = q_loss(online, target, step(reward=1.25), head="categorical", atoms=3, value_min=0, value_max=2)
    assert loss == pytest.approx(-7 / 16 * math.log(2 / 8) - 9 / 16 * math.log(5 / 8))


@pytest.mark.parametrize(
    ("head", "fractions", "delta", "expected"),
    [
        # Quantiles 0 and 4 against targets 2 and 3: errors 2, 3 and -2, -1.
        ("quantile", [0.25, 0.75], None, 0.25 * 2.5 + 0.25 * 1.5),
        ("quantile", [0.25, 0.75], 1, 0.25 * 2.0 + 0.25 * 1.0),
        ("implicit", [0.1, 0.6], 1, 0.1 * 2.0 + 0.4 * 1.0),
    ],
)
def test_quantile_regression_tilts_each_error_by_its_fraction(head, fractions, delta, expected):
    online = [outputs(q=[2, 9], atoms=[[0, 4], [9, 9]], fractions=fractions)]
    target = [None, outputs(q=[-1, 3], atoms=[[-9, 7], [2, 4]])]
    assert q_loss(online, target, head=head, huber_delta=delta) == pytest.approx(expected)


def test_rem_trains_one_convex_mixture_shared_by_both_networks_and_acts_on_the_mean():
    head = QHead(agent_settings(head="ensemble", atoms=2), [1], 2)
    head.weights[0].assign([[0, 1, 10, 20]])
    head.weights[1].assign([0, 0, 0, 0])
    online, target = (head(tf.ones((1, 1)), KEY.fold(name)).q.numpy()[0] for name in ("online", "target"))
    assert 0 < online[0] < 1
    assert online[1] == pytest.approx(10 + 10 * online[0])
    assert (online == target).all()
    assert head(tf.ones((1, 1)), None).q.numpy()[0] == pytest.approx([0.5, 15])


def test_dueling_adds_centred_advantages_to_the_value():
    head = QHead(agent_settings(dueling=True), [1], 2)
    for weight, value in zip(head.weights, [[[1, 5]], [0, 0], [[10]], [0]], strict=True):
        weight.assign(value)
    assert head(tf.ones((1, 1)), None).q.numpy()[0] == pytest.approx([8, 12])


def test_munchausen_adds_the_log_policy_and_bootstraps_from_the_soft_maximum():
    target = [scalar([0, 0.5 * LOG3]), scalar([0.5 * LOG2, 0.5 * LOG3])]  # policies 1:3 and 2:3
    wanted = 1 + 0.9 * 0.5 * math.log(1 / 4) + 0.5 * 0.5 * math.log(5)
    loss = q_loss(ONLINE, target, munchausen_scale=0.9, munchausen_temperature=0.5)
    assert loss == pytest.approx(0.5 * (wanted - 3) ** 2)


def test_cql_adds_the_gap_to_the_soft_maximum_of_legal_actions():
    online = [scalar([5, 5 + LOG3])]
    assert q_loss(online, TARGET, cql_weight=2) == pytest.approx(2 * math.log(4))
    assert q_loss(online, TARGET, step(mask=(True, False)), cql_weight=2) == pytest.approx(0)


def test_bcq_bootstraps_only_from_actions_that_the_log_might_take():
    online = [scalar([3, 50], policy=[0, LOG3]), scalar([1, 9], policy=[math.log(4), 0])]
    imitation = math.log(4) + 0.01 * LOG3**2 / 2
    assert q_loss(online, TARGET, name="bcq", double=True) == pytest.approx(2 + imitation)
    assert q_loss(online, TARGET, name="bcq", double=True, bcq_threshold=0.2) == pytest.approx(
        0.5 + imitation
    )


def test_behaviour_cloning_is_the_cross_entropy():
    assert loss_of("bc", [outputs(policy=[0, LOG3])], [], step()) == pytest.approx(math.log(4))


def rollout(advantage, action=0, acted=0.25):
    columns = [action], [[True, True]], [math.log(acted)], [3.0], [advantage]
    return RolloutBatch(0, *map(tf.constant, columns))


def test_pqn_regresses_the_taken_action_to_its_return():
    assert loss_of("pqn", [scalar([1, 50])], [], rollout(0.0), huber_delta=None) == pytest.approx(2)


@pytest.mark.parametrize(
    ("agent", "advantage", "gain"),
    [("ppo", 2.0, 1.2 * 2), ("ppo", -2.0, 2 * -2), ("impala", 2.0, -LOG2 * 2)],
)
def test_policy_gradient_losses_with_a_probability_that_has_doubled(agent, advantage, gain):
    loss = loss_of(agent, [outputs(policy=[0, 0], state_value=1)], [], rollout(advantage), entropy_weight=0.1)
    assert loss == pytest.approx(0.5 * 2 - gain - 0.1 * LOG2)


def test_a_gaussian_policy_scores_an_action_by_its_density():
    online, box = [outputs(policy=[1, LOG2], state_value=3)], ActionSpec(1, low=(-9,), high=(9,))
    loss = loss_of("impala", online, [], rollout(1.0, action=[5.0]), box, entropy_weight=0)
    assert loss == pytest.approx(2 + LOG2 + 0.5 * np.log(2 * np.pi))


def test_btr_takes_its_bonus_from_the_online_network_and_its_priority_from_the_errors():
    # The online policy is uniform, and the target's would be certain. The next state's is certain of 2 and 6.
    online = [outputs(q=[2, 2], atoms=[[0, 4], [2, 2]], fractions=[0.25, 0.75])]
    target = [scalar([90, 0]), outputs(q=[-90, 4], atoms=[[-90, -90], [2, 6]])]
    settings = {"head": "implicit", "huber_delta": None, "munchausen_scale": 1, "munchausen_temperature": 1}
    loss = whole_loss("btr", online, target, step(reward=1 + LOG2), **settings)
    # The bonus of -log 2 leaves targets of 2 and 4, so the errors are 2, 4 and -2, 0.
    assert float(loss.losses[0]) == pytest.approx(0.25 * 3 + 0.25 * 1)
    assert float(loss.priorities[0]) == pytest.approx(3 + 1)


@pytest.mark.parametrize(("reward", "centre", "above_range"), [(0.25, 1.25, 0), (50.0, 2, 1)])
def test_hl_gauss_is_the_cross_entropy_to_a_gaussian_around_the_clipped_target(reward, centre, above_range):
    # The range is 0 to 2. With two spare bins on each side, the bins' centres are -2 to 4.
    predicted = np.arange(1, 8) / 28
    online = [outputs(q=[0.5, 0], atoms=[np.log(predicted), np.zeros(7)])._replace(support=tf.range(-2.0, 5))]
    loss = whole_loss("dqn", online, [None, scalar([-1, 2])], step(reward), head="hl_gauss", atoms=7)
    masses = np.diff([NormalDist(centre, 0.75).cdf(edge - 2.5) for edge in range(8)])
    assert float(loss.losses[0]) == pytest.approx(-masses @ np.log(predicted) / masses.sum(), rel=1e-5)
    assert float(loss.priorities[0]) == pytest.approx(centre - 0.5)
    assert (float(loss.metrics["below_range"][0]), float(loss.metrics["above_range"][0])) == (0, above_range)


def test_hl_gauss_has_two_spare_bins_beyond_each_end_of_its_range():
    head = QHead(agent_settings(head="hl_gauss", atoms=7, value_min=0, value_max=2), [1], 1)
    assert head(tf.zeros((1, 1)), None).support.numpy() == pytest.approx(np.arange(-2, 5), abs=1e-6)


def test_btrs_epsilon_decays_exponentially_and_is_zero_in_the_second_half():
    config = hvd_rl.load_config("atari-btr")
    epsilon = make_agent(config.agent).epsilon(
        config, np.array([0, 200_000, 2_200_000, 24_999_999, 25_000_000])
    )
    assert epsilon == pytest.approx([1, 1, 0.01 + 0.99 / math.e, 0.01, 0], abs=1e-5)
