"""A network's first layer for a table: numbers in bins, and a gate on each feature.

Business rules and their effects turn on thresholds, which an MLP smooths over. The piecewise linear bins of
Gorishniy et al. (2022) let it place them. A penalty on the gates closes those of features that explain nothing.
"""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.specs.spaces import Feature

_MAX_BINS_IN_ALL = 256  # so that a wide table has fewer for each number
_GATE_PACE = 3.0  # so that a gate can close within a short run, against weight decay
_BIN_HEIGHT = 0.5  # beside the number itself, whose deviation is 1


class TableEncoding(keras.layers.Layer):
    """Appends the bins to the output of `FillMissing`, and multiplies each element by its feature's gate."""

    def __init__(self, features: Sequence[Feature], max_bins: int) -> None:
        super().__init__(dtype="float32", autocast=False)
        widths = [feature.width for feature in features]
        numeric = np.flatnonzero([not feature.categories for feature in features])
        nullable = np.flatnonzero([feature.nullable for feature in features])
        self._numeric_elements = np.cumsum([0, *widths])[numeric]
        self._bins = min(max_bins, max(1, _MAX_BINS_IN_ALL // max(1, len(numeric))))
        feature_of_element = np.arange(len(features)).repeat(widths)
        self._feature_of_output = np.concatenate([feature_of_element, nullable, numeric.repeat(self._bins)])
        shape = (len(numeric), self._bins)
        # A bin's output rises linearly across it. One with a slope of 0 is not in use.
        self.centres = self.add_weight(name="centres", shape=shape, initializer="zeros", trainable=False)
        self.slopes = self.add_weight(name="slopes", shape=shape, initializer="zeros", trainable=False)
        # A gate is open at a shift of 0, to which weight decay draws it back.
        self.gate_shifts = self.add_weight(name="gate_shifts", shape=(len(features),), initializer="zeros")
        self.built = True

    @property
    def gates(self) -> tf.Tensor:
        return tf.nn.relu(1 + _GATE_PACE * self.gate_shifts)

    def call(self, raw: tf.Tensor, scaled: tf.Tensor) -> tf.Tensor:
        if len(self._numeric_elements):
            numbers = tf.gather(raw, self._numeric_elements, axis=1)[:, :, None]
            distances = tf.where(tf.math.is_nan(numbers), 0.0, numbers - self.centres)
            bins = _BIN_HEIGHT * tf.clip_by_value(distances * self.slopes, -0.5, 0.5)
            scaled = tf.concat([scaled, tf.reshape(bins, [-1, bins.shape[1] * self._bins])], axis=1)
        return scaled * tf.gather(self.gates, self._feature_of_output)

    def fit(self, vectors: np.ndarray) -> None:
        """Places the bins' edges at the values of a feature that has few, and otherwise at its quantiles."""
        centres = np.zeros(self.centres.shape, np.float32)
        slopes = np.zeros_like(centres)
        for index, column in enumerate(vectors[:, self._numeric_elements].T.astype(np.float64)):
            values = column[~np.isnan(column)]
            edges = np.unique(values)
            if len(edges) > self._bins + 1:
                edges = np.unique(np.quantile(values, np.linspace(0, 1, self._bins + 1), method="nearest"))
            widths = np.diff(edges)
            centres[index, : len(widths)] = edges[:-1] + widths / 2
            slopes[index, : len(widths)] = (1 / widths).clip(max=np.finfo(np.float32).max)
        self.centres.assign(centres)
        self.slopes.assign(slopes)
