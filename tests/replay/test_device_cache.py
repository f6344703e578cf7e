"""The code that gathers batches on a GPU, run on the CPU for its numbers."""

import contextlib

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.device_cache import DeviceCache
from hvd_rl.replay.input_pipeline import InputPipeline
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

SHAPES = {
    "uint8": (5, 7),
    "float32": (3,),
    "float64": (2, 1),
    "bool": (3, 3, 2),
    "int64": (),
    "int32": (2,),
    "int8": (1,),
}
TASK = TaskSpec(ObservationSpec(tuple(Field((d,), shape, d) for d, shape in SHAPES.items())), ActionSpec(2))


def episode(generator):
    steps = generator.integers(1, 7)
    frames = tuple(
        generator.normal(0, 50, (steps + 1, *shape)).clip(0).astype(d) for d, shape in SHAPES.items()
    )
    return Episode(
        0, frames, generator.integers(0, 2, steps), generator.random(steps), generator.random() < 0.5
    )


def test_the_mirror_gives_the_host_s_batches_bit_for_bit_across_episodes_and_wrap_around():
    tf, generator = import_tensorflow(), np.random.default_rng(0)
    buffer = ReplayBuffer.empty(row_columns(TASK), [23, 40, 31], 4, 2)
    replay = ReplaySampler(buffer, hvd_rl.load_config("cartpole", ["agent.n_step=3"]), 100, Ranks())
    device_cache = DeviceCache(buffer, [field.name for field in TASK.observation.fields], "/CPU:0")
    with contextlib.ExitStack() as held:
        feeds = [
            InputPipeline(buffer, TASK.observation, 2, Ranks(), device_cache=own)
            for own in (None, device_cache)
        ]
        for pipeline in feeds:
            held.callback(pipeline.close)
        for number, episodes in enumerate([2, 1, 9, 0, 60, 5, 5]):  # 60 lap every ring
            for _ in range(episodes):
                rows = episode_rows(episode(generator), TASK)
                replay.add(np.full(len(rows["kind"]), generator.integers(3)), rows)
            device_cache.catch_up()
            drawn = replay.draw(range(2 * number, 2 * number + 2))
            host, device = (
                [leaf.numpy() for leaf in tf.nest.flatten(next(pipeline.chunks(drawn))[0])]
                for pipeline in feeds
            )
            assert [(a.dtype, a.shape, a.tobytes()) for a in device] == [
                (a.dtype, a.shape, a.tobytes()) for a in host
            ]
    assert (buffer.heads > 2 * buffer.capacities).all()
    assert (drawn.frames["observation"] == 0).any(), "some stacks have to begin an episode"
