"""The norm by which GPUs without determinism clip."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.learner.norms import order_free_norm
from hvd_rl.learner.optimizers import Optimizer
from hvd_rl.learner.update import _clip_and_apply


@pytest.mark.parametrize("scale", [0, 1e-25, 1e-3, 1, 1e15])
def test_it_is_the_global_norm_at_any_scale(scale):
    gradients = [tf.constant([[3.0, 0.0], [0.0, -4.0]]) * scale, tf.constant([12.0]) * scale]
    assert float(order_free_norm(gradients)) == pytest.approx(13 * scale, rel=1e-6, abs=0)


def test_millions_of_equally_large_entries_do_not_overflow():
    assert float(order_free_norm([tf.ones(2047**2)])) == pytest.approx(2047, rel=1e-6)


@pytest.mark.parametrize("xla", [False, True])
def test_replicas_that_add_in_other_orders_take_the_same_step(xla):
    """Shuffling the gradient stands for another kernel, since that changes only the order of addition."""
    random = np.random.default_rng(0)
    gradient = random.standard_t(3, 50_000).astype(np.float32)

    def distinct_steps(kernels_may_differ):
        weight = keras.Variable(np.zeros_like(gradient))
        optimizer = Optimizer(keras.optimizers.SGD(1.0), [weight])
        step = tf.function(
            lambda shuffled: _clip_and_apply(
                optimizer, [shuffled], 1.0, kernels_may_differ=kernels_may_differ
            ),
            jit_compile=xla,
        )
        steps = set()
        for _ in range(30):
            order = random.permutation(len(gradient))
            weight.assign(np.zeros_like(gradient))
            step(gradient[order])
            steps.add(weight.numpy()[np.argsort(order)].tobytes())
        assert np.linalg.norm(weight.numpy()) == pytest.approx(1, rel=1e-4)
        return len(steps)

    assert distinct_steps(kernels_may_differ=False) > 1
    assert distinct_steps(kernels_may_differ=True) == 1


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_still_shows_in_the_norm(fault):
    optimizer = Optimizer(keras.optimizers.SGD(1.0), [keras.Variable(np.zeros(2, np.float32))])
    norm = _clip_and_apply(optimizer, [tf.constant([1.0, fault])], 1.0, kernels_may_differ=True)
    assert not np.isfinite(norm)
