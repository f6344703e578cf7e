"""Trains the `atari` preset in the given folder, after filling its replay with repeats of real play."""

import sys

import hvd_rl
from hvd_rl.cluster.devices import claim_device

claim_device(0, 1)
from hvd_rl.training.job import Job  # noqa: E402

PLAYED_STEPS = 4000
train = Job.train


def fill_and_train(job, *arguments, **options):
    job._acting.refresh()
    env_ids, rows = job._acting.collect(range(PLAYED_STEPS)).rows()
    for repeat in range(job._config.replay.capacity // PLAYED_STEPS + 2):
        job._state.sampler.add(env_ids - job._envs.ids.start, rows)
        if repeat % 5 == 2:  # which leaves a tail for the stop to write, as a real run would
            job._checkpoints.spill()
    train(job, *arguments, **options)


Job.train = fill_and_train
settings = ["train.warmup_env_steps=128", "train.env_steps=12_800", "evaluation.episodes=0"]
hvd_rl.train(hvd_rl.load_config("atari", settings), sys.argv[1])
