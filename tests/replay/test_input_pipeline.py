"""The input pipeline reuses its memory, and gathers large batches in parallel. Neither may change a batch."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay import aligned_memory
from hvd_rl.replay.aligned_memory import AlignedArrayPool
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.input_pipeline import InputPipeline
from hvd_rl.specs.spaces import Field, ObservationSpec

SPEC = ObservationSpec((Field((), (84, 84), "uint8"),))
FRAMES = np.random.default_rng(0).integers(0, 256, (200, 84, 84), np.uint8)


def pipeline_of_frames(updates):
    arrays = {"observation": FRAMES, "kind": np.ones(len(FRAMES))}
    buffer = ReplayBuffer.over(arrays, frame_stack=4, action_count=2)
    return InputPipeline(buffer, SPEC, updates, Ranks())


def draw(seed, updates, samples):
    before, after = np.random.default_rng(seed).integers(0, len(FRAMES), (2, updates, samples, 4))
    weight = np.arange(updates, dtype=np.float32)[:, None].repeat(samples, 1)
    return Transitions({"weight": weight}, {"observation": before, "next_observation": after})


def test_memory_is_used_again_only_when_its_last_view_is_gone():
    pool = AlignedArrayPool()
    dtype = np.dtype("float32")
    first = pool.empty((3, 5), dtype)
    address = first.ctypes.data
    view = first[1:].T
    del first
    second = pool.empty((3, 5), dtype)
    assert not np.shares_memory(second, view)
    del view
    assert pool.empty((3, 5), dtype).ctypes.data == address
    assert address % 64 == 0


@pytest.mark.parametrize("samples", [32, 160])  # several updates in a chunk; two threads
def test_chunks_come_in_order_and_stay_as_they_were_while_they_are_held(samples):
    pipeline = pipeline_of_frames(8)
    held = []
    for seed, wanted in enumerate([None, 1, None, 2, None]):  # some rounds end early
        drawn = draw(seed, 8, samples)
        with contextlib.closing(pipeline.chunks(drawn)) as chunks:
            for number, (chunk, count) in enumerate(itertools.islice(chunks, wanted)):
                if number % 3 == seed % 2:
                    held.append((chunk, drawn, number * pipeline.chunk_updates + np.arange(count)))
    assert len(held) >= 4
    for chunk, drawn, updates in held:
        assert np.array_equal(chunk["weight"], drawn.columns["weight"][updates])
        for name, slots in drawn.frames.items():
            assert np.array_equal(chunk[name][0], FRAMES[slots[updates]])


def test_a_long_run_allocates_only_a_few_arrays(monkeypatch):
    allocate = mock.Mock(wraps=aligned_memory._allocate_aligned)
    monkeypatch.setattr(aligned_memory, "_allocate_aligned", allocate)
    pipeline = pipeline_of_frames(20)
    for seed in range(5):
        assert sum(count for _, count in pipeline.chunks(draw(seed, 20, 160))) == 20
    assert 2 <= allocate.call_count <= 16  # for 200 arrays
