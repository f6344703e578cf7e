"""The feed uses its memory again, and gathers large batches in parallel. Neither may change a batch."""

import contextlib
import itertools

import numpy as np
import pytest

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay import aligned_memory as buffers_module
from hvd_rl.replay.aligned_memory import Buffers
from hvd_rl.replay.buffer import ReplayBuffer, Transitions
from hvd_rl.replay.input_pipeline import InputPipeline
from hvd_rl.specs.spaces import Field, ObservationSpec

SPEC = ObservationSpec((Field((), (84, 84), "uint8"),))
FRAMES = np.random.default_rng(0).integers(0, 256, (200, 84, 84), np.uint8)


def feed_of_frames(updates):
    return InputPipeline(
        ReplayBuffer.over({"observation": FRAMES, "kind": np.ones(len(FRAMES))}, 4, 2), SPEC, updates, Ranks()
    )


def draw(seed, updates, samples):
    before, after = np.random.default_rng(seed).integers(0, len(FRAMES), (2, updates, samples, 4))
    weight = np.arange(updates, dtype=np.float32)[:, None].repeat(samples, 1)
    return Transitions({"weight": weight}, {"observation": before, "next_observation": after})


def test_memory_is_used_again_only_when_its_last_view_is_gone():
    buffers, dtype = Buffers(), np.dtype("float32")
    first = buffers.empty((3, 5), dtype)
    address, view = first.ctypes.data, first[1:].T
    del first
    second = buffers.empty((3, 5), dtype)
    assert not np.shares_memory(second, view)
    del view
    assert buffers.empty((3, 5), dtype).ctypes.data == address
    assert address % 64 == 0


@pytest.mark.parametrize("samples", [32, 160])  # several updates in a chunk; two threads
def test_chunks_come_in_order_and_stay_as_they_were_while_they_are_held(samples):
    pipeline, held = feed_of_frames(8), []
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


def test_a_long_run_needs_only_a_few_buffers(monkeypatch):
    made, aligned = [], buffers_module._aligned
    monkeypatch.setattr(buffers_module, "_aligned", lambda size: made.append(size) or aligned(size))
    pipeline = feed_of_frames(20)
    for seed in range(5):
        assert sum(count for _, count in pipeline.chunks(draw(seed, 20, 160))) == 20
    assert 2 <= len(made) <= 16  # of 200 arrays
