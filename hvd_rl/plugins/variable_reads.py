"""Finds out which Keras variables some code reads."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf


class ReadRecorder(keras.StatelessScope):
    """A scope in which no Keras variable changes, and that lists those that are read.

    Keras asks the scope for a variable's value at every read.
    """

    def __init__(self, values: Sequence[tuple[keras.Variable, np.ndarray]] = ()) -> None:
        """Inside it, the variables in `values` have these in place of their real ones."""
        super().__init__(values, collect_losses=True)
        self.variables_read: list[keras.Variable] = []

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        self.variables_read.append(variable)
        return super().get_current_value(variable)
