"""The cells and their hand-written backward pass, against Keras' cells in a plain loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.networks.outputs import Values
from hvd_rl.networks.recurrent.cells import CELLS
from hvd_rl.networks.td_losses import Target, rescaled, scalar_td, unscaled
from tests.support.networks import agent_settings

TIME, BATCH, INPUTS, UNITS, BURN_IN = 6, 3, 4, 5, 2


@pytest.mark.parametrize("name", CELLS)
def test_states_and_gradients_are_those_of_keras(name):
    generator, cell = np.random.default_rng(0), CELLS[name](INPUTS, UNITS)
    inputs, first, tilt = (
        tf.constant(generator.normal(size=shape), tf.float32)
        for shape in [(TIME, BATCH, INPUTS), (BATCH, cell.size), (TIME - BURN_IN, BATCH, cell.size)]
    )
    # Each sequence gets its stored state at another place, and the first meets a new episode.
    carried, origin = np.ones((TIME, BATCH, 1), np.float32), np.zeros((TIME, BATCH, 1), np.float32)
    origin[[0, 1, 3], range(BATCH)], carried[[0, 1, 3], range(BATCH)], carried[4, 0] = 1, 0, 0
    keras_cell = keras.layers.GRUCell(UNITS) if name == "gru" else keras.layers.LSTMCell(UNITS)
    keras_cell.build((None, INPUTS))
    kernel, recurrent, bias = (weight.numpy() for weight in cell.named_weights.values())
    keras_cell.set_weights([kernel, recurrent, np.stack([bias, 0 * bias]) if name == "gru" else bias])

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        got = cell.unroll(cell.drive(inputs), tf.constant(carried), tf.constant(origin), first, BURN_IN)
        state, expected = tf.zeros_like(first), []
        for at in range(TIME):
            state = carried[at] * state + origin[at] * first
            state = tf.concat(keras_cell(inputs[at], tf.split(state, cell.parts, 1))[1], 1)
            if at < BURN_IN:
                state = tf.stop_gradient(state)
            expected.append(state)
        loss = tf.reduce_sum(got * tilt)
        keras_loss = tf.reduce_sum(tf.stack(expected[BURN_IN:]) * tilt)
    assert got.numpy() == pytest.approx(np.stack(expected[BURN_IN:]), abs=1e-5)
    gradients = tape.gradient(loss, [inputs, *cell.named_weights.values()])
    keras_gradients = tape.gradient(keras_loss, [inputs, *keras_cell.weights])
    if name == "gru":
        keras_gradients[-1] = keras_gradients[-1][0]  # Keras has a second bias, for the recurrent product
    for gradient, keras_gradient in zip(gradients, keras_gradients, strict=True):
        assert np.abs(keras_gradient).max() > 0.01
        assert gradient.numpy() == pytest.approx(keras_gradient.numpy(), abs=1e-5)


def test_values_are_rescaled_as_in_the_paper_and_back():
    settings, values = (
        agent_settings(value_rescaling=True, huber_delta=None),
        np.float32([-99, 0, 1e-4, 3, 1e6 - 1]),
    )
    small = rescaled(tf.constant(values), settings)
    assert small.numpy() == pytest.approx([-9.099, 0, 5.01e-5, 1.003, 1998.999], rel=1e-4)
    assert unscaled(small, settings).numpy() == pytest.approx(values, rel=1e-6)
    # The next value is 8, so the target is h(11 + 8 / 2) = 3.015.
    next_values = Values(atoms=tf.constant([[[2.008], [50.0]]]))
    target = Target(tf.constant([11.0]), tf.constant([0.5]), next_values, tf.constant([[1.0, 0.0]]))
    _, error = scalar_td(Values(atoms=tf.constant([[[7.0], [1.0]]])), tf.constant([1]), target, settings)
    assert error.numpy() == pytest.approx([2.015], abs=1e-5)
