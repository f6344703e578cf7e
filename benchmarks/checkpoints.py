"""Times a checkpoint with the same number of new steps, at two sizes of a full Atari replay.

    python benchmarks/checkpoints.py

The replay is filled with repeats of real Pong play. It needs about 8 GB of memory and 2 GB of disk.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import spread

import hvd_rl
from hvd_rl.cluster.tensorflow_import import import_tensorflow

import_tensorflow()
from hvd_rl.training.job import Job  # noqa: E402

NEW_STEPS = 8000
REPEATS = 5


class MeasuredError(BaseException):
    """Leaves the job with its timings."""


def measure(job: Job, *_: object) -> None:
    """Stands in for the training loop: it fills the replay buffer, and times checkpoints."""
    job._acting.refresh()
    envs, rows = job._acting.collect(range(NEW_STEPS)).rows()
    for _ in range(job._config.replay.capacity // NEW_STEPS + 1):
        job._state.sampler.add(envs, rows)
        job._checkpoints.spill()
    job._checkpoint()
    seconds = []
    for _ in range(REPEATS):
        job._state.sampler.add(envs, rows)
        began = time.perf_counter()
        job._checkpoint(hurried=True)
        seconds.append(time.perf_counter() - began)
    raise MeasuredError(seconds)


def main() -> None:
    Job._run_rounds = measure
    medians = []
    for capacity in (100_000, 1_000_000):
        config = hvd_rl.load_config("atari", [f"replay.capacity={capacity}", "evaluation.episodes=0"])
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(sys.stdout):
            try:
                hvd_rl.train(config, Path(folder))
            except MeasuredError as measured:
                (seconds,) = measured.args
                print(f"{capacity:,} steps of replay, {NEW_STEPS:,} new: {spread(seconds)} s")
                medians.append(np.median(seconds))
    small, large = medians
    print(f"ratio {large / small:.2f}")


if __name__ == "__main__":
    main()
