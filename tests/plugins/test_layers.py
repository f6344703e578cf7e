"""The user's layers, losses and optimizers do what Keras' manual says of them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.learner.optimizers import build_optimizer
from hvd_rl.replay.returns import Sequences
from hvd_rl.specs.spaces import ActionSpec, TaskSpec
from tests.programs.one_batch import TASK, batches
from tests.programs.own_batch import learn, learner_with, own
from tests.support.jobs import SUPPORT
from tests.support.networks import agent_settings, arrays_of, network_of, set_arrays

BATCHES = batches(replay_free=False)
X, REWARD = BATCHES["observation"][0][0, :, 0], BATCHES["reward"][0]  # of the first update
NO_LOSS, SHOWN = own("loss", "no_loss"), own("loss", "shown_features")


@pytest.mark.parametrize(
    ("network", "shared", "weights"),
    [
        ("mlp", None, 9155),
        ("identity", None, 9155),
        ("identity", True, 4675),
        ("dense", False, 9155 + 2 * (40 + 256)),
    ],
)
def test_a_key_says_whether_actor_and_critic_share_a_torso(network, shared, weights):
    name = network if network == "mlp" else f"{SUPPORT / 'own_code.py'}:{network}"
    settings = agent_settings(name="ppo", network=name, hidden_units=[64, 64], shared_torso=shared)
    trained = network_of(settings, TaskSpec(TASK.observation, ActionSpec(2)), 1).trainable_weights
    assert sum(np.prod(weight.shape) for weight in trained) == weights


def test_a_kernels_regulariser_shrinks_it_by_its_gradient():
    learner = learner_with(*own("network", "dense", l2=2), *NO_LOSS)
    kernel = arrays_of(learner.network)[0]
    assert learn(learner)["regularization"] == pytest.approx(2 * np.sum(kernel**2))
    assert arrays_of(learner.network)[0] == pytest.approx(kernel * (1 - 0.1 * 2 * 2))


def test_an_activity_regulariser_is_a_mean_over_the_batch():
    learner = learner_with(*own("network", "dense", activity=3), *NO_LOSS)
    outputs = X @ arrays_of(learner.network)[0]
    assert learn(learner)["loss"] == pytest.approx(3 * np.mean(np.sum(outputs**2, 1)), rel=1e-5)


@pytest.mark.parametrize(
    ("layer", "square"),
    [({"name": "GaussianNoise", "stddev": 0.9}, 1.81), ({"name": "Dropout", "rate": 0.5}, 2)],
)
def test_noise_is_in_the_online_network_while_it_learns_and_nowhere_else(layer, square):
    learner = learner_with(*own("network", "one_layer", **layer), *SHOWN)
    first, second = learn(learner, 3), learn(learner, 3)
    assert first["square"] != second["square"]
    assert (first["square"] + second["square"]) / 2 == pytest.approx(square, rel=0.25)
    assert first["target_square"] == pytest.approx(np.mean(BATCHES["observation"][0] ** 2))
    assert learner.network.features(X).numpy() == pytest.approx(X)


def test_image_augmentation_is_off_while_acting_though_keras_defaults_to_on():
    network = learner_with(*own("network", "augmented_image")).network
    assert np.array_equal(network(X).q, network(X).q)


@pytest.mark.parametrize(
    "network",
    [
        own("network", "one_layer", name="BatchNormalization", momentum=0.5),
        own("network", "frozen_then_normalized"),
    ],
)
def test_batch_normalization_uses_the_batch_and_hands_its_averages_to_the_target(network):
    learner = learner_with(*network, *SHOWN, "agent.target_period_updates=1", "agent.target_step=0.1")
    metrics = learn(learner)
    assert (metrics["mean"], metrics["square"]) == pytest.approx((0, 1), abs=2e-3)
    expected = (X - X.mean(0) / 2) / np.sqrt((1 + X.var(0)) / 2 + 1e-3)
    for network in (learner.network, learner.target):
        assert network.features(X).numpy() == pytest.approx(expected, abs=1e-5)


def test_batch_normalization_has_the_gradient_of_keras_own():
    learner = learner_with(
        *own("network", "one_layer", name="BatchNormalization"), *own("loss", "centred", job_wide=True)
    )
    gamma, _, _, _, kernel, bias = arrays_of(learner.network)
    plain = keras.layers.BatchNormalization()
    with tf.GradientTape() as tape:
        q = (plain(X, training=True) @ kernel + bias)[:, 0]
        loss = tf.reduce_mean(tf.square(q - tf.reduce_mean(q) - BATCHES["discount"][0]))
    learn(learner)
    assert arrays_of(learner.network)[0] == pytest.approx(
        gamma - 0.1 * tape.gradient(loss, plain.gamma), abs=1e-6
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_spectral_normalization_brings_the_top_singular_value_to_one(precision):
    learner = learner_with(*own("network", "spectral"), *NO_LOSS, f"agent.precision={precision}")
    (kernel,) = [weight for weight in learner.network.weights if weight.shape == (4, 8)]
    before = kernel.numpy()
    for _ in range(5):
        learn(learner, 3)
    assert kernel.numpy() == pytest.approx(before / np.linalg.norm(before, 2), rel=1e-3)


def test_a_loss_owns_weights_that_are_trained_and_restored():
    learner = learner_with(*own("loss", "Regression", l2=0.5))
    assert learn(learner)["regularization"] == pytest.approx(2)
    gradient = X.T @ (X.sum(1) - REWARD) / len(X) + 1
    assert learner.state_dict()["loss/dense_0/kernel"][:, 0] == pytest.approx(1 - 0.1 * gradient, abs=1e-5)
    resumed = learner_with(*own("loss", "Regression", l2=0.5))
    resumed.load_state_dict(learner.state_dict(), "checkpoint")
    assert learn(resumed) == learn(learner)


def test_the_layers_of_a_loss_are_in_training_mode():
    assert learn(learner_with(*own("loss", "Regression", rate=0.75)), 3)["dropped"] == pytest.approx(
        0.75, abs=0.1
    )


def test_the_layers_of_an_agents_head_are_in_training_mode_only_in_the_online_network():
    learner = learner_with(*own("name", "NormalizedHead"), "agent.target_period_updates=100")
    assert learn(learner)["regularization"] == pytest.approx(0.5 * 4 * 3)
    assert learner.network.heads["q"].layers[0].moving_mean.numpy() == pytest.approx(X.mean(0) / 2, abs=1e-6)
    assert learner.target(X).q.numpy()[:, 0] == pytest.approx(X.sum(1) / np.sqrt(1.001), abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        (own("loss", "taught", frozen=False), "subclass of keras.layers.Layer"),
        (own("network", "hidden_weights"), "add_weight"),
    ],
)
@pytest.mark.parametrize("eager", [True, False])
def test_weights_that_nothing_would_train_are_refused(overrides, cure, eager):
    with pytest.raises(InputError, match=f"nothing would train or save.*{cure}"):
        learn(learner_with(*overrides, f"train.eager={eager}"))


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(
    "loss", [own("loss", "taught", frozen=True), own("loss", "taught_through_a_function")]
)
def test_a_loss_may_use_a_frozen_model(loss, eager):
    learner = learner_with(*loss, "optimizer.learning_rate=0.01", f"train.eager={eager}")
    assert learn(learner)["loss"] > learn(learner)["loss"]
    assert not tf.config.functions_run_eagerly()


def test_the_seed_fixes_the_draws_of_keras_random_that_name_no_generator():
    first, second = (learner_with(*own("loss", "noisy_q")) for _ in range(2))
    assert first.review_user_code(Ranks()) == []
    assert learn(first, 2) == learn(second, 2)


def test_draws_from_a_generator_that_no_layer_holds_get_the_warning_about_the_seed():
    (warning,) = learner_with(*own("loss", "noisy_q", loose_seeds=True)).review_user_code(Ranks())
    assert "the seed will not fix the weights" in warning


def test_training_leaves_keras_generators_as_they_were():
    learner = learner_with(*own("network", "usual_layers"), *own("loss", "noisy_q"))
    learn(learner)
    assert keras.random.SeedGenerator.next.__module__.startswith("keras.")
    assert float(keras.random.normal(())) != float(keras.random.normal(()))


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (own("network", "with_extra"), "nothing reads the output guess"),
        (
            [*own("network", "dense"), *own("name", "NormalizedHead", only_head=True)],
            "no objective trains 40 of",
        ),
    ],
)
def test_layers_that_no_loss_reaches_get_a_warning(overrides, warning):
    (text,) = learner_with(*overrides).review_user_code(None)
    assert warning in text


@pytest.mark.parametrize(
    ("key", "code"),
    [("network", "dense"), ("loss", "no_loss"), ("loss", "Regression"), ("name", "NormalizedHead")],
)
def test_a_mistyped_keyword_argument_is_refused(key, code):
    with pytest.raises(InputError, match="unexpected keyword argument 'widht'"):
        learn(learner_with(*own(key, code, widht=3)))


@pytest.mark.parametrize(
    ("name", "kwargs", "after"),
    [
        ("adamw", {"weight_decay": 0.5}, (4 * 0.95 - 0.1) * 0.95 - 0.1),
        ("sgd", {"momentum": 0.5}, 4 - 0.1 * 2 - 0.1 * 3),
        ("Lion", {}, 4 - 2 * 0.1),
    ],
)
def test_two_steps_of_a_keras_optimizer_with_its_arguments(name, kwargs, after):
    optimizer = build_optimizer(OptimizerSettings(name=name, kwargs=kwargs, learning_rate=0.1), 10)
    weight = keras.Variable(4.0)
    for _ in range(2):
        optimizer.apply([keras.ops.array(2.0)], [weight])
    assert float(weight) == pytest.approx(after, abs=1e-4)


def test_ppo_reports_its_policy_loss_and_the_share_of_clipped_ratios():
    learner = learner_with(preset="cartpole-ppo")
    uniform_policy = [np.zeros_like(array) for array in arrays_of(learner.network)]
    set_arrays(learner.network, uniform_policy)
    batch = batches(replay_free=True)
    metrics = learn(learner)
    ratio, advantage = 1 / 3 / np.exp(batch["log_prob"][0]), batch["advantage"][0]
    assert 0 < metrics["clip_fraction"] == np.mean(np.abs(ratio - 1) > 0.2) < 1
    surrogate = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    assert metrics["policy_loss"] == pytest.approx(-surrogate.mean(), abs=1e-5)


def test_ppo_reports_how_much_of_the_returns_variance_its_values_explain():
    agent = learner_with(preset="cartpole-ppo").network.agent
    zeros = np.zeros((1, 2))
    steps = Sequences(np.array([[0.0, 4.0]]), zeros, zeros > 0, np.array([[1.0, 3.0]]), zeros)
    agent.targets(steps, {}, Ranks())
    assert agent.round_metrics == {"explained_variance": pytest.approx(1 - 1 / 4)}
