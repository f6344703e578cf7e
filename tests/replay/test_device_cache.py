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
FIELDS = tuple(Field((dtype,), shape, dtype) for dtype, shape in SHAPES.items())
TASK = TaskSpec(ObservationSpec(FIELDS), ActionSpec(2))


def random_episode(generator):
    steps = generator.integers(1, 7)
    observations = tuple(
        generator.normal(0, 50, (steps + 1, *field.shape)).clip(0).astype(field.dtype) for field in FIELDS
    )
    return Episode(
        id=0,
        observations=observations,
        actions=generator.integers(0, 2, steps),
        rewards=generator.random(steps),
        terminated=generator.random() < 0.5,
    )


def first_chunk(pipeline, drawn):
    """Returns the dtype, shape and bytes of each array in a draw's first chunk."""
    chunk, _ = next(pipeline.chunks(drawn))
    arrays = [tensor.numpy() for tensor in import_tensorflow().nest.flatten(chunk)]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def test_the_device_cache_gives_the_host_s_batches_bit_for_bit_across_episodes_and_wrap_around():
    import_tensorflow()
    generator = np.random.default_rng(0)
    buffer = ReplayBuffer.empty(row_columns(TASK), [23, 40, 31], frame_stack=4, action_count=2)
    sampler = ReplaySampler(buffer, hvd_rl.load_config("cartpole", ["agent.n_step=3"]), 100, Ranks())
    device_cache = DeviceCache(buffer, [field.name for field in FIELDS], "/CPU:0")
    from_host = InputPipeline(buffer, TASK.observation, 2, Ranks())
    from_cache = InputPipeline(buffer, TASK.observation, 2, Ranks(), device_cache=device_cache)
    with contextlib.closing(from_host), contextlib.closing(from_cache):
        for round_number, episodes in enumerate([2, 1, 9, 0, 60, 5, 5]):  # 60 lap every ring
            for _ in range(episodes):
                rows = episode_rows(random_episode(generator), TASK)
                sampler.add(np.full(len(rows["kind"]), generator.integers(3)), rows)
            device_cache.catch_up()
            drawn = sampler.draw(range(2 * round_number, 2 * round_number + 2))
            assert first_chunk(from_cache, drawn) == first_chunk(from_host, drawn)
    assert (buffer.heads > 2 * buffer.capacities).all()
    assert (drawn.frames["observation"] == 0).any(), "some stacks have to begin an episode"
