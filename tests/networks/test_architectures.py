"""The layers of the larger networks: by hand, and in the long tests against PyTorch, if that is installed."""

import math

import numpy as np
import pytest
import tensorflow as tf

import hvd_rl
from hvd_rl.networks.pooling import AdaptiveMaxPool, MaxPool
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.spectral_norm import SpectralConv
from hvd_rl.networks.training_mode import TrainingMode, running_in
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.support.marks import slow
from tests.support.networks import agent_settings, network_of


def task_with(shape, dtype="uint8", actions=18):
    return TaskSpec(ObservationSpec((Field((), shape, dtype),)), ActionSpec(actions))


def with_gradient(function, images):
    """Returns the outputs, and the gradient of a sum that weighs each of them differently."""
    images = tf.constant(images, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = function(images)
        total = tf.reduce_sum(outputs * np.arange(np.prod(outputs.shape)).reshape(outputs.shape))
    return outputs.numpy(), tape.gradient(total, images).numpy()


def in_a_loss():
    return running_in(TrainingMode(Key(tf.zeros(2, tf.int64), range(1), 1), range(1), 1, tf.ones(1), None))


@pytest.mark.parametrize(("size", "stride", "shape"), [(3, 2, (8, 7)), (4, 4, (8, 9)), (3, 1, (4, 3))])
def test_pooling_by_slices_has_the_usual_values_and_gradient_even_with_ties(size, stride, shape, monkeypatch):
    images = np.random.default_rng(0).integers(-3, 0, (2, *shape, 3))
    usual = with_gradient(lambda inputs: tf.nn.max_pool2d(inputs, size, stride, "SAME"), images)
    monkeypatch.setattr("hvd_rl.networks.pooling.pools_by_slices", lambda: True)
    monkeypatch.setattr("keras.layers.MaxPooling2D.call", None)
    by_slices = with_gradient(lambda inputs: MaxPool(size, stride)(inputs, training=True), images)
    np.testing.assert_equal(by_slices, usual)


def test_adaptive_pooling_from_11_to_6_has_overlapping_windows():
    rising = np.arange(11.0).reshape(1, 11, 1, 1)
    assert AdaptiveMaxPool(6)(rising).numpy()[0, :, 0, 0].tolist() == [1, 3, 5, 7, 9, 10]
    assert AdaptiveMaxPool(6)(-rising).numpy()[0, :, 0, 0].tolist() == [0, -1, -3, -5, -7, -9]


def diagonal_conv():
    """Its kernel is diag(3, 4), and both vectors are (1, 1) / sqrt(2), which estimates 3.5."""
    conv = SpectralConv(2, 1, use_bias=False)
    conv.build((None, 1, 1, 2))
    conv.kernel.assign(np.diag([3.0, 4.0]).reshape(1, 1, 2, 2))
    for vector in (conv.input_vector, conv.filter_vector):
        vector.assign(np.full(2, math.sqrt(0.5)))
    return conv


def test_spectral_norm_iterates_once_in_a_loss_and_never_outside_one():
    conv, ones = diagonal_conv(), tf.ones((1, 1, 1, 2))
    assert conv(ones).numpy().ravel() == pytest.approx([3 / 3.5, 4 / 3.5])
    with in_a_loss():
        first, second = (conv(ones, training=True).numpy().ravel() for _ in range(2))
    # The filters' vector becomes (3, 4) / 5, which the kernel takes to (9, 16) / 5.
    assert first == pytest.approx(np.array([3, 4]) / (math.hypot(9, 16) / 5))
    assert second.tolist() == first.tolist()


def test_spectral_norm_has_no_gradient_along_the_kernel_itself():
    conv = diagonal_conv()
    with tf.GradientTape() as tape:
        output = conv(tf.ones((1, 1, 1, 2)))[0, 0, 0, 0]
    gradient = tape.gradient(output, conv.kernel.value).numpy().reshape(2, 2)
    assert gradient == pytest.approx(np.array([[1, 0], [1, 0]]) / 3.5 - 3 / 3.5**2 * 0.5)


@pytest.mark.slow
def test_spectral_norm_follows_pytorch_through_three_steps():
    torch = pytest.importorskip("torch")
    generator = np.random.default_rng(0)
    images = generator.normal(size=(2, 5, 5, 3)).astype(np.float32)
    ours = SpectralConv(4, 3, padding="same", use_bias=False)
    ours.build(images.shape)
    theirs = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Conv2d(3, 4, 3, padding=1, bias=False))
    kernel, (norm,) = theirs.parametrizations.weight.original, theirs.parametrizations.weight
    ours.kernel.assign(kernel.detach().numpy().transpose(2, 3, 1, 0))
    ours.input_vector.assign(norm._v.numpy().reshape(3, 3, 3).transpose(1, 2, 0).ravel())
    for _ in range(3):
        expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        (expected_gradient,) = torch.autograd.grad(expected.square().mean(), kernel)
        with in_a_loss(), tf.GradientTape() as tape:
            outputs = ours(images, training=True)
            loss = tf.reduce_mean(tf.square(outputs))
        gradient = tape.gradient(loss, ours.kernel.value)
        np.testing.assert_allclose(outputs, expected.detach(), atol=1e-5)
        np.testing.assert_allclose(gradient, expected_gradient.permute(2, 3, 1, 0), atol=1e-5)
        ours.kernel.assign_sub(gradient)
        kernel.data -= expected_gradient


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(11, 11), (27, 20), (2, 7)])
def test_adaptive_pooling_equals_pytorchs_even_with_ties(shape):
    torch = pytest.importorskip("torch")
    images = np.random.default_rng(0).integers(3, size=(2, *shape, 3))
    inputs = torch.tensor(images, dtype=torch.float32, requires_grad=True)
    expected = torch.nn.functional.adaptive_max_pool2d(inputs.permute(0, 3, 1, 2), 6).permute(0, 2, 3, 1)
    expected.backward(torch.arange(expected.numel()).reshape(expected.shape))
    np.testing.assert_equal(
        with_gradient(AdaptiveMaxPool(6), images), (expected.detach().numpy(), inputs.grad.numpy())
    )


def conv(size, inputs, filters):
    return (size * size * inputs + 1) * filters


def dense(inputs, units):
    return (inputs + 1) * units


def residual(*widths):
    return sum(
        conv(3, before, width) + 4 * conv(3, width, width)
        for before, width in zip((4, *widths), widths, strict=False)
    )


# From each paper's layers, for 18 actions. A LayerNorm has two weights a channel, and so has a noisy layer.
BTR_STREAMS = 2 * dense(6 * 6 * 64, 512) + dense(512, 18 + 1)
PUBLISHED = {
    "atari-btr": residual(32, 64, 64) + dense(64, 6 * 6 * 64) + 2 * BTR_STREAMS,
    "atari-pqn": conv(8, 4, 32)
    + conv(4, 32, 64)
    + conv(3, 64, 64)
    + dense(7 * 7 * 64, 512)
    + dense(512, 18)
    + 2 * (32 + 64 + 64 + 512),
    "atari-hadamax": 2 * (conv(8, 4, 32) + conv(4, 32, 64) + conv(3, 64, 64) + 2 * (32 + 64 + 64))
    + dense(7744, 512)
    + 2 * 512
    + dense(512, 18),
    "atari-bbf": residual(64, 128, 128)
    + dense(11 * 11 * 128, 2048)
    + dense(2048, (18 + 1) * 51)
    + dense(2048, 2048)
    + conv(3, 128 + 18, 128)
    + conv(3, 128, 128),
}


@pytest.mark.parametrize("preset", ["atari-btr", "atari-pqn", "atari-hadamax", slow("atari-bbf")])
def test_a_presets_network_has_the_published_number_of_weights(preset):
    network = network_of(hvd_rl.load_config(preset).agent, task_with((84, 84)), 4)
    assert sum(math.prod(weight.shape) for weight in network.trainable_weights) == PUBLISHED[preset]


def test_a_hadamax_block_multiplies_two_normalised_convolutions():
    network = network_of(
        agent_settings(network="hadamax", hidden_units=[]), task_with((4, 4, 1), actions=2), 1
    )
    weights = {name: np.zeros_like(array) for name, array in network.state_dict().items()}
    # With zero kernels and gains, a LayerNorm gives its shift.
    weights["torso/layer_normalization_4/beta"] += 1
    weights["torso/layer_normalization_5/beta"] += 2
    network.load_state_dict(weights, "test")
    features = network.features(np.zeros((2, 4, 4, 1), np.uint8)).numpy()
    assert features == pytest.approx(np.full((2, 64), 0.841192 * 1.954598), rel=1e-5)  # GELU of 1 and of 2


@pytest.mark.parametrize(("shape", "name"), [((84, 84), "btr"), ((10, 10, 4), "minatar"), ((5,), "mlp")])
def test_naming_btr_chooses_its_network_only_for_large_images(shape, name):
    from hvd_rl.networks.torsos import network_name

    settings = hvd_rl.load_config("atari", ["agent.name=btr"]).agent
    assert network_name(settings, task_with(shape).observation) == name
