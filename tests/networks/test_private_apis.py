"""Pins each private name of Keras and TensorFlow that `hvd_rl.networks` uses. A failure names what has changed."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.networks import keras_internals
from hvd_rl.networks.acting.quick_call import QuickCall
from hvd_rl.networks.compiling import traced


def test_flatten_layers_lists_a_layer_and_all_inside_it():
    dense = keras.layers.Dense(1)
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    assert keras_internals.all_layers(outer) == [outer, inner, dense]


def test_non_trainable_variables_are_a_layers_own_state_and_not_its_frozen_weights():
    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((2,)), norm])
    norm.gamma.trainable = False
    assert [weight.name for weight in keras_internals.state_weights(norm)] == [
        "moving_mean",
        "moving_variance",
    ]
    assert keras_internals.state_weights(model) == []


def test_seed_generators_include_those_in_a_list():
    layer = keras.layers.Layer()
    generator = keras.random.SeedGenerator(1)
    layer.generators = [generator]
    assert keras_internals.seed_generators(layer) == [generator]


def test_a_generators_variable_is_named_seed_generator_state():
    assert keras_internals.is_generator_state(keras.random.SeedGenerator(1).state)
    assert not keras_internals.is_generator_state(keras.Variable([1, 0]))


def test_global_seed_generator_in_global_state_serves_draws_without_a_seed():
    class AlwaysSeven:
        def next(self, ordered=True):
            return tf.constant([7, 0])

    expected = keras.random.normal((3,), seed=7).numpy()
    with keras_internals.default_seed_generator(AlwaysSeven()):
        assert np.array_equal(keras.random.normal((3,)), expected)
    assert not np.array_equal(keras.random.normal((3,)), expected)


def test_call_has_training_arg_tells_which_layers_take_the_flag():
    assert keras_internals.takes_training_flag(keras.layers.Dropout(0.5))
    assert not keras_internals.takes_training_flag(keras.layers.Flatten())


def test_current_call_ctx_in_global_state_holds_the_flag_that_inner_layers_inherit():
    flags = []

    class Inner(keras.layers.Layer):
        def call(self, inputs, training=None):
            flags.append(training)
            return inputs

    class Outer(keras.layers.Layer):
        def build(self, shape):
            self.inner = Inner()

        def call(self, inputs):
            flags.append(keras_internals.inherited_training_flag())
            keras_internals.set_inherited_training_flag(False)
            return self.inner(inputs)

    Outer()(tf.ones((1, 1)), training=True)
    assert flags == [True, False]
    assert keras_internals.inherited_training_flag() is None


def model_with_an_added_loss():
    """Its loss is the sum of its last input, which was 2."""
    model = keras.Sequential([keras.layers.ActivityRegularization(l1=1.0)])
    model(tf.constant([[2.0]]))
    return model


def test_clear_losses_reaches_inner_layers():
    model = model_with_an_added_loss()
    assert len(model.losses) == 1
    keras_internals.clear_losses(model)
    assert model.losses == []


def test_losses_that_a_layer_keeps_in_its_private_list_can_be_put_back():
    model = model_with_an_added_loss()
    with keras_internals.keeping_losses([model]):
        model(tf.constant([[5.0]]))
        assert [float(loss) for loss in model.losses] == [5]
    assert [float(loss) for loss in model.losses] == [2]


@pytest.mark.parametrize("xla", [False, True])
def test_call_flat_runs_a_traced_function_with_its_variables_and_returns_its_structure(xla):
    scale = tf.Variable(2.0)
    function = traced(lambda values: {"scaled": scale * values}, [tf.zeros(2)], xla=xla)
    scale.assign(3.0)
    assert function(tf.constant([1.0, 2.0]))["scaled"].numpy().tolist() == [3, 6]


@pytest.mark.parametrize("xla", [False, True])
def test_eager_execute_runs_a_traced_function_on_eager_tensors_in_the_eager_context(xla):
    scale = tf.Variable(2.0)
    with tf.device("/CPU:0"):
        call = QuickCall(lambda values: scale * values, [tf.zeros(2)], xla=xla)
    scale.assign(3.0)
    assert call(np.float32([1, 2])).tolist() == [3, 6]
