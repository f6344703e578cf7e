"""Writes the chunk of updates that a GPU runs for `atari` as StableHLO, with inputs and the CPU's result.

    python benchmarks/stablehlo_write.py FOLDER [KEY=VALUE ...]

stablehlo_run.py then checks and times it on a machine that has only JAX.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np

import hvd_rl
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

TASK = TaskSpec(ObservationSpec((Field((), (84, 84), "uint8"),)), ActionSpec(6))
UPDATES = 4


def random_chunk(size: int) -> dict:
    """Returns the columns of `UPDATES` batches of this size."""
    generator = np.random.default_rng(0)
    frames, next_frames = generator.integers(0, 256, (2, UPDATES, size, 4, 84, 84), np.uint8)
    reward, discount = generator.random((2, UPDATES, size), np.float32)
    legal = np.ones((UPDATES, size, 6), bool)
    return {
        "observation": (frames,),
        "next_observation": (next_frames,),
        "reward": reward,
        "discount": discount,
        "action": generator.integers(0, 6, reward.shape, np.int32),
        "mask": legal,
        "next_mask": legal,
        "weight": np.full((UPDATES, size), 1 / size, np.float32),
    }


def main() -> None:
    folder = Path(sys.argv[1])
    config = hvd_rl.load_config("atari", sys.argv[2:])
    placement = claim_device(None)
    from hvd_rl.learner.allreduce import NoSum
    from hvd_rl.learner.stats import ChunkRequest
    from hvd_rl.learner.strategy import Strategy
    from hvd_rl.learner.xla_plan import Execution

    size = config.train.batch_size
    chunk = tf.nest.map_structure(tf.constant, random_chunk(size))
    inputs = chunk, tf.constant(UPDATES), ChunkRequest(UPDATES, stop=False).pack()
    strategy = Strategy(Execution(placement, masked=True), NoSum())
    learner = strategy.learner(lambda: make_agent(config.agent).network(TASK, 4), config.optimizer, 1000)
    loop = strategy.update_loop(learner, range(size), size)
    with mock.patch("hvd_rl.learner.xla_plan.suits_xla", return_value=True):  # as on a GPU
        loop.run(chunk, UPDATES, False)
    function = tf.function(loop.loop, autograph=False, jit_compile=True)
    graph = function.get_concrete_function(*inputs)
    variables = {id(variable.handle): variable for variable in graph.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in graph.captured_inputs]
    folder.mkdir(parents=True)
    (folder / "update.mlir").write_text(function.experimental_get_compiler_ir(*inputs)("stablehlo"))
    np.savez(folder / "inputs.npz", *(value.numpy() for value in [*tf.nest.flatten(inputs), *captured]))
    np.save(folder / "expected.npy", graph(*inputs).numpy())


if __name__ == "__main__":
    main()
