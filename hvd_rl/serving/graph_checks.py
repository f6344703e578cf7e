"""The checks that an exported model makes of its inputs. A batch that fails one is an error of the runtime."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from hvd_rl.datasets.tables.features import feature_of_element
from hvd_rl.serving.feature_checks import FeatureChecks, more_than_outliers
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    import onnx

# What the front of a model with raw columns puts for a category that the log never had. A blank is NaN.
UNSEEN = np.inf

_ACCEPT = "export with --accept and its name"
_PROBLEMS = {  # They have no apostrophes, which TensorFlow would escape.
    "refuse_missing": f"is missing, and the training log always had a value. Fill it in, or {_ACCEPT}.",
    "refuse_unseen": f"holds categories that the training log never had. Use its names, or {_ACCEPT}.",
    "refuse_unlike": f"is far from the training log. Give it in the same unit. If it is, {_ACCEPT}.",
    "refuse_mask": "allows none of the actions.",
}


class GraphChecks:
    """Adds the checks to a graph that is being traced, for a SavedModel or, with `for_onnx`, for ONNX."""

    def __init__(self, features: FeatureChecks, *, for_onnx: bool) -> None:
        self.features = features
        self._for_onnx = for_onnx

    def checked_vectors(self, vectors: tf.Tensor) -> tf.Tensor:
        """Returns the vectors [batch, width] as the network takes them, once they have passed."""
        checks = self.features
        is_category = np.array([bool(feature.categories) for feature in checks.features])
        values = tf.cast(tf.gather(vectors, checks.elements, axis=1), tf.float32)
        rows = tf.cast(tf.shape(vectors)[0], tf.float32)
        unseen = _count(tf.equal(values, UNSEEN))
        faults = {
            "refuse_missing": (_count(tf.math.is_nan(values)) > 0) & checks.required,
            "refuse_unseen": more_than_outliers(unseen, rows) & (checks.checked & is_category),
            "refuse_unlike": checks.unlike_the_log(values, _count),
        }
        subjects = [f"`{feature.name}`" for feature in checks.features]
        zero = tf.add_n([self._zero_unless(name, failed, subjects) for name, failed in faults.items()])
        if is_category.any():
            is_unseen = tf.equal(vectors, UNSEEN) & is_category[feature_of_element(checks.features)]
            vectors = tf.where(is_unseen, np.nan, vectors)
        return vectors + tf.cast(zero, vectors.dtype)

    def checked_mask(self, mask: tf.Tensor, action: ActionSpec) -> tf.Tensor:
        """Returns the mask [batch, actions], once each row has been found to allow a choice for each element."""
        counts = action.choice_counts
        element_of_choice = np.eye(len(counts), dtype=np.float32).repeat(counts, axis=0)
        choices = tf.cast(mask, tf.float32) @ element_of_choice
        allows_none = tf.reshape(choices, [-1, 1]) < 1
        return mask & (self._zero_unless("refuse_mask", _count(allows_none) > 0, ["A row"]) < 1)

    def _zero_unless(self, check: str, failed: tf.Tensor, subjects: Sequence[str]) -> tf.Tensor:
        """Returns a 0, or fails if any of the subjects has `failed`. What uses the 0 cannot run before the check."""
        number = tf.reduce_max(tf.cast(failed, tf.int32) * np.arange(1, len(subjects) + 1, dtype=np.int32))
        if self._for_onnx:  # It has no assertions, but an index that is out of range is an error.
            return tf.gather(tf.zeros(1), number, name=check)
        messages = ["", *(f"{subject} {_PROBLEMS[check]}" for subject in subjects)]
        assertion = tf.debugging.Assert(number < 1, [tf.gather(messages, number)])
        with tf.control_dependencies([assertion]):
            return tf.cast(number, tf.float32)


def name_refusals(model: "onnx.ModelProto") -> None:
    """Names each node that refuses an input by its message, since a runtime's error quotes the node's name."""
    for node in model.graph.node:
        check = node.name.rpartition("/")[2]
        if node.op_type == "Gather" and check in _PROBLEMS:
            subject = "A row" if check == "refuse_mask" else "Feature number idx, counted from 1,"
            node.name = f"{subject} {_PROBLEMS[check]}"


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.float32), axis=0)
