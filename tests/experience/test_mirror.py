"""The code that gathers batches on a GPU, run on the CPU for its numbers."""

import contextlib

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.experience.feed import Feed
from hvd_rl.experience.mirror import Mirror
from hvd_rl.experience.replay import Replay
from hvd_rl.experience.store import Store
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
    store = Store.empty(row_columns(TASK), [23, 40, 31], 4, 2)
    replay = Replay(store, hvd_rl.load_config("cartpole", ["agent.n_step=3"]), 100, Ranks())
    mirror = Mirror(store, [field.name for field in TASK.observation.fields], "/CPU:0")
    with contextlib.ExitStack() as held:
        feeds = [Feed(store, TASK.observation, 2, Ranks(), mirror=own) for own in (None, mirror)]
        for feed in feeds:
            held.callback(feed.close)
        for number, episodes in enumerate([2, 1, 9, 0, 60, 5, 5]):  # 60 lap every ring
            for _ in range(episodes):
                rows = episode_rows(episode(generator), TASK)
                replay.add(np.full(len(rows["kind"]), generator.integers(3)), rows)
            mirror.catch_up()
            drawn = replay.draw(range(2 * number, 2 * number + 2))
            host, device = (
                [leaf.numpy() for leaf in tf.nest.flatten(next(feed.chunks(drawn))[0])] for feed in feeds
            )
            assert [(a.dtype, a.shape, a.tobytes()) for a in device] == [
                (a.dtype, a.shape, a.tobytes()) for a in host
            ]
    assert (store.heads > 2 * store.capacities).all()
    assert (drawn.frames["observation"] == 0).any(), "some stacks have to begin an episode"
