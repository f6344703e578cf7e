"""What one Atari update costs the host and the bus, acting included, on the tests' mock CUDA driver.

python benchmarks/gpu_costs.py [PRESET [KEY=VALUE ...]]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.mock_gpu.steady_state import steady_state

BRIEF = ["train.env_steps=8448", "train.warmup_env_steps=256", "replay.capacity=20_000"]


def main() -> None:
    preset, *overrides = sys.argv[1:] or ["atari"]
    for device in ("gpu", "cpu"):
        with tempfile.TemporaryDirectory() as folder:
            settings = [*BRIEF, f"replay.device={device}", *overrides]
            (update,) = steady_state(Path(folder, "counts"), (preset, settings))
        print(
            f"replay.device={device}: {update['bytes_up'] / 1e6:.2f} MB up, {update['launches']:.0f} launches, "
            f"{update['downloads']:.2f} downloads; the learner's thread {update['learner_seconds'] * 1e3:.2f} ms, "
            f"with the envs {update['seconds'] * 1e3:.2f} ms"
        )


if __name__ == "__main__":
    main()
