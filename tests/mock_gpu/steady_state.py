"""On the mock: trains briefly, and hands over what one update costs once compiling is over, acting included.

Takes [[preset, overrides], ...].
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import hvd_rl
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from tests.mock_gpu import Counts, environment
from tests.programs.result import hand_over
from tests.support.jobs import run_script


def steady_state(counts, *runs, ranks=1, **settings):
    """Runs this file on the mock. Of several ranks, only the last sees a GPU."""
    return run_script(Path(__file__), json.dumps(runs), ranks=ranks, env=environment(counts, **settings))


def measure(preset, overrides):
    tf = import_tensorflow()
    from hvd_rl.training.reporting import Reporter

    marks = []

    def mark(reporter, bar):
        progress = reporter.progress
        spent = reporter.spent
        if progress.updates and progress.env_steps < config.train.env_steps:  # the last round has no acting
            seconds = time.monotonic(), spent["sampling"] + spent["learning"]
            marks.append([progress.updates, *seconds, *Counts.read(os.environ["MOCK_COUNTS"])])

    config = hvd_rl.load_config(preset, [*overrides, "evaluation.episodes=0"])
    with tempfile.TemporaryDirectory() as run, mock.patch.object(Reporter, "show", mark):
        if hvd_rl.train(config, run)["rank"]:
            return None
    updates, *totals = np.subtract(marks[-1], marks[len(marks) // 4 + 1])
    names = ["seconds", "learner_seconds", *Counts._fields]
    peak = {"peak_bytes": tf.config.experimental.get_memory_info("GPU:0")["peak"]}
    return dict(zip(names, np.divide(totals, updates).tolist(), strict=True)) | peak


if __name__ == "__main__":
    if int(os.environ.get("HOROVOD_RANK", 0)) < int(os.environ.get("HOROVOD_SIZE", 1)) - 1:
        os.environ["MOCK_GPUS"] = "0"
    results = [measure(*run) for run in json.loads(sys.argv[1])]
    hand_over(results, speaks=results[0] is not None)
