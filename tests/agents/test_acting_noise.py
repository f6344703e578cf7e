import numpy as np
import pytest
from scipy import stats

from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.networks.heads.dense import HeadDense
from hvd_rl.networks.random_key import Key

tf = import_tensorflow()


def key_at(*steps):
    return Key(tf.constant([7, 0], tf.int64), _env_steps=tf.constant(steps, tf.int64))


def test_each_env_draws_normal_noise_of_its_own_from_its_step_alone():
    noise = key_at(4, 5, 6).noise(20_000).numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    other_layer = key_at(4).fold("next").noise(20_000).numpy()
    assert np.corrcoef([*noise, *other_layer, np.roll(noise[0], 1)]) == pytest.approx(np.eye(5), abs=0.03)
    compiled = tf.function(lambda: key_at(9, 5).noise(20_000), jit_compile=True)()
    assert compiled[1].numpy() == pytest.approx(noise[1], abs=1e-5)


def test_a_noisy_layer_gives_each_env_the_output_of_its_own_kernel():
    layer, key = HeadDense(3, 2, noisy=True), key_at(0, 1)
    inputs = np.arange(12, dtype=np.float32).reshape(4, 3)  # two rows for each env
    noise = np.repeat(key.noise(5), 2, axis=0)
    before, after = np.split(np.sign(noise) * np.sqrt(np.abs(noise)), [3], axis=1)
    kernel, bias, kernel_spread, bias_spread = layer.get_weights()
    kernels = kernel + kernel_spread * before[:, :, None] * after[:, None]
    expected = np.einsum("bi,bio->bo", inputs, kernels) + bias + bias_spread * after
    assert layer.apply(tf.constant(inputs), key).numpy() == pytest.approx(expected, abs=1e-5, rel=1e-5)
