"""Resumes a run, and reports what the job holds before it would take its first step.

Its arguments are the overrides as JSON, the run folder and, if it is not `cartpole`, the preset.
"""

import json
import sys

import numpy as np

import hvd_rl
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.specs.rows import RECURRENT_STATE
from tests.programs.result import hand_over

import_tensorflow()
from hvd_rl.training.job import Job  # noqa: E402


def transitions_of(job):
    """Returns this rank's transitions.

    Each is: env, position, observation, action, reward, next observation, priority, and any recurrent state.
    """
    sampler = job._state.sampler
    buffer = sampler.buffer
    slots = buffer.usable_slots()
    streams, positions = buffer.locate(slots)
    columns, frames = buffer.transitions(streams, positions, 1, 1, None)
    observations, next_observations = (
        buffer.arrays["observation"][stack[:, -1]] for stack in frames.values()
    )
    priorities = sampler.priorities.tree.weights[slots] if sampler.priorities else np.zeros_like(slots)
    table = [
        streams + job._envs.ids.start,
        positions,
        observations,
        columns["action"],
        columns["reward"],
        next_observations,
        priorities,
    ]
    if RECURRENT_STATE in buffer.arrays:
        table.append(buffer.arrays[RECURRENT_STATE][slots])
    return list(zip(*(column.tolist() for column in table), strict=True))


def report(job, *_, **__):
    by_rank = job._coordinator.ranks.gather(transitions_of(job))
    hand_over(
        {
            "transitions": sorted(transition for transitions in by_rank for transition in transitions),
            "progress": [job._progress.env_steps, job._progress.updates],
            "weights": job._state.learner.weights_sha256(),
        }
    )
    sys.exit()


Job.train = report
overrides, folder = sys.argv[1:3]
preset = sys.argv[3] if len(sys.argv) > 3 else "cartpole"
hvd_rl.train(hvd_rl.load_config(preset, json.loads(overrides)), folder)
