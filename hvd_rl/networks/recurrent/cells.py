"""The GRU and the LSTM, stepped once or unrolled in a compiled loop."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.layers import uniform_start

# Units begin by keeping their state for between 2 and this many steps (after Tallec and Ollivier, 2018). With
# the usual biases, the gradient from 20 steps ago is too faint to start learning from.
_LONGEST_START = 100


class Cell:
    """A state is [batch, size], and its first `units` columns are the output."""

    gates: int
    parts: int  # of the state, each `units` wide

    def __init__(self, inputs: int, units: int) -> None:
        self.units, self.size = units, self.parts * units
        start, width = uniform_start(inputs)["kernel_initializer"], self.gates * units
        keeping = np.linspace(0, math.log(_LONGEST_START), units, dtype=np.float32)
        self._kernel = keras.Variable(start((inputs, width), "float32"))
        self._recurrent = keras.Variable(keras.initializers.Orthogonal()((units, width), "float32"))
        self._bias = keras.Variable(np.concatenate([sign * keeping for sign in self._bias_signs()]))
        self.named_weights = {"kernel": self._kernel, "recurrent_kernel": self._recurrent, "bias": self._bias}
        # Compiled even where the torso is not: a graph's own loop takes longer over a turn than the cell does.
        self._forward, self._backward = (
            tf.function(own, autograph=False, jit_compile=True)
            for own in (self._forward_loop, self._backward_loop)
        )

    def _bias_signs(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _advance(self, driven: tf.Tensor, fed_back: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        """From the gates' sums over the inputs and over the last output, both [batch, gates * units]."""
        raise NotImplementedError

    def drive(self, inputs: tf.Tensor) -> tf.Tensor:
        """The inputs' part in the gates, which needs no loop."""
        return tf.matmul(inputs, self._kernel) + self._bias

    def step(self, driven: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        return self._advance(driven, tf.matmul(state[:, : self.units], self._recurrent), state)

    def unroll(
        self, driven: tf.Tensor, carried: tf.Tensor, origin: tf.Tensor, state: tf.Tensor, burn_in: int
    ) -> tf.Tensor:
        """The states after each step. No gradient reaches the first `burn_in` steps, which are left out.

        A step begins from `carried` times the state before, plus `origin` times `state`.
        Shapes: driven [time, batch, gates * units], carried and origin [time, batch, 1], state [batch, size].
        """

        @tf.custom_gradient
        def unrolled(driven: tf.Tensor, kernel: tf.Tensor) -> Any:
            driven, kernel = tf.stop_gradient(driven), tf.stop_gradient(kernel)
            states, fed_back = self._forward(driven, kernel, carried, origin, state)

            def gradients(of_states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                before = carried * tf.concat([tf.zeros_like(states[:1]), states[:-1]], 0) + origin * state
                trained = (own[burn_in:] for own in (driven, fed_back, before, carried))
                of_driven, of_kernel = self._backward(tf.convert_to_tensor(of_states), kernel, *trained)
                return tf.pad(of_driven, [[burn_in, 0], [0, 0], [0, 0]]), of_kernel

            return states[burn_in:], gradients

        return unrolled(driven, tf.convert_to_tensor(self._recurrent))

    def _forward_loop(
        self, driven: tf.Tensor, kernel: tf.Tensor, carried: tf.Tensor, origin: tf.Tensor, first: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        def turn(at: tf.Tensor, state: tf.Tensor, states: Any, sums: Any) -> tuple:
            state = carried[at] * state + origin[at] * first
            fed_back = tf.matmul(state[:, : self.units], kernel)
            state = self._advance(driven[at], fed_back, state)
            return at + 1, state, states.write(at, state), sums.write(at, fed_back)

        steps = driven.shape[0]
        start = 0, tf.zeros_like(first), _stack_of(steps, first), _stack_of(steps, driven[0])
        *_, states, sums = tf.while_loop(lambda at, *_: at < steps, turn, start)
        return states.stack(), sums.stack()

    def _backward_loop(
        self,
        of_states: tf.Tensor,
        kernel: tf.Tensor,
        driven: tf.Tensor,
        fed_back: tf.Tensor,
        before: tf.Tensor,
        carried: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """TensorFlow's own would keep every intermediate, and add to the kernel's gradient at every turn."""
        steps, transposed = driven.shape[0], tf.transpose(kernel)

        def turn(done: tf.Tensor, later: tf.Tensor, all_driven: Any, all_fed_back: Any) -> tuple:
            at = steps - 1 - done
            sources = driven[at], fed_back[at], before[at]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                state = self._advance(*sources)
            of_driven, of_fed_back, of_state = tape.gradient(state, sources, later + of_states[at])
            of_state += tf.pad(tf.matmul(of_fed_back, transposed), [[0, 0], [0, self.size - self.units]])
            written = all_driven.write(at, of_driven), all_fed_back.write(at, of_fed_back)
            return done + 1, carried[at] * of_state, *written

        start = 0, tf.zeros_like(before[0]), _stack_of(steps, driven[0]), _stack_of(steps, driven[0])
        *_, all_driven, all_fed_back = tf.while_loop(lambda done, *_: done < steps, turn, start)
        outputs = tf.reshape(before[..., : self.units], [-1, self.units])
        of_kernel = tf.matmul(
            outputs, tf.reshape(all_fed_back.stack(), [-1, kernel.shape[1]]), transpose_a=True
        )
        return all_driven.stack(), of_kernel


class GRU(Cell):
    """Cho et al. (2014), with the reset gate after the product, as in cuDNN."""

    gates, parts = 3, 1

    def _bias_signs(self) -> tuple[int, ...]:
        return 1, 0, 0

    def _advance(self, driven: tf.Tensor, fed_back: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        (keep, reset, new), (own_keep, own_reset, own_new) = tf.split(driven, 3, 1), tf.split(fed_back, 3, 1)
        new = tf.tanh(new + tf.sigmoid(reset + own_reset) * own_new)
        return new + tf.sigmoid(keep + own_keep) * (state - new)


class LSTM(Cell):
    """Hochreiter and Schmidhuber (1997), with a forget gate. Its state is the output and then the cell."""

    gates, parts = 4, 2

    def _bias_signs(self) -> tuple[int, ...]:
        return -1, 1, 0, 0

    def _advance(self, driven: tf.Tensor, fed_back: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        write, keep, new, show = tf.split(driven + fed_back, 4, 1)
        cell = tf.sigmoid(keep) * state[:, self.units :] + tf.sigmoid(write) * tf.tanh(new)
        return tf.concat([tf.sigmoid(show) * tf.tanh(cell), cell], 1)


CELLS: dict[str, type[Cell]] = {"gru": GRU, "lstm": LSTM}


def _stack_of(count: int, like: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(tf.float32, count, element_shape=like.shape)
