"""`estimates/`: what `evaluate --dataset` found, one file for each policy and log."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from hvd_rl.atomic import write_whole
from hvd_rl.config.settings import EvaluationSettings
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.errors import InputError
from hvd_rl.runs.policy_file import policy_path, read_policy

FORMAT_VERSION = 1
FOLDER = "estimates"
ESTIMATORS = {
    "fitted_q": "fitted Q evaluation",
    "importance_sampling": "importance sampling",
    "self_normalized": "self-normalised sampling",
    "doubly_robust": "doubly robust",
}


class Lift(BaseModel):
    estimated_return: FiniteFloat
    lift: FiniteFloat
    lift_low: FiniteFloat | None
    lift_high: FiniteFloat | None


class StoredEstimate(Lift):
    format_version: int
    policy: str  # the digest of its weights
    log: str
    fingerprint: str
    acting: str  # how it departs from the best action, if it does
    logged_return: FiniteFloat
    effective_sample_size: FiniteFloat | None
    verdict: str
    reason: str
    estimator: str
    estimates: dict[str, Lift]
    caveats: list[str]


def write_estimate(
    run: Path, policy: str, log: Dataset, settings: EvaluationSettings, result: dict[str, Any]
) -> None:
    acting = [f"epsilon {settings.epsilon:g}"] * bool(settings.epsilon) + ["sampled"] * settings.sample
    subject = {"policy": policy, "fingerprint": log.fingerprint, "acting": ", ".join(acting)}
    file = run / FOLDER / f"{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]}.json"
    facts = {"format_version": FORMAT_VERSION, "log": log.name} | subject | result
    try:
        file.parent.mkdir(exist_ok=True)
        write_whole(file, json.dumps(facts, indent=1).encode())
    except OSError as error:
        raise InputError(f"{file.parent}: {error.strerror}.") from None


def read_estimates(run: Path) -> tuple[list[tuple[bool, StoredEstimate]], list[Path]]:
    """Those of the run's present policies, each with whether it is only the `--best` one's; and unreadable files."""
    files, only_best, found, unreadable = sorted(run.glob(f"{FOLDER}/*.json")), {}, [], []
    for best in (True, False) if files else ():
        try:
            only_best[read_policy(policy_path(run, best=best)).digest] = best
        except InputError:
            continue
    for file in files:
        try:
            estimate = StoredEstimate.model_validate_json(file.read_bytes())
        except (OSError, ValidationError):
            estimate = None
        if estimate is None or estimate.format_version > FORMAT_VERSION:
            unreadable.append(file)
        elif estimate.policy in only_best:
            found.append((only_best[estimate.policy], estimate))
    return found, unreadable
