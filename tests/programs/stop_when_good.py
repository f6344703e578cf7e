"""Three jobs of one run: a callback stops the first and breaks the second."""

import sys
import time

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.launcher import detect_launcher
from tests.programs.result import hand_over


class StopWhenGood:
    def on_evaluation(self, metrics):
        assert detect_launcher().rank == 0
        good = metrics["eval/return"] >= 100
        time.sleep(25 * good)  # longer than the other rank would wait in a collective
        return good


class Broken:
    def on_metrics(self, metrics):
        return 1 / 0


settings = {
    "evaluation": {"every_env_steps": 1024, "episodes": 4},
    "cluster": {"timeout_seconds": 20, "threads": 1},
}
stopped = hvd_rl.train(hvd_rl.load_config("cartpole", settings), sys.argv[1], callbacks=[StopWhenGood()])
config = hvd_rl.load_config("cartpole", settings | {"train.env_steps": stopped["env_steps"] + 2048})
try:
    hvd_rl.train(config, sys.argv[1], callbacks=[Broken()])
except hvd_rl.JobError as error:
    failed = Ranks(detect_launcher(), 20).gather(str(error))
hand_over([stopped, failed, hvd_rl.train(config, sys.argv[1])])
