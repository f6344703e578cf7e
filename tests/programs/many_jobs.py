"""Trains COUNT times with varying settings, as a tuning loop does, and notes what the process holds after each."""

import sys
import tempfile
from pathlib import Path

import psutil
from result import hand_over

import hvd_rl

ONLINE = {
    "extends": "cartpole",
    "train.env_steps": 192,
    "train.warmup_env_steps": 128,
    "train.round_env_steps": 64,
    "actors.envs": 2,
    "actors.processes": 1,
    "evaluation.episodes": 1,
}
OFFLINE = {"extends": "offline-cql", "dataset.path": sys.argv[2], "train.updates": 8}

usage = []
for trial in range(int(sys.argv[1])):
    varied = {
        "seed": trial,
        "optimizer.learning_rate": 1e-3 / (1 + trial),
        "agent.hidden_units": [8 + trial % 23],
        "train.batch_size": 16 + trial % 17,
        "cluster.threads": 1,
    }
    with tempfile.TemporaryDirectory() as run:
        summary = hvd_rl.train(hvd_rl.load_config(OFFLINE if trial % 3 else ONLINE, varied), run)
    assert summary["updates"] > 0
    process = psutil.Process()
    usage.append(
        {
            "megabytes": process.memory_info().rss / 1e6,
            "mappings": len(Path("/proc/self/maps").read_bytes().splitlines()),
            "threads": process.num_threads(),
            "descriptors": process.num_fds(),
        }
    )
    print("usage after job", trial, usage[-1], file=sys.stderr)
hand_over(usage)
