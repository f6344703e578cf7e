"""Resumes a run, and reports what the job holds before it would take its first step."""

import json
import sys

import hvd_rl
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.specs.rows import MEMORY
from tests.programs.result import hand_over

import_tensorflow()
from hvd_rl.training.job import Job  # noqa: E402


def report(job, *_, **__):
    source = job.replica.sampler
    buffer, slots = source.buffer, source.buffer.usable_slots()
    streams, positions = buffer.locate(slots)
    columns, frames = buffer.transitions(streams, positions, 1, 1, None)
    seen, following = (buffer.arrays["observation"][frames[name][:, -1]] for name in frames)
    priorities = source.priorities.tree.weights[slots] if source.priorities else 0 * slots
    table = (
        streams + job._envs.ids.start,
        positions,
        seen,
        columns["action"],
        columns["reward"],
        following,
        priorities,
        *[buffer.arrays[MEMORY][slots] for _ in buffer.arrays.keys() & {MEMORY}],
    )
    own = list(zip(*(column.tolist() for column in table), strict=True))
    held = {
        "transitions": sorted(row for rows in job._coordinator.ranks.gather(own) for row in rows),
        "progress": [job.progress.env_steps, job.progress.updates],
        "weights": job.replica.learner.weights_sha256(),
    }
    hand_over(held)
    sys.exit()


Job.train = report
overrides, folder, preset, *_ = *sys.argv[1:], "cartpole"
hvd_rl.train(hvd_rl.load_config(preset, json.loads(overrides)), folder)
