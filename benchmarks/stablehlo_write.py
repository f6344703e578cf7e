"""Writes a preset's first updates as StableHLO, in the form that a GPU runs, with their inputs and the CPU's result.

    python benchmarks/stablehlo_write.py FOLDER PRESET [KEY=VALUE ...]

It starts a real job, so the batches come from the preset's env. stablehlo_run.py then checks and times the program on
a machine that has only JAX.
"""

import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from stablehlo_run import drawn

import hvd_rl
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.learner.stats import ChunkRequest
from hvd_rl.learner.update_loop import Chunk, UpdateLoop
from hvd_rl.learner.xla_plan import Execution
from hvd_rl.networks.random_key import Key, PortableKey

CHUNK_BYTES = 8 << 20
LARGE_WEIGHTS = 100_000
COMPARED_VALUES = 2000  # of each variable


class WrittenError(BaseException):
    """Ends the job once its first chunk is written."""


def first_updates(chunk: Chunk) -> Chunk:
    """Returns as many of the chunk's batches as fit in CHUNK_BYTES, but two if it has them."""
    batch_bytes = sum(column[0].numpy().nbytes for column in tf.nest.flatten(chunk))
    updates = max(2, CHUNK_BYTES // batch_bytes)
    return tf.nest.map_structure(lambda column: column[:updates], chunk)


def save_inputs(file: Path, arguments: list[tf.Tensor | tf.Variable]) -> None:
    """Large weights are drawn anew within their own bounds, which then stand for them. That keeps the file small."""
    arrays = {}
    for place, argument in enumerate(arguments):
        values = argument.numpy()
        if isinstance(argument, tf.Variable) and values.size > LARGE_WEIGHTS:
            recipe = np.array([values.min(), values.max(), *values.shape], float)
            argument.assign(drawn(recipe))
            arrays[f"drawn_{place}"] = recipe
        else:
            arrays[f"given_{place}"] = values
    np.savez_compressed(file, **arrays)


def write(folder: Path, loop: UpdateLoop, chunk: Chunk) -> None:
    updates = len(chunk["weight"])
    inputs = chunk, tf.constant(updates), ChunkRequest(updates, stop=False).pack()
    with mock.patch("hvd_rl.learner.xla_plan.suits_xla", return_value=True):  # as on a GPU
        loop._compile(*inputs)
    function = tf.function(loop.loop, autograph=False, jit_compile=True)
    graph = function.get_concrete_function(*inputs)
    variables = {id(variable.handle): variable for variable in graph.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in graph.captured_inputs]
    arguments = [*tf.nest.flatten(inputs), *captured]
    program = function.experimental_get_compiler_ir(*inputs)
    (folder / "update.mlir").write_text(program("stablehlo"))
    save_inputs(folder / "inputs.npz", arguments)

    # The program returns its result, and then the new value of each variable that it assigns to.
    assigned = [int(place) for place in re.findall(r"\{\d+\}: \((\d+), \{\}", program("hlo").split("\n")[0])]
    result = tf.function(loop.loop, autograph=False)(*inputs)  # by TensorFlow's own kernels, without XLA
    expected = {"updates": updates, "assigned": assigned, "result": result.numpy()}
    for place in assigned:
        values = arguments[place].numpy().ravel()
        places = np.unique(np.linspace(0, len(values) - 1, COMPARED_VALUES).astype(int))
        expected[f"places_{place}"] = places
        expected[f"values_{place}"] = values[places]
    np.savez(folder / "expected.npz", **expected)


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)

    def write_and_end(loop: UpdateLoop, chunk: Chunk, count: int, stop: bool) -> None:
        write(folder, loop, first_updates(chunk))
        raise WrittenError

    def masked_execution(placement: object, masked: bool, eager: bool) -> Execution:
        return Execution(placement, masked=True)

    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.object(UpdateLoop, "run", write_and_end),
        mock.patch("hvd_rl.training.strategy_choice.Execution", masked_execution),
        mock.patch("hvd_rl.networks.pooling.pools_by_slices", return_value=True),
        # TensorFlow's generators give other numbers under XLA, so the results would not compare.
        mock.patch.multiple(Key, uniform=PortableKey.uniform, normal=PortableKey.normal),
    ):
        try:
            hvd_rl.train(hvd_rl.load_config(sys.argv[2], sys.argv[3:]), run)
        except WrittenError:
            print(f"wrote {folder}")


if __name__ == "__main__":
    main()
