"""The tf.data pipeline that gathers a round's batches from the store, in chunks of several updates."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.device_cache import DeviceCache
from hvd_rl.specs.spaces import ObservationSpec

# A chunk is one graph call, which no signal can interrupt, so it has to stay short.
_MAX_CHUNK_UPDATES = 64
_MAX_CHUNK_BYTES, _MAX_UPLOADED_BYTES, _MAX_MIRRORED_BYTES = 8 << 20, 32 << 20, 256 << 20
_LARGE_BATCH_THREADS = 2
_Work = tuple[Transitions, int]  # a round's draw, and a chunk's first update in it


class InputPipeline:
    """Indices are drawn beforehand, so nothing here is random and reading ahead cannot go stale.

    With a mirror the pipeline carries only indices and small columns. One iterator serves all rounds, because
    a new one takes tens of milliseconds on a GPU. Between rounds it reads ahead empty chunks, which are skipped.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        spec: ObservationSpec,
        period: int,
        ranks: Ranks,
        device: str = "/CPU:0",
        device_cache: DeviceCache | None = None,
    ) -> None:
        """No chunk reaches across a multiple of `period` updates."""
        self._buffer, self._names = buffer, [field.name for field in spec.fields]
        self._period, self._ranks, self._device, self.device_cache = period, ranks, device, device_cache
        self._lock, self._closed = threading.Lock(), False
        self._waiting: collections.deque[_Work] = collections.deque()
        self._begun: dict[int, _Work | None] = {}  # by the element's number
        self._iterator: Any = None
        self._taken, self.chunk_updates = 0, 1

    def observations(self, frame_slots: np.ndarray) -> tuple[Any, ...]:
        """One array of [..., frame_stack, *shape] per field, from wherever they are nearest."""
        if self.device_cache:
            return self.device_cache.observations(frame_slots)
        return self._buffer.observations(self._names, frame_slots)

    def chunks(self, drawn: Transitions) -> Generator[tuple[dict[str, Any], int], None, None]:
        """Tensors of [chunk_updates, samples, ...] on the device, and how many of those updates are not padding.

        When this generator ends or is closed, nothing is reading the store any more. The first call is a collective.
        """
        self._iterator = self._iterator or self._start(drawn)
        total = len(drawn.columns["weight"])
        starts = [start for start in range(total) if start % self._period % self.chunk_updates == 0]
        unread = len(starts)
        self._waiting.extend((drawn, start) for start in starts)
        try:
            for start, end in itertools.pairwise([*starts, total]):
                unread -= 1
                yield self._on_device(self._take(), drawn), end - start
        finally:
            with self._lock:
                unread -= len(self._waiting)
                self._waiting.clear()
            for _ in range(unread):
                self._take()

    def close(self) -> None:
        """Ends the pipeline's threads, which must not call into an interpreter that is exiting."""
        self._closed = True
        collections.deque(self._iterator or (), maxlen=0)

    def _take(self) -> dict[str, Any]:
        while True:
            number, self._taken = self._taken, self._taken + 1
            chunk = next(self._iterator)
            if self._begun.pop(number):
                return chunk

    def _on_device(self, chunk: dict[str, Any], drawn: Transitions) -> dict[str, Any]:
        if not self.device_cache:
            return chunk
        with tf.device(self._device):
            chunk = {name: tf.identity(column) for name, column in chunk.items()}
        return chunk | {name: self.device_cache.observations(chunk[name]) for name in drawn.frames}

    def _start(self, drawn: Transitions) -> Any:
        frame_bytes = sum(self._buffer.arrays[name][0].nbytes for name in self._names)
        size = sum(column[0].nbytes for column in drawn.columns.values())
        size += frame_bytes * sum(slots[0].size for slots in drawn.frames.values())
        uploads = "GPU" in self._device and not self.device_cache
        limit = (
            _MAX_MIRRORED_BYTES if self.device_cache else _MAX_UPLOADED_BYTES if uploads else _MAX_CHUNK_BYTES
        )
        # A halt takes effect at the end of a chunk, which therefore has to be the same update on all ranks.
        most = min(self._ranks.gather(max(1, min(_MAX_CHUNK_UPDATES, limit // size))))
        self.chunk_updates = -(-self._period // -(-self._period // most))  # the least padding
        example = self._gather(drawn, 0)
        self._empty = [leaf[:0].copy() for leaf in tf.nest.flatten(example)]
        structure = tf.nest.map_structure(lambda leaf: None, example)

        def begin(number: tf.Tensor) -> tf.Tensor:
            return _in_python(self._begin, number, [np.zeros((), bool)])[0]

        def gather(number: tf.Tensor) -> Any:
            return tf.nest.pack_sequence_as(structure, _in_python(self._leaves, number, self._empty))

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        threads = _LARGE_BATCH_THREADS if size > _MAX_CHUNK_BYTES and not self.device_cache else None
        options.threading.private_threadpool_size = threads or 1
        plain = tf.autograph.experimental.do_not_convert
        with tf.device("/CPU:0"):
            chunks = tf.data.Dataset.range(1 << 62).take_while(plain(begin)).map(plain(gather), threads)
            chunks = chunks.prefetch(1).with_options(options)
        if uploads:
            chunks = chunks.apply(tf.data.experimental.prefetch_to_device(self._device, 1))
        return iter(chunks)

    def _begin(self, number: int) -> bool:
        with self._lock:
            self._begun[int(number)] = self._waiting.popleft() if self._waiting else None
        return not self._closed

    def _leaves(self, number: int) -> list[np.ndarray]:
        work = self._begun[int(number)]
        return tf.nest.flatten(self._gather(*work)) if work else self._empty

    def _gather(self, drawn: Transitions, start: int) -> dict[str, Any]:
        last = len(drawn.columns["weight"]) - 1
        updates = np.minimum(np.arange(start, start + self.chunk_updates), last)
        chunk: dict[str, Any] = {name: column[updates] for name, column in drawn.columns.items()}
        for name, slots in drawn.frames.items():
            chunk[name] = slots[updates] if self.device_cache else self.observations(slots[updates])
        return chunk


def _in_python(function: Callable[[int], Any], number: tf.Tensor, likes: list[np.ndarray]) -> list[tf.Tensor]:
    """Declared stateless, or under op determinism tf.data would not read ahead."""
    results = tf.numpy_function(
        function, [number], [tf.as_dtype(like.dtype) for like in likes], stateful=False
    )
    shapes = [[None, *like.shape[1:]] if like.ndim else [] for like in likes]
    return list(map(tf.ensure_shape, tf.nest.flatten(results), shapes))
