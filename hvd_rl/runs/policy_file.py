"""`policy.npz` and `best_policy.npz`: a network's weights by name, and the task that it was built for."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hvd_rl.atomic import write_whole
from hvd_rl.errors import InputError
from hvd_rl.networks.weights import Weights, under, weights_sha256
from hvd_rl.runs import migrations
from hvd_rl.runs.array_files import pack, unpack
from hvd_rl.runs.format_version import FORMAT_VERSION, require_readable
from hvd_rl.runs.snapshot_arrays import snapshot_arrays, split_snapshots
from hvd_rl.specs.spaces import TaskSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile)


class PolicyFile(NamedTuple):
    task: TaskSpec
    frame_stack: int
    weights: Weights
    updates: int
    score: float | None = None  # of the best policy, in its evaluation
    code: Mapping[str, str] = {}  # digests of the user's code, by the key that names it
    picked: dict[str, Any] | None = None  # what held-out episodes chose, if they chose this policy
    feature_ranges: Mapping[str, Sequence[float]] = {}  # what a table log held; see serving/feature_ranges.py
    log_columns: Mapping[str, Sequence[str]] = {}  # that table's names for its `action` and its `propensity`
    snapshots: Mapping[int, Weights] = {}  # its opponents in self-play

    @property
    def digest(self) -> str:
        return weights_sha256(self.weights)

    def weights_for(self, network: Network) -> Weights:
        """Returns the weights to load into a network that was built from this policy's own config."""
        return migrations.policy_weights(self.weights, network)


def policy_path(run: Path, *, best: bool = False) -> Path:
    return run / ("best_policy.npz" if best else "policy.npz")


def write_policy(file: Path, policy: PolicyFile) -> None:
    facts = {
        "format_version": FORMAT_VERSION,
        "task": policy.task.to_json(),
        "frame_stack": policy.frame_stack,
        "updates": policy.updates,
        "score": policy.score,
        "code": dict(policy.code),
        "picked": policy.picked,
        "feature_ranges": dict(policy.feature_ranges),
        "log_columns": dict(policy.log_columns),
        "weights": list(policy.weights),
    }
    facts_array = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    weights = under("weight", policy.weights) | snapshot_arrays(policy.snapshots)
    write_whole(file, pack({"facts": facts_array} | weights))


def read_policy(file: Path) -> PolicyFile:
    if not file.is_file():
        when = "its first evaluation in an env" if file.name.startswith("best") else "its first checkpoint"
        raise InputError(f"{file.parent}: has no {file.name}. A run writes one at {when}.")
    try:
        arrays = unpack(file.read_bytes())
        facts = json.loads(arrays["facts"].tobytes())
        require_readable(file, facts["format_version"])
        facts = migrations.policy_facts(facts)
        return PolicyFile(
            task=TaskSpec.from_json(facts["task"]),
            frame_stack=facts["frame_stack"],
            weights={name: arrays[f"weight/{name}"] for name in facts["weights"]},
            updates=facts["updates"],
            score=facts["score"],
            code=dict(facts["code"]),
            picked=facts["picked"],
            feature_ranges=dict(facts.get("feature_ranges", {})),
            log_columns=dict(facts.get("log_columns", {})),
            snapshots=split_snapshots(arrays)[0],
        )
    except DAMAGE as error:
        raise InputError(f"{file}: is damaged ({error}). Continuing the run rewrites it.") from None
