"""Calls a compiled function with less Python around it than a small network takes to run."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

from hvd_rl.networks.compiling import compiled


class QuickCall:
    """For a function of tensors like `inputs` that returns one tensor, on the device of the current scope.

    Nothing is matched, checked or recorded, and TensorFlow's public calls cost about four times as much. Every
    test that acts pins these private names.
    """

    def __init__(self, function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor], *, xla: bool) -> None:
        self._graph = compiled(function, xla=xla).get_concrete_function(*inputs)
        self._context, self._captured = context.context(), self._graph.captured_inputs
        self._name, self._device = self._graph.name.decode(), self._context.device_name
        self._options = tuple(itertools.chain(*self._context.function_call_options.as_attrs().items()))

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        # The tensors may share the arrays' memory, and are done with once the result has been read.
        tensors = [EagerTensor(array, self._device) for array in arrays] + self._captured
        with self._context.device(self._device):
            return execute.execute(self._name, 1, tensors, self._options, self._context)[0].numpy()

    def computes_as(self, other: "QuickCall") -> bool:
        """The same operations on the same weights."""
        own, theirs = (
            (call._graph.graph.as_graph_def(), list(map(id, call._captured))) for call in (self, other)
        )
        return own == theirs
