"""Atari batches of 512 through tf.data with no learner, which is what bounds a GPU.

python benchmarks/feed.py
"""

import time

import numpy as np
from harness import spread

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

TASK = TaskSpec(ObservationSpec((Field((), (84, 84), "uint8"),)), ActionSpec(6))
STEPS, ROUND_UPDATES, ROUNDS = 100_000, 16, 6


def main() -> None:
    ranks, generator = Ranks(), np.random.default_rng(0)
    from hvd_rl.replay.buffer import ReplayBuffer
    from hvd_rl.replay.input_pipeline import InputPipeline
    from hvd_rl.replay.replay_sampler import ReplaySampler

    replay = ReplaySampler(
        ReplayBuffer.empty(row_columns(TASK), [STEPS], 4, 6),
        hvd_rl.load_config("atari-large-batch"),
        1,
        ranks,
    )
    frames = generator.integers(0, 256, (1000, 84, 84), np.uint8)
    rows = episode_rows(Episode(0, (frames,), np.zeros(999, int), np.zeros(999), True), TASK)
    for _ in range(STEPS // 1000):
        replay.add(np.zeros(1000, int), rows)
    pipeline, stored = (
        InputPipeline(replay.buffer, TASK.observation, ROUND_UPDATES, ranks),
        replay.buffer.arrays["observation"],
    )

    def through_tf_data() -> None:
        for start in range(0, ROUNDS * ROUND_UPDATES, ROUND_UPDATES):
            for _ in pipeline.chunks(replay.draw(range(start, start + ROUND_UPDATES))):
                pass

    def bare_gather() -> None:
        for _ in range(2 * ROUNDS * ROUND_UPDATES):  # the observation, and the next
            stored.take(generator.integers(0, STEPS - 4, (512, 1)) + np.arange(4), axis=0)

    rates = np.zeros((4, 2))
    for turn, side in np.ndindex(rates.shape):
        began = time.perf_counter()
        (through_tf_data, bare_gather)[side]()
        rates[turn, side] = ROUNDS * ROUND_UPDATES / (time.perf_counter() - began)
    ours, bare = rates[1:].T
    print(f"tf.data {spread(ours)} batches/s, NumPy {spread(bare)}: {spread(ours / bare, '.0%')}")


if __name__ == "__main__":
    main()
