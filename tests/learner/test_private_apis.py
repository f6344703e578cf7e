"""Pins the private names of Keras' optimizers that `hvd_rl.learner` uses. A failure names what has changed."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.learner.optimizers import build_optimizer
from hvd_rl.learner.replica_optimizer import step_locally


class Wrapper(keras.optimizers.Optimizer):
    """Leaves its steps to another optimizer, as Lookahead does."""

    def __init__(self):
        super().__init__(learning_rate=0.1)
        self.inner = [keras.optimizers.SGD(0.1)]

    def build(self, variables):
        self.inner[0].build(variables)

    def apply(self, grads, trainable_variables):
        self.inner[0].apply(grads, trainable_variables)


def adamw_without_decay_of_the_bias():
    rule = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    rule.exclude_from_weight_decay(var_names=["bias"])
    return rule


def weights_after_two_steps(rule):
    weights = [keras.Variable([4.0, -1.0], name="kernel"), keras.Variable([3.0], name="bias")]
    rule.build(weights)
    for _ in range(2):
        rule.apply([tf.constant([2.0, 0.5]), tf.constant([-1.0])], weights)
    return np.concatenate([weight.numpy() for weight in weights]).tolist()


@pytest.mark.parametrize("make_rule", [adamw_without_decay_of_the_bias, keras.optimizers.Nadam, Wrapper])
def test_backend_update_step_apply_weight_decay_and_use_weight_decay_give_keras_steps_with_no_meeting(
    make_rule, monkeypatch
):
    expected = weights_after_two_steps(make_rule())

    def meet(*arguments, **options):
        raise AssertionError("the optimizer went through tf.distribute")

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", meet)
    monkeypatch.setattr(tf.distribute.get_strategy().extended, "update", meet)
    with pytest.raises(AssertionError, match=r"went through tf\.distribute"):
        weights_after_two_steps(make_rule())
    rule = make_rule()
    step_locally(rule)
    assert weights_after_two_steps(rule) == expected


def test_get_variable_index_velocities_and_average_gradients_reach_the_moments_of_rmsprop():
    rule = build_optimizer(OptimizerSettings(name="rmsprop"), 10)
    weights = [keras.Variable(0.0, name="first"), keras.Variable(0.0, name="second")]
    rule.apply([tf.constant(0.0), tf.constant(2.0)], weights)
    moments = {variable.name: float(variable) for variable in rule.variables}
    assert moments["second_velocity"] == pytest.approx(0.05 * 4)
    assert moments["second_average_gradient"] == pytest.approx(0.05 * 2)
    assert moments["first_velocity"] == moments["first_average_gradient"] == 0


def test_momentums_and_velocities_give_radam_five_plain_steps_and_then_a_rectified_one():
    rule = build_optimizer(OptimizerSettings(name="radam", learning_rate=0.1), 10)
    weight = keras.Variable(0.0)
    for _ in range(5):
        rule.apply([tf.constant(2.0)], [weight])
    assert float(weight) == pytest.approx(-5 * 0.1 * 2)
    rule.apply([tf.constant(2.0)], [weight])
    length = 1999 - 2 * 6 * 0.999**6 / (1 - 0.999**6)
    rectifier = ((length - 4) * (length - 2) * 1999 / (1995 * 1997 * length)) ** 0.5
    assert float(weight) + 1 == pytest.approx(-0.1 * rectifier, rel=1e-3)


@pytest.mark.parametrize(("decays_biases", "bias"), [(True, 0.95), (False, 1)])
def test_weight_decay_can_spare_the_biases(decays_biases, bias):
    settings = OptimizerSettings(
        name="adamw", learning_rate=0.1, kwargs={"weight_decay": 0.5}, decays_biases=decays_biases
    )
    weights = [keras.Variable(1.0, name="kernel"), keras.Variable(1.0, name="bias")]
    build_optimizer(settings, 10).apply([tf.constant(0.0)] * 2, weights)
    assert list(map(float, weights)) == pytest.approx([0.95, bias])
