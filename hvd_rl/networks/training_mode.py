"""Gives one call of a loss the same result, however the job's batch is split among replicas.

Two things in a loss reach beyond a single sample. Means over the batch, as in BatchNorm, are summed over the
replicas. Random numbers are drawn from a key for the whole batch, and each replica keeps its rows.
`user_layers.py` makes Keras' layers ask the active mode for both.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from hvd_rl.networks import keras_internals
from hvd_rl.networks.batch_parts import Samples, among_filler, among_zeros, rows_of_samples
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.xla_cache import with_own_gradient

SumOverReplicas = Callable[[tf.Tensor], tf.Tensor]

_active_mode: contextvars.ContextVar["TrainingMode | None"] = contextvars.ContextVar("mode", default=None)


class TrainingMode:
    """The context of one call of a loss, on this replica's `samples` of the job's batch."""

    def __init__(
        self,
        key: Key,
        samples: Samples,
        batch_size: int,
        sample_weights: tf.Tensor,
        sum_over_replicas: SumOverReplicas | None,
    ) -> None:
        """`sum_over_replicas` is None if no other replica shares the batch."""
        self._key = key
        self._samples = samples
        self._batch_size = batch_size
        self._sample_weights = sample_weights
        self._sum_over_replicas = sum_over_replicas
        self._seeds_drawn = 0
        self.collectives: list[tf.Tensor] = []  # the results of the sums over replicas so far, in order
        # Layers are known by their `id`. A root is an outermost one: a torso, a head or a loss.
        self._training_roots: set[int] = set()
        self._called_roots: dict[int, keras.layers.Layer] = {}
        self._updated_layers: set[int] = set()
        self._penalties: dict[int, list[tf.Tensor]] = {}

    # Layers

    def train(self, root: keras.layers.Layer) -> None:
        """Puts a head or a loss, with all the layers inside it, into training mode."""
        self._training_roots.add(id(root))

    def is_training(self, root: keras.layers.Layer) -> bool:
        return id(root) in self._training_roots

    def note_call(self, root: keras.layers.Layer) -> None:
        self._called_roots[id(root)] = root

    def claim_update(self, layer: keras.layers.Layer) -> bool:
        """Returns True only the first time, since a layer's state moves once however often the loss calls it."""
        is_first = id(layer) not in self._updated_layers
        self._updated_layers.add(id(layer))
        return is_first

    def add_penalties(self, root: keras.layers.Layer) -> None:
        """Collects the terms of its regularisers and of `add_loss`. Only those of its first call count."""
        if id(root) not in self._penalties:
            self._penalties[id(root)] = [tf.reduce_sum(tf.cast(term, tf.float32)) for term in root.losses]

    @property
    def penalties(self) -> list[tf.Tensor]:
        """The scalars that have to be added to each sample's loss."""
        return [term for terms in self._penalties.values() for term in terms]

    def next_seed(self) -> tf.Tensor:
        """Returns the seed for the next random draw of a Keras layer. It is equal on all replicas."""
        self._seeds_drawn += 1
        return self._key.fold(f"layers/{self._seeds_drawn}").seed()

    # Sums over the job's batch

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the mean over the first axis and the job's batch, with each sample weighted as its loss is."""
        values = tf.cast(values, tf.float32)
        count = len(self._samples)
        by_sample = tf.reduce_mean(tf.reshape(values, [count, -1, *values.shape[1:]]), 1)
        weighted = tf.reshape(by_sample, [count, -1]) * self._sample_weights[:, None]
        # The sum of the weights travels as the last element, so that one collective does for both.
        sums = tf.concat([tf.reduce_sum(weighted, 0), [tf.reduce_sum(self._sample_weights)]], 0)
        if self._sum_over_replicas:
            sums = with_own_gradient(self._sum_with_gradient, sums)
        return tf.reshape(tf.math.divide_no_nan(sums[:-1], sums[-1]), values.shape[1:])

    def _sum_with_gradient(self, part: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """Returns the sum and its gradient. Every replica's loss depends on the sum, so that is a sum too."""
        return self._sum(part), lambda gradient: self._sum(tf.ensure_shape(gradient, part.shape))

    def _sum(self, part: tf.Tensor) -> tf.Tensor:
        assert self._sum_over_replicas is not None
        with (
            # While this replica waits, the others of its process call the same layers.
            keras_internals.keeping_losses(self._called_roots.values()),
            tf.control_dependencies(self.collectives[-1:]),  # one collective at a time
        ):
            # Horovod matches the ranks' tensors by name.
            total = self._sum_over_replicas(tf.identity(part, name="over_ranks"))
        self.collectives.append(total)
        return total

    # Calls on the whole batch

    def on_padded_batch(self, call: Callable[[Any], Any], inputs: Any) -> Any:
        """Returns `call(inputs)`, computed with filler in the places of the other replicas' samples.

        So a sample gets the same random numbers on whichever replica it is.
        """
        count = len(self._samples)
        if count == self._batch_size:
            return call(inputs)

        def padded(value: Any) -> Any:
            if not _has_rows(value):
                return value
            if not value.shape[0]:
                value = tf.ensure_shape(value, [count, *value.shape[1:]])
            if value.shape[0] % count:  # its rows are not the samples'
                return value
            return among_filler(value, self._samples, self._batch_size)

        whole_inputs = tf.nest.map_structure(padded, inputs)
        whole_weights = among_zeros(self._sample_weights, self._samples, self._batch_size)
        return self._on_whole_batch(call, whole_inputs, whole_weights, self._sum_over_replicas)

    def on_gathered_batch(self, call: Callable[[Any], Any], batch: Any) -> Any:
        """Calls `call` on the samples of all replicas, and returns the rows of this one's."""
        if not self._sum_over_replicas:
            return call(batch)

        def gathered(column: tf.Tensor) -> tf.Tensor:
            fits_float32 = column.dtype == tf.float32 or column.dtype.size < 4
            floats = tf.cast(column, tf.float32 if fits_float32 else tf.float64)
            return tf.cast(self._sum(among_zeros(floats, self._samples, self._batch_size)), column.dtype)

        whole_batch, whole_weights = tf.nest.map_structure(gathered, (batch, self._sample_weights))
        return self._on_whole_batch(call, whole_batch, whole_weights, None)

    def _on_whole_batch(
        self,
        call: Callable[[Any], Any],
        inputs: Any,
        sample_weights: tf.Tensor,
        sum_over_replicas: SumOverReplicas | None,
    ) -> Any:
        """Calls `call` as if this replica held the whole batch, and returns the rows of its real samples."""
        samples = self._samples
        previous_weights = self._sample_weights
        previous_sum = self._sum_over_replicas

        def real_rows(value: Any) -> Any:
            if not _has_rows(value):
                return value
            rows = value.shape[0] or self._batch_size
            return rows_of_samples(value, samples, rows // self._batch_size)

        self._samples = range(self._batch_size)
        self._sample_weights = sample_weights
        self._sum_over_replicas = sum_over_replicas
        try:
            return tf.nest.map_structure(real_rows, call(inputs))
        finally:
            self._samples = samples
            self._sample_weights = previous_weights
            self._sum_over_replicas = previous_sum


def _has_rows(value: Any) -> bool:
    return tf.is_tensor(value) and bool(value.shape.rank)


class _KeyedSeeds:
    """Serves Keras as its default `SeedGenerator`, with the seeds of a mode."""

    def __init__(self, mode: TrainingMode) -> None:
        self._mode = mode

    def next(self, ordered: bool = True) -> tf.Tensor:
        return self._mode.next_seed()


def active_mode() -> TrainingMode | None:
    """Returns the mode of the loss that this thread is in, if it is in one."""
    return _active_mode.get()


@contextlib.contextmanager
def running_in(mode: TrainingMode) -> Iterator[None]:
    """Makes the mode the active one, and the source of the `keras.random` draws that name no seed."""
    token = _active_mode.set(mode)
    try:
        with keras_internals.default_seed_generator(_KeyedSeeds(mode)):
            yield
    finally:
        _active_mode.reset(token)
