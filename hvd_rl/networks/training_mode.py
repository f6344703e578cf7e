"""One call of a loss on a rank's part of the batch, with the same result however the batch is split."""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hvd_rl.networks.batch_parts import Samples, among_filler, among_zeros, own_rows
from hvd_rl.networks.random_key import Key

active: contextvars.ContextVar["TrainingMode | None"] = contextvars.ContextVar("training", default=None)


class TrainingMode:
    """For this rank's `samples` of the job's batch, which have these weights."""

    def __init__(
        self,
        key: Key,
        samples: Samples,
        batch_size: int,
        weight: tf.Tensor,
        total: Callable[[Any], Any] | None,
    ) -> None:
        """`total` sums a tensor over the ranks that share the batch, if there are others."""
        self._key, self._samples, self._batch_size, self._weight = key, samples, batch_size, weight
        self._total, self._calls, self._draws = total, Counter[int](), 0
        self.collectives: list[tf.Tensor] = []
        self.trained: set[int] = set()  # ids of the torsos, heads and losses whose layers are in training
        self.penalties: dict[int, list[tf.Tensor]] = {}  # of their regularisers, by the same ids
        self.roots: dict[int, Any] = {}  # the user's outermost layers that have been called

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """Over the first axis and the job's batch, each sample weighted as its loss is."""
        values = tf.cast(values, tf.float32)
        by_sample = tf.reduce_mean(tf.reshape(values, [len(self._samples), -1, *values.shape[1:]]), 1)
        weighted = tf.reshape(by_sample, [len(self._samples), -1]) * self._weight[:, None]
        sums = tf.concat([tf.reduce_sum(weighted, 0), [tf.reduce_sum(self._weight)]], 0)
        if self._total:  # Every rank's loss depends on the sum, so the gradients are summed too.
            sums = tf.custom_gradient(self._summed_with_gradient)(sums)
        return tf.reshape(tf.math.divide_no_nan(sums[:-1], sums[-1]), values.shape[1:])

    def _summed_with_gradient(self, part: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return self._summed(part), lambda gradient: self._summed(tf.ensure_shape(gradient, part.shape))

    def _summed(self, own: tf.Tensor) -> tf.Tensor:
        assert self._total is not None
        # During the sum, the other replicas of this process call the same layers, in which Keras keeps losses.
        held = [(layer, layer._losses[:]) for root in self.roots.values() for layer in root._flatten_layers()]
        with tf.control_dependencies(self.collectives[-1:]):  # one collective at a time
            # Horovod matches the ranks' tensors by name.
            self.collectives.append(self._total(tf.identity(own, name="over_ranks")))
        for layer, losses in held:
            layer._losses[:] = losses
        return self.collectives[-1]

    def add_penalties(self, layer: Any) -> None:
        """Those of its first call count."""
        if id(layer) not in self.penalties:
            self.penalties[id(layer)] = [tf.reduce_sum(tf.cast(own, tf.float32)) for own in layer.losses]

    def first_call(self, layer: Any) -> bool:
        self._calls[id(layer)] += 1
        return self._calls[id(layer)] == 1

    def next_seed(self) -> tf.Tensor:
        self._draws += 1
        return self._key.fold(f"layers/{self._draws}").seed()

    def on_padded_batch(self, call: Callable[..., Any], inputs: Any) -> Any:
        """With filler for the other ranks' samples, so that a sample gets the same random numbers on any rank."""
        samples, size = self._samples, self._batch_size

        def padded(own: Any) -> Any:
            if not tf.is_tensor(own) or not own.shape.rank:
                return own
            own = own if own.shape[0] else tf.ensure_shape(own, [len(samples), *own.shape[1:]])
            return own if own.shape[0] % len(samples) else among_filler(own, samples, size)

        if len(samples) == size:
            return call(inputs)
        whole = tf.nest.map_structure(padded, inputs)
        return self._on_whole_batch(call, whole, self._among_zeros(self._weight), self._total)

    def on_gathered_batch(self, call: Callable[..., Any], batch: Any) -> Any:
        """With the other ranks' samples themselves. `call` returns values per sample, and this rank keeps its own."""

        def gathered(own: tf.Tensor) -> tf.Tensor:
            exact = tf.float32 if own.dtype == tf.float32 or own.dtype.size < 4 else tf.float64
            return tf.cast(self._summed(self._among_zeros(tf.cast(own, exact))), own.dtype)

        if not self._total:
            return call(batch)
        whole, weight = tf.nest.map_structure(gathered, (batch, self._weight))
        return self._on_whole_batch(call, whole, weight, None)

    def _among_zeros(self, own: tf.Tensor) -> tf.Tensor:
        return among_zeros(own, self._samples, self._batch_size)

    def _on_whole_batch(self, call: Callable[..., Any], inputs: Any, weight: tf.Tensor, total: Any) -> Any:
        samples, size = self._samples, self._batch_size

        def own_part(whole: Any) -> Any:
            if not tf.is_tensor(whole) or not whole.shape.rank:
                return whole
            return own_rows(whole, samples, (whole.shape[0] or size) // size)

        before = samples, self._weight, self._total
        self._samples, self._weight, self._total = range(size), weight, total
        try:
            return tf.nest.map_structure(own_part, call(inputs))
        finally:
            self._samples, self._weight, self._total = before


@contextlib.contextmanager
def running_in(mode: TrainingMode | None) -> Iterator[None]:
    token = active.set(mode)
    try:
        yield
    finally:
        active.reset(token)
