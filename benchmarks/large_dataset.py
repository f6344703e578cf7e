"""Trains on Atari-sized data ten times its memory budget, and watches each rank's anonymous memory.

    python benchmarks/large_dataset.py

It needs about 3 GB of disk.
"""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from harness import train_command

from hvd_rl.datasets.formats.rlds.writer import write_rlds
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

TASK = TaskSpec(ObservationSpec((Field((), (84, 84), "uint8"),)), ActionSpec(6))
EPISODE_STEPS, SMALL_EPISODES = 1000, 14
BUDGET_GB = 0.098  # just under the small log, so that both sizes take the same path


def episodes(count: int) -> Iterator[Episode]:
    generator = np.random.default_rng(0)
    for number in range(count):
        frames = generator.integers(0, 256, (EPISODE_STEPS + 1, 7, 7), np.uint8).repeat(12, 1).repeat(12, 2)
        actions, rewards = (
            generator.integers(0, 6, EPISODE_STEPS),
            generator.random(EPISODE_STEPS, np.float32),
        )
        yield Episode(number, (frames,), actions, rewards, True)


def anonymous_bytes(process: psutil.Process) -> int:
    try:
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    except OSError:
        return 0
    return int(found[1]) * 1024 if found else 0


def job(log: Path, run: Path, ranks: int) -> float:
    """Prints the job's figures, and returns the seconds that it spent loading."""
    overrides = [
        f"dataset.path={log}",
        f"dataset.memory_budget_gb={BUDGET_GB}",
        f"dataset.cache_folder={run}-cache",
    ]
    overrides += [
        "train.updates=200",
        "agent.network=small_cnn",
        "agent.atoms=8",
        "dataset.validation_fraction=0",
    ]
    peak = 0
    with psutil.Popen(
        train_command("offline-atari-cql", overrides, run, ranks), stderr=subprocess.DEVNULL
    ) as launched:
        while launched.poll() is None:
            peak = max(peak, *map(anonymous_bytes, [launched, *launched.children(recursive=True)]))
            time.sleep(0.1)
    summary = json.loads((run / "summary.json").read_text())
    shards = " + ".join(f"{size / 1e6:,.0f}" for size in summary["store_bytes"])
    print(
        f"{ranks} rank(s), shards of {shards} MB: loaded in {summary['loading_seconds']:.2f} s, "
        f"peak anonymous memory of a rank {peak / 1e6:,.0f} MB"
    )
    return summary["loading_seconds"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size, count in [("small", SMALL_EPISODES), ("large", 10 * SMALL_EPISODES)]:
            write_rlds(folder / size, episodes(count), TASK, frame_stack=4)
        small, large = (job(folder / size, folder / f"{size}-run", 2) for size in ("small", "large"))
        print(f"ten times the data takes {large / small:.1f} times as long to load")


if __name__ == "__main__":
    main()
