"""Checks and times what stablehlo_write.py wrote, on JAX's first device. It needs only JAX.

python benchmarks/stablehlo_run.py FOLDER
"""

import sys
import time
from pathlib import Path

import jax
import numpy as np

CALLS = 20


def main() -> None:
    folder = Path(sys.argv[1])
    device = jax.devices()[0]
    program = device.client.compile_and_load((folder / "update.mlir").read_text(), [device])
    arrays = list(np.load(folder / "inputs.npz").values())
    updates = len(arrays[0])
    seconds = []
    jax.config.update("jax_enable_x64", True)  # the counters are int64
    for _ in range(CALLS):
        # A call uses its weights up, so each gets new copies.
        inputs = jax.block_until_ready(jax.device_put(arrays, device, may_alias=False))
        began = time.perf_counter()
        result = jax.block_until_ready(program.execute(inputs))[0]
        seconds.append(time.perf_counter() - began)
    # The losses, gradient norms and priorities of all updates, each of which depends on those before.
    expected = np.load(folder / "expected.npy")
    error = np.abs(result - expected).max() / np.abs(expected).max()
    milliseconds = np.median(seconds) / updates * 1e3
    print(f"{device.device_kind}: {milliseconds:.3g} ms an update, off by {error:.2g} at most")


if __name__ == "__main__":
    main()
