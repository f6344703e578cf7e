"""Reads a mirror as a user would, without hvd_rl."""

import json
from pathlib import PurePosixPath

from tests.support.jobs import QUICK

EVERY_ROUND = [*QUICK, "checkpoint.every_seconds=0"]
ENDLESS = "train.env_steps=100_000_000"


def manifest_keys(bucket, prefix):
    return [key for key in bucket.keys(f"{prefix}/checkpoints/0") if key.endswith("manifest.json")]


def manifests_in(bucket, prefix="run"):
    """Returns the mirror's manifests, newest first."""
    keys = sorted(manifest_keys(bucket, prefix), reverse=True)
    return [json.loads(bucket.get(key))["checkpoint"] for key in keys]


def newest_number(bucket, prefix="run"):
    return max((int(PurePosixPath(key).parent.name) for key in manifest_keys(bucket, prefix)), default=0)


def files_of(manifest, prefix="run"):
    """Returns the keys of the files that a manifest names."""
    entries = [manifest["learner"], *manifest["replay"], *manifest["priorities"]]
    return {f"{prefix}/checkpoints/{entry['file']}" for entry in entries}


def snapshot(folder):
    """Returns the contents of every file in a folder, but for the jobs' locks and marks."""
    files = (file for file in folder.rglob("*") if file.is_file() and ".job" not in file.parts)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
