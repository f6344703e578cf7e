"""What updates report, and the only code that knows how it is laid out in a flat tensor.

Statistics travel flat because each tensor costs something: a message between ranks, or a download from a GPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.plugins.losses import MAX_METRICS

_METRIC_SLOTS = MAX_METRICS + 2  # the learner adds `loss` and `regularization`
_SCALARS = 4  # the fields of UpdateStats that come before its two vectors


class UpdateStats(NamedTuple):
    """One objective's statistics. Adding two packed ones adds each field, over replicas or over updates.

    The fields are float tensors inside the update loop, and NumPy's floats outside it. A flag is set if above 0.
    """

    updates_remaining: Any  # a chunk starts with its count, and each update adds -1
    kl_exceeded: Any  # the policy has passed agent.max_kl
    gradient_norm: Any  # before clipping
    stop: Any  # a replica was asked to stop
    loss_not_finite: Any  # [replicas]
    metrics: Any  # [slots], in the order of the objective's metric names

    @classmethod
    def before_chunk(cls, count: tf.Tensor, replicas: int) -> "UpdateStats":
        return cls(
            updates_remaining=count,
            kl_exceeded=0.0,
            gradient_norm=0.0,
            stop=0.0,
            loss_not_finite=tf.zeros(replicas),
            metrics=tf.zeros(_METRIC_SLOTS),
        )

    @classmethod
    def of_replica(
        cls, stop: tf.Tensor, loss_not_finite: tf.Tensor, metrics: Sequence[tf.Tensor]
    ) -> "UpdateStats":
        """Returns what a replica knows before the gradients are summed."""
        unused = tf.zeros(_METRIC_SLOTS - len(metrics))
        return cls(
            updates_remaining=0.0,
            kl_exceeded=0.0,
            gradient_norm=0.0,
            stop=stop,
            loss_not_finite=loss_not_finite,
            metrics=tf.concat([tf.stack(metrics), unused], 0),
        )

    def pack(self) -> tf.Tensor:
        return tf.concat([tf.stack(self[:_SCALARS]), self.loss_not_finite, self.metrics], 0)

    @classmethod
    def unpack(cls, flat: tf.Tensor | np.ndarray) -> "UpdateStats":
        return cls(flat[0], flat[1], flat[2], flat[3], flat[_SCALARS:-_METRIC_SLOTS], flat[-_METRIC_SLOTS:])

    def halts(self) -> tf.Tensor:
        """Returns whether the rest of the chunk has to be left out."""
        flags = self.kl_exceeded + self.stop + tf.reduce_sum(self.loss_not_finite)
        return tf.not_equal(flags, 0) | ~tf.math.is_finite(self.gradient_norm)


class ChunkRequest(NamedTuple):
    """What the host asks of a chunk, as floats on the device."""

    count: Any  # of updates
    stop: Any

    def pack(self) -> tf.Tensor:
        return tf.constant(self, tf.float32)

    @classmethod
    def unpack(cls, flat: tf.Tensor) -> "ChunkRequest":
        return cls(flat[0], flat[1])


class LoopState(NamedTuple):
    """The update loop's carried state. It is equal on all replicas, but for the priorities."""

    running: tf.Tensor  # 1 or 0, because a graph's loop would fetch a bool from the GPU at every turn
    stats: tuple[tf.Tensor, ...]  # each objective's packed UpdateStats, summed over the updates so far
    priorities: tf.Tensor  # [updates, samples]

    def pack_result(self) -> tf.Tensor:
        return tf.concat([*self.stats, tf.reshape(self.priorities, [-1])], 0)


def unpack_result(
    flat: np.ndarray, objectives: int, shape: tf.TensorShape
) -> tuple[list[UpdateStats], np.ndarray]:
    """Returns each objective's statistics, and the priorities, which have this `shape`."""
    stats, priorities = np.split(flat, [-shape.num_elements()])
    return [UpdateStats.unpack(row) for row in stats.reshape(objectives, -1)], priorities.reshape(shape)


class ChunkResult(NamedTuple):
    """What a chunk of updates did. It is equal on all ranks, but for the priorities and the time."""

    updates: int
    metrics: dict[str, float]  # summed over the updates
    priorities: np.ndarray  # [updates, samples]
    stop: bool = False  # some rank was asked to stop
    kl_exceeded: bool = False
    not_finite: str | None = None  # what was not finite, and where
    allreduce_seconds: float = 0.0
