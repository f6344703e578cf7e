"""Turns a loss on steps into one on sequences, so that every agent's loss also trains a recurrent network."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from hvd_rl.agents.agent import Loss, LossFunction, Networks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch, RolloutBatch

# A sequence's priority mixes its steps' largest error with their mean (Kapturowski et al., 2019).
_SHARE_OF_MAXIMUM = 0.9


@dataclasses.dataclass(frozen=True)
class _StepKey(Key):
    """A key whose draws per sample have a row for each step of each sequence."""

    _steps: int = 1

    def uniform_per_sample(self, count: int) -> tf.Tensor:
        return tf.reshape(super().uniform_per_sample(self._steps * count), [-1, count])

    def normal_per_sample(self, count: int) -> tf.Tensor:
        return tf.reshape(super().normal_per_sample(self._steps * count), [-1, count])


def over_sequences(loss: LossFunction) -> LossFunction:
    """Returns a loss on sequences: the weighted sum of `loss` over their steps. Its metrics are the steps' means."""

    def sequence_loss(networks: Networks, batch: Any, key: Key) -> Loss:
        step_weights = batch.share  # [sequences, steps]
        steps = _steps_of(networks, batch)
        step_networks = dataclasses.replace(
            networks, target=networks.target.as_target(), step_weights=tf.reshape(step_weights, [-1])
        )
        of_steps = loss(step_networks, steps, _StepKey(**vars(key), _steps=step_weights.shape[1]))

        def without_padding(values: tf.Tensor) -> tf.Tensor:
            return tf.where(step_weights > 0, tf.reshape(values, step_weights.shape), 0.0)

        def mean(values: tf.Tensor) -> tf.Tensor:
            total = tf.reduce_sum(without_padding(values), 1)
            return total / tf.maximum(tf.reduce_sum(tf.sign(step_weights), 1), 1)

        errors = tf.abs(of_steps.priorities)
        largest_error = tf.reduce_max(without_padding(errors), 1)
        priorities = _SHARE_OF_MAXIMUM * largest_error + (1 - _SHARE_OF_MAXIMUM) * mean(errors)
        losses = tf.reduce_sum(step_weights * without_padding(of_steps.losses), 1)
        return Loss(losses, priorities, {name: mean(values) for name, values in of_steps.metrics.items()})

    return sequence_loss


def _steps_of(networks: Networks, batch: Any) -> Any:
    """Unrolls the networks, and returns the sequences' steps as an ordinary batch."""
    from hvd_rl.networks.recurrent.unrolling import recalled_steps

    agent = networks.online.agent
    columns = recalled_steps(networks.online, networks.target if agent.has_target else None, batch)
    usual = RolloutBatch._fields if agent.sampler.on_policy else Batch._fields
    return collections.namedtuple("Batch", [*usual, *sorted(columns.keys() - usual)])(**columns)
