"""The tf.data pipeline that gathers a round's batches from the replay buffer, in chunks of several updates."""

from __future__ import annotations

import collections
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.device_cache import DeviceCache
from hvd_rl.specs.spaces import ObservationSpec

# A chunk is one graph call, which no signal can interrupt, so it has to stay short.
_MAX_CHUNK_UPDATES = 64
_MAX_HOST_CHUNK_BYTES = 8 << 20
_MAX_UPLOADED_CHUNK_BYTES = 32 << 20
_MAX_CACHED_CHUNK_BYTES = 256 << 20
_LARGE_BATCH_THREADS = 2
_ENDLESS = 1 << 62

# Columns of [chunk_updates, samples, ...] by name. An observation is a tuple of them, one for each field.
Chunk = dict[str, Any]


def replacement_column(frames: str, field: str) -> str:
    """Returns the name of a column that a sampler may add, to stand in for one field of the frames of that name."""
    return f"{frames}:{field}"


class _ChunkRequest(NamedTuple):
    drawn: Transitions  # the whole round's samples
    first_update: int  # the chunk's place in them


class InputPipeline:
    """Gathers the observations of samples on background threads, while the learner works on earlier ones.

    The samples are drawn beforehand, so nothing here is random and reading ahead cannot go stale. With a device
    cache, the pipeline carries only the frames' slots and the small columns.

    One endless iterator serves all rounds, because a new one takes tens of milliseconds on a GPU. Each of its
    numbered elements claims the next request in a queue. Between rounds the queue is empty, so the elements that it
    reads ahead are empty too, and are skipped.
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
        self.device_cache = device_cache
        self.chunk_updates = 1  # settled by the first call of `chunks`
        self._buffer = buffer
        self._field_names = [field.name for field in spec.fields]
        self._period = period
        self._ranks = ranks
        self._device = device

        self._iterator: Iterator[Chunk] | None = None
        self._next_element = 0
        self._closed = False
        self._lock = threading.Lock()  # held while requests leave the queue
        self._queued: collections.deque[_ChunkRequest] = collections.deque()
        self._claimed: dict[int, _ChunkRequest | None] = {}  # by the element's number

    def observations(self, frame_slots: np.ndarray) -> tuple[np.ndarray | tf.Tensor, ...]:
        """Returns [..., frame_stack, *field.shape] for each field, from the device cache if there is one."""
        if self.device_cache:
            return self.device_cache.observations(frame_slots)
        return self._buffer.observations(self._field_names, frame_slots)

    def chunks(self, drawn: Transitions) -> Generator[tuple[Chunk, int], None, None]:
        """Yields each chunk of a round as tensors on the device, and how many of its updates are not padding.

        Once this generator has ended or is closed, nothing is reading the buffer. The first call is a collective.
        """
        if self._iterator is None:
            self._iterator = self._start(drawn)
        update_count = len(drawn.columns["weight"])
        starts = [update for update in range(update_count) if update % self._period % self.chunk_updates == 0]
        unread = len(starts)
        self._queued.extend(_ChunkRequest(drawn, start) for start in starts)
        try:
            for start, stop in itertools.pairwise([*starts, update_count]):
                unread -= 1
                chunk = self._with_cached_observations(self._next_chunk(), drawn)
                yield self._with_replaced_fields(chunk, drawn), stop - start
        finally:
            self._discard(unread)

    def close(self) -> None:
        """Ends the pipeline's threads, which must not call into an interpreter that is exiting."""
        self._closed = True
        if self._iterator is not None:
            for _ in self._iterator:
                pass

    # On the learner's thread

    def _next_chunk(self) -> Chunk:
        """Returns the next element that claimed a request."""
        assert self._iterator is not None
        while True:
            element = self._next_element
            self._next_element += 1
            chunk = next(self._iterator)
            if self._claimed.pop(element) is not None:
                return chunk

    def _discard(self, unread: int) -> None:
        """Cancels the unread chunks that are still queued, and waits for those that are being gathered."""
        with self._lock:
            in_flight = unread - len(self._queued)
            self._queued.clear()
        for _ in range(in_flight):
            self._next_chunk()

    def _with_cached_observations(self, chunk: Chunk, drawn: Transitions) -> Chunk:
        """With a device cache, moves the chunk to the device and replaces its slots with their frames."""
        if not self.device_cache:
            return chunk
        with tf.device(self._device):
            chunk = {name: tf.identity(column) for name, column in chunk.items()}
        return chunk | {name: self.device_cache.observations(chunk[name]) for name in drawn.frames}

    def _with_replaced_fields(self, chunk: Chunk, drawn: Transitions) -> Chunk:
        for name in drawn.frames:
            fields = zip(self._field_names, chunk[name], strict=True)
            chunk[name] = tuple(chunk.pop(replacement_column(name, field), leaf) for field, leaf in fields)
        return chunk

    # Building the pipeline, once

    @property
    def _uploads_observations(self) -> bool:
        return "GPU" in self._device and not self.device_cache

    def _start(self, drawn: Transitions) -> Iterator[Chunk]:
        """Settles the size of a chunk, and returns the iterator, for samples that are shaped like these."""
        batch_bytes = self._batch_bytes(drawn)
        self.chunk_updates = self._agree_on_chunk_updates(batch_bytes)
        has_large_batches = batch_bytes > _MAX_HOST_CHUNK_BYTES and not self.device_cache
        parallel_calls = _LARGE_BATCH_THREADS if has_large_batches else None
        dataset = self._dataset(self._gather(_ChunkRequest(drawn, 0)), parallel_calls)
        if self._uploads_observations:
            dataset = dataset.apply(tf.data.experimental.prefetch_to_device(self._device, 1))
        return iter(dataset)

    def _batch_bytes(self, drawn: Transitions) -> int:
        """Returns the size of one update's batch, observations included."""
        frame_bytes = sum(self._buffer.arrays[name][0].nbytes for name in self._field_names)
        frame_count = sum(slots[0].size for slots in drawn.frames.values())
        column_bytes = sum(column[0].nbytes for column in drawn.columns.values())
        return column_bytes + frame_bytes * frame_count

    def _agree_on_chunk_updates(self, batch_bytes: int) -> int:
        """Returns the updates in a chunk: a period split evenly, for the least padding, into the fewest chunks."""
        if self.device_cache:
            max_bytes = _MAX_CACHED_CHUNK_BYTES
        elif self._uploads_observations:
            max_bytes = _MAX_UPLOADED_CHUNK_BYTES
        else:
            max_bytes = _MAX_HOST_CHUNK_BYTES
        max_updates_here = max(1, min(_MAX_CHUNK_UPDATES, max_bytes // batch_bytes))
        # A halt takes effect at the end of a chunk, which therefore has to be the same update on all ranks.
        max_updates = min(self._ranks.gather(max_updates_here))
        chunks_per_period = math.ceil(self._period / max_updates)
        return math.ceil(self._period / chunks_per_period)

    def _dataset(self, example: Chunk, parallel_calls: int | None) -> tf.data.Dataset:
        """Returns a dataset of chunks like `example`, which ends when the pipeline is closed."""
        empty_leaves = [leaf[:0].copy() for leaf in tf.nest.flatten(example)]
        structure = tf.nest.map_structure(lambda leaf: None, example)

        def leaves_of(element: int) -> list[np.ndarray]:
            request = self._claimed[int(element)]
            return empty_leaves if request is None else tf.nest.flatten(self._gather(request))

        @tf.autograph.experimental.do_not_convert
        def claim(element: tf.Tensor) -> tf.Tensor:
            (is_open,) = _call_python(self._claim_request, element, [np.zeros((), bool)])
            return is_open

        @tf.autograph.experimental.do_not_convert
        def gather(element: tf.Tensor) -> Chunk:
            return tf.nest.pack_sequence_as(structure, _call_python(leaves_of, element, empty_leaves))

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.threading.private_threadpool_size = parallel_calls or 1
        with tf.device("/CPU:0"):
            # Elements claim their requests one by one, so chunks keep their order even if gathered in parallel.
            elements = tf.data.Dataset.range(_ENDLESS).take_while(claim)
            return elements.map(gather, num_parallel_calls=parallel_calls).prefetch(1).with_options(options)

    # On tf.data's threads

    def _claim_request(self, element: int) -> bool:
        """Gives the element the next request, if there is one. Returns whether the pipeline is still open."""
        with self._lock:
            self._claimed[int(element)] = self._queued.popleft() if self._queued else None
        return not self._closed

    def _gather(self, request: _ChunkRequest) -> Chunk:
        """Returns a chunk as NumPy arrays. One that overruns the round is padded with the round's last batch."""
        drawn = request.drawn
        last_update = len(drawn.columns["weight"]) - 1
        updates = np.arange(request.first_update, request.first_update + self.chunk_updates)
        updates = np.minimum(updates, last_update)
        chunk: Chunk = {name: column[updates] for name, column in drawn.columns.items()}
        for name, slots in drawn.frames.items():
            chunk[name] = slots[updates] if self.device_cache else self.observations(slots[updates])
        return chunk


def _call_python(
    function: Callable[[int], object], element: tf.Tensor, examples: list[np.ndarray]
) -> list[tf.Tensor]:
    """Calls `function` from a graph. Its results are like `examples`, but for the length of their first axis."""
    dtypes = [tf.as_dtype(example.dtype) for example in examples]
    shapes = [[None, *example.shape[1:]] if example.ndim else [] for example in examples]
    # Unless it is declared stateless, tf.data does not read ahead under op determinism.
    results = tf.nest.flatten(tf.numpy_function(function, [element], dtypes, stateful=False))
    return [tf.ensure_shape(result, shape) for result, shape in zip(results, shapes, strict=True)]
