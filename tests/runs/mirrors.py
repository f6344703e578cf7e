"""Reads a mirror as a user would, without hvd_rl."""

import json

from tests.support.jobs import QUICK

EVERY_ROUND = [*QUICK, "checkpoint.every_seconds=0"]
ENDLESS = "train.env_steps=100_000_000"


def manifests_in(bucket, prefix="run"):
    """Newest first."""
    keys = [key for key in bucket.keys(f"{prefix}/checkpoints/0") if key.endswith("manifest.json")]
    return [json.loads(bucket.get(key))["checkpoint"] for key in sorted(keys, reverse=True)]


def newest_number(bucket, prefix="run"):
    keys = [key for key in bucket.keys(f"{prefix}/checkpoints/0") if key.endswith("manifest.json")]
    return max((int(key.split("/")[-2]) for key in keys), default=0)


def files_of(manifest, prefix="run"):
    entries = [manifest["learner"], *manifest["replay"], *manifest["priorities"]]
    return {f"{prefix}/checkpoints/{entry['file']}" for entry in entries}


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and ".job" not in file.parts)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
