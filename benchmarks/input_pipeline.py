"""Measures how many Atari batches of 512 the input pipeline delivers with no learner, which bounds a GPU's rate.

python benchmarks/input_pipeline.py
"""

import time
from collections.abc import Callable

import numpy as np
from harness import spread

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.input_pipeline import InputPipeline
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

TASK = TaskSpec(ObservationSpec((Field((), (84, 84), "uint8"),)), ActionSpec(6))
FRAME_STACK = 4
BATCH_SIZE = 512
CAPACITY = 100_000
EPISODE_STEPS = 999
ROUND_UPDATES = 16
UPDATES = 6 * ROUND_UPDATES
REPEATS = 3


def full_sampler(ranks: Ranks, generator: np.random.Generator) -> ReplaySampler:
    """Returns a sampler whose buffer is full of copies of one random episode."""
    buffer = ReplayBuffer.empty(row_columns(TASK), [CAPACITY], FRAME_STACK, TASK.action.count)
    sampler = ReplaySampler(buffer, hvd_rl.load_config("atari-large-batch"), 1, ranks)
    frames = generator.integers(0, 256, (EPISODE_STEPS + 1, 84, 84), np.uint8)
    episode = Episode(0, (frames,), np.zeros(EPISODE_STEPS, int), np.zeros(EPISODE_STEPS), terminated=True)
    rows = episode_rows(episode, TASK)
    for _ in range(CAPACITY // len(frames)):
        sampler.add(np.zeros(len(frames), int), rows)
    return sampler


def batches_per_second(gather_all: Callable[[], None]) -> float:
    began = time.perf_counter()
    gather_all()
    return UPDATES / (time.perf_counter() - began)


def main() -> None:
    ranks = Ranks()
    generator = np.random.default_rng(0)
    sampler = full_sampler(ranks, generator)
    pipeline = InputPipeline(sampler.buffer, TASK.observation, ROUND_UPDATES, ranks)
    frames = sampler.buffer.arrays["observation"]

    def through_pipeline() -> None:
        for start in range(0, UPDATES, ROUND_UPDATES):
            for _ in pipeline.chunks(sampler.draw(range(start, start + ROUND_UPDATES))):
                pass

    def bare_gather() -> None:
        for _ in range(2 * UPDATES):  # the observation, and the next
            first_slots = generator.integers(0, CAPACITY - FRAME_STACK, (BATCH_SIZE, 1))
            frames.take(first_slots + np.arange(FRAME_STACK), axis=0)

    through_pipeline()  # to warm up
    bare_gather()
    pipeline_rates = np.zeros(REPEATS)
    bare_rates = np.zeros(REPEATS)
    for repeat in range(REPEATS):
        pipeline_rates[repeat] = batches_per_second(through_pipeline)
        bare_rates[repeat] = batches_per_second(bare_gather)
    ratio = spread(pipeline_rates / bare_rates, ".0%")
    print(f"tf.data {spread(pipeline_rates)} batches/s, NumPy {spread(bare_rates)}: {ratio}")


if __name__ == "__main__":
    main()
