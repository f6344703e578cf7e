import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.actors.policy_inputs import PolicyInputs
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.learner.optimizers import build_optimizer
from hvd_rl.networks.acting.policy import ActingPolicy
from hvd_rl.networks.layers import PatchConv
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.support.networks import agent_settings, arrays_of, network_of, set_arrays


def task_of(shape, dtype="uint8", actions=6):
    return TaskSpec(ObservationSpec((Field((), shape, dtype),)), ActionSpec(actions))


@pytest.mark.parametrize(
    ("task", "frames", "name", "weights"),
    [
        (task_of((84, 84)), 4, "nature", 8224 + 32832 + 36928 + 3137 * 512 + 513 * 6),
        (task_of((10, 10, 4), "bool"), 1, "minatar", 37 * 16 + 1025 * 128 + 129 * 6),
        (task_of((4,), "float32"), 1, "mlp", 5 * 256 + 257 * 256 + 257 * 6),
    ],
)
def test_the_network_follows_from_the_space(task, frames, name, weights):
    network = network_of(agent_settings(), task, frames)
    assert (network.name, sum(np.prod(weight.shape) for weight in network.trainable_weights)) == (
        name,
        weights,
    )


@pytest.mark.parametrize("name", ["small_cnn", "impala"])
def test_bfloat16_keeps_float32_weights_and_nearly_the_same_values(name):
    frames = np.random.default_rng(0).integers(0, 256, (2, 42, 42, 2), np.uint8)
    exact, rough = (
        network_of(agent_settings(network=name, precision=precision), task_of((42, 42)), 2)
        for precision in ("float32", "bfloat16")
    )
    assert {array.dtype for array in arrays_of(rough)} == {np.dtype("float32")}
    assert 0 < np.abs(rough(frames).q - exact(frames).q).max() < 0.02


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 3), (4, 2)])
def test_the_patch_convolution_is_a_convolution(size, stride):
    image, layer = np.random.default_rng(0).normal(size=(2, 8, 11, 3)).astype("f"), PatchConv(4, size, stride)
    assert layer(image).numpy() == pytest.approx(
        tf.nn.conv2d(image, layer.kernel, stride, "VALID").numpy(), abs=1e-5
    )


def test_a_standardised_image_loses_each_pixels_mean_and_has_one_scale():
    (layer,) = network_of(agent_settings(network="mlp", standardize=True), task_of((2, 2)), 1).standardizers
    layer.set_statistics(np.array([[10.0, 20], [30, 40]]), np.array([[0.0, 0], [6, 8]]))  # 5 over all
    frame = np.array([[[15, 20], [20, 255]]], "f") / 255
    assert layer(frame).numpy()[0] == pytest.approx(np.array([[1, 0], [-2, 10]]), abs=1e-5)


@pytest.mark.parametrize("epsilon", [0, 1])
def test_an_illegal_action_with_a_huge_value_is_never_taken(epsilon):
    network = network_of(agent_settings(hidden_units=[], fit_units=False), task_of((1,), "float32", 3), 1)
    set_arrays(network, [np.zeros((1, 3), "f"), np.array([1, 1e9, 2], "f")])
    draws = np.linspace(0, 1, 100, dtype="f")[:, None].repeat(2, 1)
    mask, rates = np.tile([True, False, True], (100, 1)), np.full(100, epsilon, "f")
    latest = PolicyInputs(100, network.task, 1)
    latest.mask = mask
    actions = ActingPolicy(network, "/CPU:0", explore=True, seed=0)(latest, draws, rates, None).action
    assert np.bincount(actions, minlength=3).tolist() == ([50, 0, 50] if epsilon else [0, 0, 100])


@pytest.mark.parametrize(
    ("name", "scale"), [("rmsprop", math.sqrt(0.19 + 0.01)), ("rmsprop_torch", math.sqrt(0.19) + 0.01)]
)
def test_centred_rmsprop_has_its_epsilon_where_its_source_does(name, scale):
    variable = keras.Variable(0.0)  # a gradient of 2 leaves a variance of 0.05 * 4 - 0.1 ** 2
    optimizer = build_optimizer(OptimizerSettings(name=name, learning_rate=1, epsilon=0.01), 10)
    optimizer.apply([tf.constant(2.0)], [variable])
    assert float(variable) == pytest.approx(-2 / scale)


@pytest.mark.parametrize(
    ("schedule", "rate"), [("constant", 1), ("linear", 0.8), ("cosine", 0.2 + 0.8 * 0.853553)]
)
def test_the_learning_rate_a_quarter_of_the_way_through(schedule, rate):
    optimizer = build_optimizer(
        OptimizerSettings(learning_rate=1, final_learning_rate=0.2, schedule=schedule), 100
    )
    optimizer.iterations.assign(25)
    assert float(optimizer.learning_rate) == pytest.approx(rate, abs=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return SHARED(x)", "reuses its layers"),
        ("return keras.Sequential()", "returned a Sequential"),
        ("return 1 / 0", r"ZeroDivisionError.*net.py, line 4"),
    ],
)
def test_a_plug_in_network_that_would_mislead_is_refused(tmp_path, body, message):
    (tmp_path / "net.py").write_text(
        f"import keras\nSHARED = keras.layers.Dense(2)\ndef build(x):\n    {body}\n"
    )
    with pytest.raises(InputError, match=message):
        network_of(agent_settings(network=f"{tmp_path}/net.py:build"), task_of((4,), "float32"), 1).twin()


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"), [("float64", 5_412_345.1, 0.1), ("int64", 1_700_000_003, 2)]
)
def test_a_feature_is_centred_before_float32_drops_its_digits(dtype, mean, deviation):
    network = network_of(agent_settings(hidden_units=[]), task_of((1,), dtype), 1)
    network.standardizers[0].set_statistics(np.array([mean], float), np.array([deviation], float))
    observations = tf.constant([[mean - deviation], [mean + 2 * deviation]], dtype)
    assert network.features(observations).numpy()[:, 0] == pytest.approx([-1, 2], abs=1e-4)
