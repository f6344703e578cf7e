"""Makes a loss on steps one on sequences, so that every agent's own loss serves with memory too."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from hvd_rl.agents.agent import Loss, LossFunction, Networks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch, RolloutBatch

_SHARE_OF_MAXIMUM = 0.9  # in a sequence's priority; the rest is its steps' mean (Kapturowski et al., 2019)


@dataclasses.dataclass(frozen=True)
class _StepKey(Key):
    """Draws for each step of each sample."""

    _steps: int = 1

    def uniform_per_sample(self, count: int) -> tf.Tensor:
        return tf.reshape(super().uniform_per_sample(self._steps * count), [-1, count])

    def normal_per_sample(self, count: int) -> tf.Tensor:
        return tf.reshape(super().normal_per_sample(self._steps * count), [-1, count])


class _OnSteps(Networks):
    """What a loss gets. This is no field, so that a loss can still unpack the three."""

    share: tf.Tensor  # [batch * steps]

    def batch_mean(self, values: tf.Tensor) -> tf.Tensor:
        """Leaves out the places that hold no step."""
        share = tf.reshape(self.share, [-1] + [1] * (values.shape.rank - 1))
        weighted = tf.where(share > 0, share * tf.cast(values, tf.float32), 0.0)
        return tf.math.divide_no_nan(super().batch_mean(weighted), super().batch_mean(self.share))


def over_sequences(loss: LossFunction) -> LossFunction:
    """A sequence's loss is the sum of its steps' by their `share`, and its metrics are their means."""

    def sequence_loss(networks: Networks, batch: Any, key: Key) -> Loss:
        from hvd_rl.networks.recurrent.unrolling import recalled_steps

        online, share = networks.online, batch.share
        columns = recalled_steps(online, networks.target if online.agent.has_target else None, batch)
        usual = (RolloutBatch if online.agent.sampler.on_policy else Batch)._fields
        steps = collections.namedtuple("Batch", [*usual, *sorted(columns.keys() - usual)])(**columns)
        offered = _OnSteps(online, networks.target.as_target(), networks.settings)
        offered.share = tf.reshape(share, [-1])
        own = {field.name: getattr(key, field.name) for field in dataclasses.fields(key)}
        result = loss(offered, steps, _StepKey(**own, _steps=share.shape[1]))

        def counted(values: tf.Tensor) -> tf.Tensor:
            return tf.where(share > 0, tf.reshape(values, share.shape), 0.0)

        def mean(values: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(counted(values), 1) / tf.maximum(tf.reduce_sum(tf.sign(share), 1), 1)

        errors = tf.abs(result.priorities)
        priorities = _SHARE_OF_MAXIMUM * tf.reduce_max(counted(errors), 1) + (1 - _SHARE_OF_MAXIMUM) * mean(
            errors
        )
        losses = tf.reduce_sum(share * counted(result.losses), 1)
        return Loss(losses, priorities, {name: mean(own) for name, own in result.metrics.items()})

    return sequence_loss
