"""Trains several runs in one job, to pay for starting the ranks once. Takes [[preset, overrides, run], ...]."""

import json
import sys

import hvd_rl

summaries = [
    hvd_rl.train(hvd_rl.load_config(preset, overrides), run)
    for preset, overrides, run in json.loads(sys.argv[1])
]
print(json.dumps({"summaries": summaries}))
