"""The GRU and the LSTM, stepped once or unrolled in a compiled loop."""

import abc
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.layers import uniform_start
from hvd_rl.networks.xla_cache import behind_a_call, with_own_gradient

# Units begin by keeping their state for between 2 and this many steps (after Tallec and Ollivier, 2018). With
# the usual biases, the gradient from 20 steps ago is too faint to start learning from.
_LONGEST_INITIAL_SPAN = 100


class Cell(abc.ABC):
    """A recurrent cell. Its state is [batch, size], and the first `units` columns are its output.

    Each gate adds two terms, which are [batch, gates * units] for all gates together. `driven` comes from the
    inputs and needs no loop. `fed_back` comes from the last output.
    """

    gates: int
    parts: int  # of the state, each `units` wide
    # For each gate: 1 if opening it keeps the state, -1 if that overwrites the state, else 0.
    _bias_signs: tuple[int, ...]

    def __init__(self, inputs: int, units: int) -> None:
        self.units = units
        self.size = self.parts * units
        width = self.gates * units
        kernel_initializer = uniform_start(inputs)["kernel_initializer"]
        log_spans = np.linspace(0, math.log(_LONGEST_INITIAL_SPAN), units, dtype=np.float32)
        self._kernel = keras.Variable(kernel_initializer((inputs, width), "float32"))
        self._recurrent_kernel = keras.Variable(keras.initializers.Orthogonal()((units, width), "float32"))
        self._bias = keras.Variable(np.concatenate([sign * log_spans for sign in self._bias_signs]))
        self.named_weights = {
            "kernel": self._kernel,
            "recurrent_kernel": self._recurrent_kernel,
            "bias": self._bias,
        }
        # Compiled even where the torso is not: a graph's loop takes longer over a turn than the cell does.
        self._forward = tf.function(behind_a_call(self._forward_loop), autograph=False, jit_compile=True)
        self._backward = tf.function(behind_a_call(self._backward_loop), autograph=False, jit_compile=True)

    @abc.abstractmethod
    def _advance(self, driven: tf.Tensor, fed_back: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        """Returns the next state."""

    def drive(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the inputs' term of the gates."""
        return tf.matmul(inputs, self._kernel) + self._bias

    def step(self, driven: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        """Returns the state after one step."""
        return self._advance(driven, tf.matmul(state[:, : self.units], self._recurrent_kernel), state)

    def unroll(
        self, driven: tf.Tensor, carried: tf.Tensor, origin: tf.Tensor, stored: tf.Tensor, burn_in: int
    ) -> tf.Tensor:
        """Returns the states after each step, but for the first `burn_in`, which no gradient reaches.

        A step begins from `carried` times the state before it, plus `origin` times the `stored` state.
        Shapes: driven [time, batch, gates * units], carried and origin [time, batch, 1], stored [batch, size].
        """

        def unrolled(driven: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            driven = tf.stop_gradient(driven)
            kernel = tf.stop_gradient(kernel)
            states, fed_back = self._forward(driven, kernel, carried, origin, stored)

            def gradients(d_states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                before = carried * tf.concat([tf.zeros_like(states[:1]), states[:-1]], 0) + origin * stored
                d_driven, d_kernel = self._backward(
                    tf.convert_to_tensor(d_states),
                    kernel,
                    driven[burn_in:],
                    fed_back[burn_in:],
                    before[burn_in:],
                    carried[burn_in:],
                )
                return tf.pad(d_driven, [[burn_in, 0], [0, 0], [0, 0]]), d_kernel

            return states[burn_in:], gradients

        return with_own_gradient(unrolled, driven, tf.convert_to_tensor(self._recurrent_kernel))

    def _forward_loop(
        self, driven: tf.Tensor, kernel: tf.Tensor, carried: tf.Tensor, origin: tf.Tensor, stored: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each step's state, and its `fed_back` for the backward pass."""

        def turn(
            time: tf.Tensor, state: tf.Tensor, all_states: tf.TensorArray, all_fed_back: tf.TensorArray
        ) -> tuple:
            state = carried[time] * state + origin[time] * stored
            fed_back = tf.matmul(state[:, : self.units], kernel)
            state = self._advance(driven[time], fed_back, state)
            return time + 1, state, all_states.write(time, state), all_fed_back.write(time, fed_back)

        steps = driven.shape[0]
        start = 0, tf.zeros_like(stored), _array_of(steps, stored), _array_of(steps, driven[0])
        *_, all_states, all_fed_back = tf.while_loop(lambda time, *_: time < steps, turn, start)
        return all_states.stack(), all_fed_back.stack()

    def _backward_loop(
        self,
        d_states: tf.Tensor,
        kernel: tf.Tensor,
        driven: tf.Tensor,
        fed_back: tf.Tensor,
        before: tf.Tensor,
        carried: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the gradients of `driven` and of the kernel, by backpropagation through time.

        `d_x` is the gradient of the loss with respect to x, and `before` has the state that each step began from.
        TensorFlow's backward pass would keep every intermediate, and add to the kernel's gradient at every turn.
        """
        steps = driven.shape[0]
        transposed_kernel = tf.transpose(kernel)

        def turn(
            done: tf.Tensor, d_later: tf.Tensor, all_d_driven: tf.TensorArray, all_d_fed_back: tf.TensorArray
        ) -> tuple:
            time = steps - 1 - done
            sources = driven[time], fed_back[time], before[time]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                state = self._advance(*sources)
            d_driven, d_fed_back, d_before = tape.gradient(state, sources, d_later + d_states[time])
            d_before += tf.pad(
                tf.matmul(d_fed_back, transposed_kernel), [[0, 0], [0, self.size - self.units]]
            )
            all_d_driven = all_d_driven.write(time, d_driven)
            all_d_fed_back = all_d_fed_back.write(time, d_fed_back)
            return done + 1, carried[time] * d_before, all_d_driven, all_d_fed_back

        start = 0, tf.zeros_like(before[0]), _array_of(steps, driven[0]), _array_of(steps, driven[0])
        *_, all_d_driven, all_d_fed_back = tf.while_loop(lambda done, *_: done < steps, turn, start)
        outputs = tf.reshape(before[..., : self.units], [-1, self.units])
        d_fed_back = tf.reshape(all_d_fed_back.stack(), [-1, kernel.shape[1]])
        d_kernel = tf.matmul(outputs, d_fed_back, transpose_a=True)
        return all_d_driven.stack(), d_kernel


class GRU(Cell):
    """The GRU of Cho et al. (2014), with the reset gate after the product, as in cuDNN."""

    gates = 3
    parts = 1
    _bias_signs = (1, 0, 0)

    def _advance(self, driven: tf.Tensor, fed_back: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        input_update, input_reset, input_candidate = tf.split(driven, 3, 1)
        state_update, state_reset, state_candidate = tf.split(fed_back, 3, 1)
        candidate = tf.tanh(input_candidate + tf.sigmoid(input_reset + state_reset) * state_candidate)
        return candidate + tf.sigmoid(input_update + state_update) * (state - candidate)


class LSTM(Cell):
    """The LSTM of Hochreiter and Schmidhuber (1997), with a forget gate. Its state is the output and then the cell."""

    gates = 4
    parts = 2
    _bias_signs = (-1, 1, 0, 0)

    def _advance(self, driven: tf.Tensor, fed_back: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        input_gate, forget_gate, candidate, output_gate = tf.split(driven + fed_back, 4, 1)
        cell = tf.sigmoid(forget_gate) * state[:, self.units :] + tf.sigmoid(input_gate) * tf.tanh(candidate)
        return tf.concat([tf.sigmoid(output_gate) * tf.tanh(cell), cell], 1)


CELLS: dict[str, type[Cell]] = {"gru": GRU, "lstm": LSTM}


def _array_of(count: int, like: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(tf.float32, count, element_shape=like.shape)
