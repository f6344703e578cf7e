"""A run's folder `estimates/`, which keeps what `evaluate --dataset` found, in one file for each policy and log.

Reports read these files, so this module does not import TensorFlow.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from hvd_rl.atomic import write_whole
from hvd_rl.config.settings import EvaluationSettings
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.errors import InputError
from hvd_rl.runs.policy_file import policy_path, read_policy

FORMAT_VERSION = 1
FOLDER = "estimates"
# What the terminal and reports call each estimator.
ESTIMATORS = {
    "fitted_q": "fitted Q evaluation",
    "importance_sampling": "importance sampling",
    "self_normalized": "self-normalised sampling",
    "doubly_robust": "doubly robust",
}


class StoredLift(BaseModel):
    estimated_return: FiniteFloat
    lift: FiniteFloat
    lift_low: FiniteFloat | None
    lift_high: FiniteFloat | None


class StoredEstimate(StoredLift):
    """The part of a file that a report shows. Most fields are those of `verdict.Result`."""

    format_version: int
    policy: str  # the digest of its weights
    log: str
    fingerprint: str  # of the log
    acting: str  # how it departs from the best action, if it does
    logged_return: FiniteFloat
    effective_sample_size: FiniteFloat | None
    verdict: str
    reason: str
    estimator: str
    estimates: dict[str, StoredLift]
    caveats: list[str]


class RunEstimate(NamedTuple):
    only_best: bool  # whether it is of the run's `--best` policy, and that is not also its latest
    estimate: StoredEstimate


def write_estimate(
    run: Path, policy_digest: str, log: Dataset, settings: EvaluationSettings, result: Mapping[str, object]
) -> None:
    """Writes a result, over any earlier one for the same weights, log and way of acting."""
    acting = []
    if settings.epsilon:
        acting.append(f"epsilon {settings.epsilon:g}")
    if settings.sample:
        acting.append("sampled")
    subject = {"policy": policy_digest, "fingerprint": log.fingerprint, "acting": ", ".join(acting)}
    name = hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]
    contents = {"format_version": FORMAT_VERSION, "log": log.name, **subject, **result}
    folder = run / FOLDER
    try:
        folder.mkdir(exist_ok=True)
        write_whole(folder / f"{name}.json", json.dumps(contents, indent=1).encode())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.") from None


def read_estimates(run: Path) -> tuple[list[RunEstimate], list[Path]]:
    """Returns the estimates of the policies that the run has now, and the files that cannot be read."""
    files = sorted(run.glob(f"{FOLDER}/*.json"))
    if not files:
        return [], []
    latest_digest = _policy_digest(run, best=False)
    best_digest = _policy_digest(run, best=True)
    estimates = []
    unreadable = []
    for file in files:
        estimate = _read_estimate(file)
        if estimate is None:
            unreadable.append(file)
        elif estimate.policy in (latest_digest, best_digest):
            estimates.append(RunEstimate(only_best=estimate.policy != latest_digest, estimate=estimate))
    return estimates, unreadable


def _policy_digest(run: Path, *, best: bool) -> str | None:
    with contextlib.suppress(InputError):
        return read_policy(policy_path(run, best=best)).digest
    return None


def _read_estimate(file: Path) -> StoredEstimate | None:
    """Returns None for a file that is damaged, or of a later format."""
    try:
        estimate = StoredEstimate.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None
    return estimate if estimate.format_version <= FORMAT_VERSION else None
