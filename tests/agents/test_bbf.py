"""BBF's schedules, resets, augmentation and predictions, worked by hand."""

import dataclasses
import shutil
from collections import namedtuple

import numpy as np
import pytest
import tensorflow as tf

import hvd_rl
from hvd_rl.agents import Key, Networks
from hvd_rl.agents.q_learning import bbf
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.random_key import PortableKey
from tests.programs.one_batch import BATCH, TASK, UPDATES, batches_for, chunk_of, learner_of, strategy_of
from tests.support.agents import AGENTS
from tests.support.jobs import metrics_of, train
from tests.support.marks import slow


def config_of(*overrides):
    return hvd_rl.load_config("cartpole", ["agent.name=bbf", *overrides])


@pytest.mark.parametrize(
    ("update", "gamma", "n_step"),
    [
        (0, 0.97, 10),
        (5000, 1 - (0.03 * 0.003) ** 0.5, 5),  # the geometric means
        (10_000, 0.997, 3),
        (39_999, 0.997, 3),
        (120_000, 0.97, 10),
        (160_000, 0.997, 3),  # less than a period is left, so there was no reset
    ],
)
def test_returns_shorten_and_the_discount_rises_after_each_reset(update, gamma, n_step):
    agent = make_agent(hvd_rl.load_config("atari-bbf").agent)
    assert agent.return_schedule(update, 196_000) == (pytest.approx(gamma), n_step)


@pytest.mark.parametrize(("updates", "resets"), [(10, True), (11, False), (20, True), (30, False)])
def test_a_reset_renews_the_last_layers_and_moves_the_others_halfway(updates, resets):
    config = config_of("agent.reset_period_updates=10", "agent.hidden_units=[64,32]")
    agent = make_agent(config.agent)
    online = agent.network(TASK, 1)
    for weight in online.trainable_weights:
        weight.assign(tf.fill(weight.shape, 8.0))
    forgotten = []
    networks = Networks(
        online, online.twin(), config.agent, updates=tf.constant(updates, tf.int64), total_updates=39
    )
    agent.after_update(
        dataclasses.replace(networks, reset_optimizer=forgotten.extend), PortableKey(tf.ones(2, tf.int64))
    )
    weights, target = online.state_dict(), networks.target.state_dict()
    if not resets:
        assert all((weight.numpy() == 8).all() for weight in online.trainable_weights)
        return
    assert set(weights["torso/dense_0/bias"]) == set(weights["heads/transition/conv2d_0/bias"]) == {4}
    assert set(weights["heads/projection/dense_0/bias"]) == {0}
    kernel = weights["heads/projection/dense_0/kernel"]
    assert (kernel.min(), kernel.max()) == pytest.approx((-0.25, 0.25), abs=0.005)  # sqrt(6 / (64 + 32))
    assert abs(np.corrcoef(kernel.ravel(), target["heads/projection/dense_0/kernel"].ravel())[0, 1]) < 0.1
    names = [name for name, weight in online.named_weights.items() if id(weight) in map(id, forgotten)]
    assert {name.split("/")[1] for name in names} == {"projection", "predictor", "q"}


def test_augmentation_shifts_by_up_to_four_pixels_and_changes_brightness_by_up_to_a_tenth():
    images = np.zeros((400, 84, 84, 2), np.uint8)
    images[:, 40, 50] = 200
    result = bbf.augmented(
        {"screen": tf.constant(images), "speed": tf.ones((400, 84, 84))},
        Key(tf.ones(2, tf.int64), range(400), 400),
    )
    assert (result["speed"].numpy() == 1).all()
    screen = result["screen"].numpy()
    assert (screen[..., 0] == screen[..., 1]).all()
    samples, rows, columns = np.nonzero(screen[..., 0])
    assert samples.tolist() == list(range(400))
    assert (set(rows), set(columns)) == (set(range(36, 45)), set(range(46, 55)))
    assert (screen[screen > 0].min(), screen.max()) == (180, 220)


def test_the_prediction_loss_is_the_distance_of_unit_vectors_over_the_valid_steps():
    config = config_of("agent.hidden_units=[4,2]", "agent.prediction_steps=4")
    agent = make_agent(config.agent)
    online = agent.network(TASK, 1)
    target = online.twin()
    for layer, bias in [(online.heads["predictor"], [3, 4]), (target.heads["projection"], [0, 7])]:
        layer.set_weights([np.zeros_like(layer.get_weights()[0]), np.float32(bias)])
    batch = namedtuple("Batch", "future_observation future_action future_valid mask")(
        tf.ones((1, 4, 4)),
        tf.zeros((1, 4), tf.int32),
        tf.constant([[True, True, True, False]]),
        tf.ones((1, 3), bool),
    )
    loss = agent.prediction_loss(
        Networks(online, target, config.agent), tf.ones((1, 4)), batch, Key(tf.ones(2, tf.int64))
    )
    assert loss.numpy() == pytest.approx([3 / 4 * (0.6**2 + 0.2**2)])


@pytest.mark.parametrize(("masked", "eager"), [(False, True), slow(False, False), slow(True, False)])
def test_a_reset_clears_the_moments_of_the_renewed_weights_alone(masked, eager):
    config = config_of(
        f"agent.reset_period_updates={UPDATES}", "agent.hidden_units=[8,8]", f"train.eager={eager}"
    )
    learner, loop = learner_of(config, TASK, strategy_of(config, Ranks(), masked))
    loop.run(chunk_of(batches_for(learner.network.agent), range(BATCH)), UPDATES, False)
    state = learner.state_dict()
    assert state["optimizer_0/torso/dense_0/kernel/momentum"].any()
    assert state["optimizer_0/heads/transition/conv2d_0/kernel/velocity"].any()
    assert not state["optimizer_0/heads/projection/dense_0/kernel/velocity"].any()


@pytest.mark.slow
def test_a_copy_of_the_file_is_a_plug_in_that_learns_the_same(tmp_path):
    shutil.copy(bbf.__file__, tmp_path / "mine.py")
    preset, overrides = AGENTS["bbf"]
    settings = [*overrides, "train.env_steps=450", "agent.reset_period_updates=50", "train.eager=true"]
    built_in = train(tmp_path / "a", *settings, preset=preset)
    copied = train(tmp_path / "b", *settings, f"agent.name={tmp_path}/mine.py:BBF", preset=preset)
    assert copied["weights_sha256"] == built_in["weights_sha256"]


def test_it_refuses_a_recurrent_cell():
    with pytest.raises(hvd_rl.InputError, match="bbf has no recurrent form"):
        config_of("agent.memory=gru")


@pytest.mark.slow
def test_its_convolutions_are_not_left_to_xla_on_a_cpu(tmp_path):
    """Under XLA, an update takes over a hundred times as long as DQN's."""
    settings = [
        "train.env_steps=448",
        "train.warmup_env_steps=256",
        "train.round_env_steps=32",
        "actors.envs=4",
    ]
    settings += ["train.updates_per_env_step=1", "evaluation.episodes=0"]
    rates = {}
    for name in ("dqn", "bbf"):
        agent = [f"agent.name={name}", "agent.network=small_cnn", "agent.hidden_units=[128]"]
        train(tmp_path / name, *agent, *settings, preset="pong-cpu")
        rates[name] = metrics_of(tmp_path / name)[-1]["train/updates_per_second"]
    assert rates["dqn"] < 25 * rates["bbf"]
