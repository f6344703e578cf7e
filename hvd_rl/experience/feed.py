"""The tf.data pipeline that gathers a round's batches from the store, in chunks of several updates."""

from collections.abc import Generator
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.experience.store import Store, Transitions
from hvd_rl.specs.spaces import ObservationSpec

# A chunk is one graph call, which no signal can interrupt, so it has to stay short.
_MAX_CHUNK_UPDATES = 64
_MAX_CHUNK_BYTES = 8 << 20
_LARGE_BATCH_THREADS = 2


class Feed:
    """Indices are drawn beforehand, so nothing here is random and reading ahead cannot go stale."""

    def __init__(self, store: Store, spec: ObservationSpec, round_updates: int) -> None:
        self._store, self._names = store, [field.name for field in spec.fields]
        self._round_updates = round_updates
        self._drawn: Transitions | None = None
        self._dataset: Any = None
        self.chunk_updates = 1

    def chunks(self, drawn: Transitions) -> Generator[tuple[dict[str, Any], int], None, None]:
        """Tensors of [chunk_updates, samples, ...], and how many of those updates are not padding.

        When this generator ends or is closed, nothing is reading the store any more.
        """
        if self._dataset is None:
            self._build(drawn)
        self._drawn = drawn
        total = len(drawn.columns["weight"])
        iterator = iter(self._dataset)
        try:
            for start in range(0, total, self.chunk_updates):
                yield next(iterator), min(self.chunk_updates, total - start)
        finally:
            self._drawn = None
            for _ in iterator:
                pass

    def _build(self, drawn: Transitions) -> None:
        size = sum(leaf.nbytes for leaf in tf.nest.flatten(self._gather(drawn, 0)))
        most = max(1, min(_MAX_CHUNK_UPDATES, _MAX_CHUNK_BYTES // size))
        self.chunk_updates = -(-self._round_updates // -(-self._round_updates // most))  # the least padding
        example = self._gather(drawn, 0)
        dtypes = [tf.as_dtype(leaf.dtype) for leaf in tf.nest.flatten(example)]

        def more(start: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.numpy_function(self._has, [start], tf.bool), [])

        def gather(start: tf.Tensor) -> Any:
            leaves = tf.nest.pack_sequence_as(example, tf.numpy_function(self._leaves, [start], dtypes))
            return tf.nest.map_structure(
                lambda leaf, like: tf.ensure_shape(leaf, like.shape), leaves, example
            )

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False  # they cost time every round
        threads = _LARGE_BATCH_THREADS if size > _MAX_CHUNK_BYTES else None
        options.threading.private_threadpool_size = threads or 1
        with tf.device("/CPU:0"):
            starts = tf.data.Dataset.range(0, 1 << 40, self.chunk_updates)
            starts = starts.take_while(tf.autograph.experimental.do_not_convert(more))
            chunks = starts.map(tf.autograph.experimental.do_not_convert(gather), threads)
            self._dataset = chunks.prefetch(1).with_options(options)

    def _has(self, start: int) -> bool:
        if (drawn := self._drawn) is None:
            return False
        self._current = drawn  # the pipeline's own reference, which outlives an early end
        return start < len(drawn.columns["weight"])

    def _leaves(self, start: int) -> list[np.ndarray]:
        return tf.nest.flatten(self._gather(self._current, start))

    def _gather(self, drawn: Transitions, start: int) -> dict[str, Any]:
        last = len(drawn.columns["weight"]) - 1
        updates = np.minimum(np.arange(start, start + self.chunk_updates), last)
        chunk: dict[str, Any] = {name: column[updates] for name, column in drawn.columns.items()}
        for name, slots in drawn.frames.items():
            chunk[name] = self._store.observations(self._names, slots[updates])
        return chunk
