"""Optimizers and their learning-rate schedules."""

from typing import Any

import keras
import tensorflow as tf

from hvd_rl.config.settings import OptimizerSettings

_RMSPROP_DECAY = 0.95


class _CentredRMSprop(keras.optimizers.RMSprop):
    """Keras' update can take the root of a variance that rounding made negative, and has one epsilon place."""

    def __init__(self, *, epsilon_inside_root: bool, **options: Any) -> None:
        super().__init__(name="centred_rmsprop", rho=_RMSPROP_DECAY, centered=True, **options)
        self._inside = epsilon_inside_root

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        square, mean = self._velocities[index], self._average_gradients[index]
        self.assign(square, self.rho * square + (1 - self.rho) * tf.square(gradient))
        self.assign(mean, self.rho * mean + (1 - self.rho) * gradient)
        variance = tf.maximum(square - tf.square(mean), 0.0)
        scale = tf.sqrt(variance + self.epsilon) if self._inside else tf.sqrt(variance) + self.epsilon
        self.assign_sub(variable, learning_rate * gradient / scale)


class _OverRun(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Any, period: int, skipped: Any) -> None:
        self._schedule, self._period, self._skipped = schedule, period, skipped

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._schedule(step * self._period + self._skipped)


def build_optimizer(
    settings: OptimizerSettings, total_updates: int, period: int = 1, skipped: Any = 0
) -> keras.optimizers.Optimizer:
    """It steps once in `period` updates. The variable `skipped` holds the updates that the run has left out."""
    first, last = settings.learning_rate, settings.final_learning_rate
    updates = settings.decay_updates or max(total_updates, 1)
    # A constant rate is a schedule too, so that every optimizer has the same variables to save.
    rate = (
        keras.optimizers.schedules.CosineDecay(first, updates, alpha=last / first)
        if settings.schedule == "cosine"
        else keras.optimizers.schedules.PolynomialDecay(
            first, updates, last if settings.schedule == "linear" else first
        )
    )
    rate = _OverRun(rate, period, skipped)
    if settings.name == "adam":
        return keras.optimizers.Adam(rate, epsilon=settings.epsilon)
    inside = settings.name == "rmsprop"
    return _CentredRMSprop(epsilon_inside_root=inside, learning_rate=rate, epsilon=settings.epsilon)
