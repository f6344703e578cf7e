"""Makes a Keras optimizer step one replica's copies of the weights, without meeting the other replicas.

Under `tf.distribute`, Keras' optimizers sum the gradients and then have all replicas meet to step all copies. Our
gradients have been summed and clipped by then, and XLA cannot compile such a meeting. Keras has no switch for this, so
its two private methods that do it are overridden here. `tests/learner/test_private_apis.py` pins them.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf


class _StepsLocally(keras.optimizers.Optimizer):
    """Does what Keras does on a single device. Inside a replica, a variable stands for that replica's copy."""

    def _backend_update_step(
        self,
        grads: Sequence[tf.Tensor],
        trainable_variables: Sequence[keras.Variable],
        learning_rate: tf.Tensor,
    ) -> None:
        for gradient, weight in zip(grads, trainable_variables, strict=True):
            self.update_step(gradient, weight.value, learning_rate)

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        if self.weight_decay is None:
            return
        for weight in variables:
            variable = weight.value
            if self._use_weight_decay(variable):
                learning_rate = tf.cast(self.learning_rate, variable.dtype)
                decay = tf.cast(self.weight_decay, variable.dtype)
                variable.assign_sub(variable * decay * learning_rate)


def _local_subclass(optimizer_class: type) -> type:
    """Returns a subclass in which `_StepsLocally` comes between this class and Keras' base class.

    So an optimizer that overrides one of those methods, as Nadam does, reaches ours through `super()`.
    """
    return type(optimizer_class.__name__, (optimizer_class, _StepsLocally), {})


def step_locally(rule: keras.optimizers.Optimizer) -> None:
    """Turns the optimizer, and any that it wraps, into one that steps only the current replica's copies.

    It changes the object's class, because `optimizer.name` may name a function that has already made the object.
    """
    if isinstance(rule, _StepsLocally):
        return
    rule.__class__ = _local_subclass(type(rule))
    for attribute in tf.nest.flatten(list(vars(rule).values())):
        if isinstance(attribute, keras.optimizers.Optimizer):
            step_locally(attribute)
