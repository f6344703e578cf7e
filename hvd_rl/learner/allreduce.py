"""Sums the gradients and statistics of the replicas that share a batch.

`choose_gradient_sum` in `strategy.py` picks the kind:

    NoSum           one rank
    ShardedSum      CPU ranks, several on each host. It is in `sharding.py`, and is the direct sum for a small network
    DirectSum       other CPU ranks
    NegotiatedSum   GPUs, and wherever the direct sum cannot be had

A sum has three steps. `pack` and `unpack` can always run under XLA, and `sum` can if it `fits_in_xla`.
"""

import abc
import math
import statistics
import time
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.cluster.devices import Placement, ops_are_deterministic, picks_kernels_by_timing
from hvd_rl.cluster.direct import DirectExchange
from hvd_rl.learner.optimizers import Optimizer

_LARGE_FLOATS = 1 << 18
_TIMED_SUMS = 5


class GradientSum(abc.ABC):
    """How the replicas that share a batch add up their gradients."""

    replicas = 1
    index: int | tf.Tensor = 0  # of this replica
    fits_in_xla = True
    kernels_may_differ = False  # the replicas are GPUs without determinism
    description = ""
    total: Callable[[tf.Tensor], tf.Tensor] | None = None  # sums any tensor over the replicas

    def make_optimizer(
        self, rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]
    ) -> Optimizer:
        """Returns an optimizer that takes the gradients as `unpack` gives them."""
        return Optimizer(rule, weights)

    @abc.abstractmethod
    def pack(
        self, gradients: list[tf.Tensor], stats: tf.Tensor, optimizer: Optimizer, *, largest_first: bool
    ) -> list[tf.Tensor]:
        """Returns the buckets to sum. With `largest_first`, a large gradient may be a bucket of its own."""

    @abc.abstractmethod
    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns each bucket's sum over the replicas."""

    @abc.abstractmethod
    def unpack(self, buckets: list[tf.Tensor], optimizer: Optimizer) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the optimizer's gradients, and the packed statistics."""

    def seconds_spent(self, updates: int) -> float:
        """Returns the time that the `updates` since the last call spent on sums. All ranks call it together."""
        return 0.0


class NoSum(GradientSum):
    """A lone replica has nothing to add."""

    def pack(
        self, gradients: list[tf.Tensor], stats: tf.Tensor, optimizer: Optimizer, *, largest_first: bool
    ) -> list[tf.Tensor]:
        return [*gradients, stats]

    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        return buckets

    def unpack(self, buckets: list[tf.Tensor], optimizer: Optimizer) -> tuple[list[tf.Tensor], tf.Tensor]:
        return buckets[:-1], buckets[-1]


class BucketSum(GradientSum):
    """Several replicas sum one flat bucket, but for large gradients that go alone and so are never copied into it.

    In a convolutional network the largest gradient is the dense layer's, which is ready first. Alone, it can
    travel while the others are computed.
    """

    fits_in_xla = False

    def _places_alone(self, optimizer: Optimizer, largest_first: bool) -> list[int]:
        """Returns the places, among the optimizer's weights, of those whose gradients go alone."""
        sizes = [math.prod(weight.shape) for weight in optimizer.weights]
        return [sizes.index(max(sizes))] if largest_first and max(sizes) >= _LARGE_FLOATS else []

    def pack(
        self, gradients: list[tf.Tensor], stats: tf.Tensor, optimizer: Optimizer, *, largest_first: bool
    ) -> list[tf.Tensor]:
        alone = self._places_alone(optimizer, largest_first)
        rest = [tf.reshape(gradient, [-1]) for place, gradient in enumerate(gradients) if place not in alone]
        return [*(gradients[place] for place in alone), tf.concat([*rest, stats], 0)]

    def unpack(self, buckets: list[tf.Tensor], optimizer: Optimizer) -> tuple[list[tf.Tensor], tf.Tensor]:
        *large, flat = buckets
        gradients = dict(zip(self._places_alone(optimizer, largest_first=bool(large)), large, strict=True))
        shapes = {
            place: weight.shape for place, weight in enumerate(optimizer.weights) if place not in gradients
        }
        *parts, stats = tf.split(flat, [*map(math.prod, shapes.values()), -1])
        for (place, shape), part in zip(shapes.items(), parts, strict=True):
            gradients[place] = tf.reshape(part, tuple(shape))
        return [gradients[place] for place in sorted(gradients)], stats


class _RankSum(BucketSum):
    """A sum over Horovod's ranks, each of which is one replica."""

    def __init__(self, ranks: Ranks, allreduce: Allreduce) -> None:
        self.replicas = ranks.size
        self.index = ranks.rank
        self.total = allreduce
        self._allreduce = allreduce
        self.description = f"allreduce: {allreduce.description}"

    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        sums: list[tf.Tensor] = []
        for bucket in buckets:
            with tf.control_dependencies(sums[-1:]):  # one collective at a time
                sums.append(self._allreduce(bucket))
        return sums


class DirectSum(_RankSum):
    """The direct sum, for ranks on CPUs."""

    fits_in_xla = True

    def __init__(self, ranks: Ranks, allreduce: Allreduce, exchange: DirectExchange) -> None:
        super().__init__(ranks, allreduce)
        self.exchange = exchange
        self._reported_seconds = exchange.seconds

    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        # The cores do this sum's work themselves, so starting it during the backward pass would only disturb that.
        with tf.control_dependencies(buckets):
            return super().sum(buckets)

    def seconds_spent(self, updates: int) -> float:
        earlier = self._reported_seconds
        self._reported_seconds = self.exchange.seconds
        return self._reported_seconds - earlier


class NegotiatedSum(_RankSum):
    """Horovod's own allreduce, for GPUs and wherever the direct sum cannot be had."""

    def __init__(self, ranks: Ranks, allreduce: Allreduce, placement: Placement) -> None:
        super().__init__(ranks, allreduce)
        self._ranks = ranks
        self._device = placement.device
        self.kernels_may_differ = any(ranks.gather(picks_kernels_by_timing(placement)))
        # A GPU runs behind the host's clock, and op determinism refuses to read that. The time is then estimated.
        self._has_clock = not any(ranks.gather(placement.on_gpu or ops_are_deterministic()))
        with tf.device("/CPU:0"):
            self._seconds = tf.Variable(0, dtype=tf.float64)
        self._reported_seconds = 0.0
        self._estimate = 0.0  # of one update's seconds
        self._bucket_sizes: set[int] = set()

    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        self._bucket_sizes |= {bucket.shape.num_elements() for bucket in buckets}
        if not self._has_clock:
            return super().sum(buckets)
        began = _time_after(buckets)
        sums = super().sum(buckets)
        self._seconds.assign_add(_time_after(sums) - began)
        return sums

    def seconds_spent(self, updates: int) -> float:
        if not self._has_clock:
            if not self._estimate:
                self._estimate = sum(map(self._time_alone, sorted(self._bucket_sizes)))
            return updates * self._estimate
        earlier = self._reported_seconds
        self._reported_seconds = float(self._seconds.numpy())
        return self._reported_seconds - earlier

    def _time_alone(self, floats: int) -> float:
        """Returns the seconds that a sum of this many floats takes when nothing else runs."""
        seconds = []
        with tf.device(self._device), self._ranks.naming_lost_peers():
            bucket = tf.zeros(floats)
            for _ in range(_TIMED_SUMS):
                began = time.perf_counter()
                self._allreduce(bucket)[0].numpy()
                seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)


def _time_after(tensors: list[tf.Tensor]) -> tf.Tensor:
    with tf.control_dependencies(tensors):
        return tf.timestamp()
