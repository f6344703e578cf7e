"""Checks and times what stablehlo_write.py wrote, on JAX's first device. It needs only JAX.

    python benchmarks/stablehlo_run.py FOLDER [FOLDER ...]

XLA_FLAGS=--xla_gpu_deterministic_ops=true is what `cluster.deterministic` asks of XLA, and NVIDIA_TF32_OVERRIDE=0
makes a GPU multiply with all of a float's digits.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np

CALLS = 10


def drawn(recipe: np.ndarray) -> np.ndarray:
    """Returns the same uniform draws on every machine. The recipe is their two bounds, and then their shape."""
    low, high, *shape = recipe
    return np.random.default_rng(0).uniform(low, high, list(map(int, shape))).astype(np.float32)


def relative_error(values: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(values - expected) / np.linalg.norm(expected))


def check_and_time(folder: Path) -> str:
    import jax

    device = jax.devices()[0]
    began = time.perf_counter()
    # TensorFlow leaves two operations in XLA's own dialect, which JAX cannot hand to a GPU.
    text = (folder / "update.mlir").read_text().replace("mhlo.copy", "stablehlo.convert")
    text = re.sub(r"mhlo\.erf (\S+) : (\S+)", r"chlo.erf \1 : \2 -> \2", text)
    program = device.client.compile_and_load(text, [device])
    compiling = time.perf_counter() - began
    stored = np.load(folder / "inputs.npz").items()
    arrays = [drawn(array) if name.startswith("drawn") else array for name, array in stored]
    expected = np.load(folder / "expected.npz")
    seconds = []
    results = set()
    on_device = jax.device_put(arrays, device)
    for _ in range(CALLS):
        # A call uses its weights up, so each gets new copies.
        inputs = jax.block_until_ready(jax.device_put(on_device, device, may_alias=False))
        began = time.perf_counter()
        result, *variables = jax.block_until_ready(program.execute(inputs))
        seconds.append(time.perf_counter() - began)
        results.add(hash(tuple(np.asarray(output).tobytes() for output in [result, *variables])))

    # Weights move little, so it is their changes that are compared, and those of the optimizer's state.
    change_errors = []
    for place, variable in zip(expected["assigned"], variables, strict=True):
        places = expected[f"places_{place}"]
        before = arrays[place].ravel()[places].astype(float)
        change = np.asarray(variable).ravel()[places] - before
        expected_change = expected[f"values_{place}"] - before
        if expected_change.any():
            change_errors.append(relative_error(change, expected_change))
        elif change.any():
            change_errors.append(np.inf)
    milliseconds = np.median(seconds) / expected["updates"] * 1e3
    return (
        f"{folder.name}: {milliseconds:.3g} ms an update, in chunks of {expected['updates']}; "
        f"losses and priorities off by {relative_error(np.asarray(result), expected['result']):.1e}; "
        f"a variable's change by {np.median(change_errors):.1e}, at most {max(change_errors):.1e}; "
        f"distinct results in {CALLS} calls: {len(results)}; compiled in {compiling:.0f} s"
    )


def main() -> None:
    import jax  # not at the top, since stablehlo_write.py imports this file and has no JAX

    jax.config.update("jax_enable_x64", True)  # the counters are int64
    device = jax.devices()[0]
    print(f"{device.device_kind}, JAX {jax.__version__}")
    for folder in sys.argv[1:]:
        print(check_and_time(Path(folder)), flush=True)


if __name__ == "__main__":
    main()
