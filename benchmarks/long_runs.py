"""Whether speed and memory hold with ten times the steps and ten times the replay, on MinAtar.

python benchmarks/long_runs.py
"""

import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from harness import steady_rate, train_command


def job(steps: int, capacity: int) -> float:
    """Prints the job's figures, and returns its env steps per second."""
    overrides = [f"train.env_steps={steps}", f"replay.capacity={capacity}", "evaluation.episodes=0"]
    # Few updates, so that any cost of the replay's size stands out, and the same play throughout.
    overrides += ["train.updates_per_env_step=0.125", "exploration.final_epsilon=1"]
    with tempfile.TemporaryDirectory() as folder:
        memory = []
        with psutil.Popen(
            train_command("minatar", overrides, Path(folder)), stderr=subprocess.DEVNULL
        ) as launched:
            while launched.poll() is None:
                memory.append(launched.memory_info().rss / 1e6)
                time.sleep(0.2)
        rate = steady_rate(Path(folder), "env_steps")
    late = [memory[int(len(memory) * share)] for share in (0.6, 0.75, 0.9)]
    print(
        f"{steps:,} steps, replay {capacity:,}: {rate:,.0f} steps/s; "
        f"{', '.join(f'{m:,.0f}' for m in late)} MB at 60, 75 and 90% of the run"
    )
    return rate


if __name__ == "__main__":
    short, long = job(30_000, 10_000), job(300_000, 100_000)
    print(f"ratio {long / short:.2f}")
