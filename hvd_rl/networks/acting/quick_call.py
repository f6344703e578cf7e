"""Calls a compiled function with less Python around it than a small network takes to run."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

from hvd_rl.networks.compiling import compiled


class QuickCall:
    """A function of tensors like `inputs` that returns one tensor, on the device of the current scope.

    Nothing is matched, checked or recorded. TensorFlow's public calls cost about four times as much, so this one uses
    private names, which `tests/networks/test_private_apis.py` pins.
    """

    def __init__(self, function: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor], *, xla: bool) -> None:
        self._function = compiled(function, xla=xla).get_concrete_function(*inputs)
        self._name = self._function.name.decode()
        self._captured = self._function.captured_inputs
        self._context = context.context()
        self._device = self._context.device_name
        self._options = tuple(itertools.chain(*self._context.function_call_options.as_attrs().items()))

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        # The tensors may share the arrays' memory, and are done with once the result has been read.
        tensors = [EagerTensor(array, self._device) for array in arrays] + self._captured
        with self._context.device(self._device):
            return execute.execute(self._name, 1, tensors, self._options, self._context)[0].numpy()

    def computes_as(self, other: "QuickCall") -> bool:
        """Returns whether both run the same operations on the same weights."""
        same_weights = list(map(id, self._captured)) == list(map(id, other._captured))
        return same_weights and self._function.graph.as_graph_def() == other._function.graph.as_graph_def()
