"""A run's folder `estimates/`, which keeps `evaluate`'s verdicts, in one file for each question that was asked.

Reports read these files, so this module does not import TensorFlow.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, FiniteFloat, ValidationError

from hvd_rl.atomic import write_whole
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.runs.policy_file import policy_path, read_policy

if TYPE_CHECKING:
    from hvd_rl.serving.saved_run import SavedRun

FORMAT_VERSION = 2  # Format 1 had no baseline and no dates, and always had a lift.
FOLDER = "estimates"
# What the terminal and reports call each estimator.
ESTIMATORS = {
    "fitted_q": "fitted Q evaluation",
    "importance_sampling": "importance sampling",
    "self_normalized": "self-normalised sampling",
    "doubly_robust": "doubly robust",
    "paired_episodes": "paired episodes",
}


class StoredLift(BaseModel):
    estimated_return: FiniteFloat | None
    lift: FiniteFloat | None
    lift_low: FiniteFloat | None
    lift_high: FiniteFloat | None


class StoredEstimate(StoredLift):
    """The part of a file that a report shows. Most fields are those of `log_evaluation.Result`."""

    format_version: int
    policy: str  # the digest of its weights
    log: str  # or the env
    fingerprint: str  # of the log, or of the env's settings
    acting: str  # how it departs from the best action, if it does
    logged_return: FiniteFloat | None = None
    baseline: str | None = None
    baseline_return: FiniteFloat | None = None
    since: str | None = None
    effective_sample_size: FiniteFloat | None = None
    verdict: str
    reason: str
    estimator: str
    estimates: dict[str, StoredLift]
    caveats: list[str]


class RunEstimate(NamedTuple):
    only_best: bool  # whether it is of the run's `--best` policy, and that is not also its latest
    estimate: StoredEstimate


def write_estimate(
    run: "SavedRun", log: str, fingerprint: str, result: Mapping[str, object], console: Console
) -> None:
    """Writes a result, over any earlier one for the same weights, way of acting, log, baseline and dates."""
    settings = run.config.evaluation
    acting = []
    if settings.epsilon:
        acting.append(f"epsilon {settings.epsilon:g}")
    if settings.sample:
        acting.append("sampled")
    subject: dict[str, object] = {
        "policy": run.policy.digest,
        "fingerprint": fingerprint,
        "acting": ", ".join(acting),
    }
    subject |= {key: result[key] for key in ("baseline", "since") if result.get(key)}
    name = hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]
    contents = {"format_version": FORMAT_VERSION, "log": log, **subject, **result}
    folder = run.path / FOLDER
    try:
        folder.mkdir(exist_ok=True)
        write_whole(folder / f"{name}.json", json.dumps(contents, indent=1).encode())
    except (OSError, InputError) as error:
        cause = f"{folder}: {error.strerror}." if isinstance(error, OSError) else error
        console.warn(f"The verdict is not kept for `hvd-rl report`: {cause}")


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
