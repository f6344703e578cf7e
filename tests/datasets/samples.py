"""The sample datasets, and the digest that their `expected.json` files state."""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np

from hvd_rl import open_dataset
from hvd_rl.datasets.values import nested_leaves

SAMPLES = Path(__file__).parents[1] / "data" / "datasets"


def expected(name):
    return json.loads((SAMPLES / name / "expected.json").read_text())


def copy_of(name, folder):
    return Path(shutil.copytree(SAMPLES / name, folder / name))


def raw(observation):
    leaves = [np.asarray(leaf) for _, leaf in nested_leaves(observation)]
    return b"".join(
        leaf.tobytes() if leaf.dtype == np.uint8 else leaf.astype("<f4").tobytes() for leaf in leaves
    )


def digest(transitions):
    """Of (observation, action, reward, next observation, terminated) tuples, in any order."""
    hashes = [
        hashlib.sha256(
            raw(now) + struct.pack("<qf?", action, reward, terminated) + (b"" if terminated else raw(after))
        ).hexdigest()
        for now, action, reward, after, terminated in transitions
    ]
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()


def digest_of(path, **options):
    return digest(step[1:6] for step in open_dataset(path, **options).transitions())


def steps_of(path, **options):
    """(observation, action, reward, next observation or None at the end of the task) as plain Python."""
    return [
        (
            step.observation.tolist(),
            step.action,
            step.reward,
            None if step.terminated else step.next_observation.tolist(),
        )
        for step in open_dataset(path, **options).transitions()
    ]
