"""Trains until a line at 512 steps is logged that no checkpoint covers, and dies as a machine would."""

import os
import signal
import sys
import time
from pathlib import Path

import hvd_rl
from tests.support.jobs import wait_for


class Die:
    def on_metrics(self, metrics):
        if metrics["env_steps"] == 512:
            wait_for(Path(sys.argv[1], "tracking.json").exists, 280)
            time.sleep(8)  # for the tracker to send whatever it would
            os.kill(os.getpid(), signal.SIGKILL)


hvd_rl.train(hvd_rl.load_config("cartpole", sys.argv[2:]), sys.argv[1], callbacks=[Die()])
