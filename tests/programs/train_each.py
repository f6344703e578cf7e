"""Trains several runs in one job, to pay for starting the ranks once. Takes [[preset, overrides, run], ...].

`{rank}` in a run's path gives each rank a folder of its own, as on hosts with no shared file system. With
`--go-on`, a run that fails gives its error's text in place of a summary.
"""

import json
import os
import sys

import hvd_rl
from tests.programs.result import hand_over


def outcome(preset, overrides, run):
    try:
        return hvd_rl.train(
            hvd_rl.load_config(preset, overrides), run.format(rank=os.environ.get("HOROVOD_RANK"))
        )
    except (hvd_rl.InputError, hvd_rl.JobError) as error:
        if "--go-on" not in sys.argv:
            raise
        return f"{type(error).__name__}: {error}"


hand_over([outcome(*run) for run in json.loads(sys.argv[1])])
