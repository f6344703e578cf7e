"""Trains several runs in one job, to pay for starting the ranks once. Takes [[preset, overrides, run], ...].

`{rank}` in a run's path gives each rank a folder of its own, as on hosts with no shared file system.
"""

import json
import os
import sys

import hvd_rl
from tests.programs.result import hand_over

summaries = [
    hvd_rl.train(hvd_rl.load_config(preset, overrides), run.format(rank=os.environ.get("HOROVOD_RANK")))
    for preset, overrides, run in json.loads(sys.argv[1])
]
hand_over(summaries)
