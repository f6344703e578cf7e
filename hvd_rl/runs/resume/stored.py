"""Reads what a run folder holds, as the plain values that `plan_resume` and `settle_config` decide on."""

import os
from dataclasses import replace
from pathlib import Path

from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints.manifests import Manifest, committed_numbers
from hvd_rl.runs.config_file import is_run, read_config
from hvd_rl.runs.policy_file import policy_path
from hvd_rl.runs.resume.plan import Checkpointed, Sources, Spaces, StoredRun
from hvd_rl.runs.summary_file import read_summary
from hvd_rl.specs.spaces import TaskSpec

_FILES_OF_A_RUN = (
    "config.yaml",
    "summary.json",
    "metrics.jsonl",
    "checkpoints",
    "policy.npz",
    "changes.jsonl",
    "tracking.json",
    "best_policy.npz",
    "STOP",
)


def read_stored_run(run: Path) -> StoredRun:
    """Returns what the folder shows at a glance, without choosing or reading a checkpoint."""
    stored = StoredRun(
        run,
        is_run=is_run(run),
        file_in_the_way=next((name for name in _FILES_OF_A_RUN if os.path.lexists(run / name)), None),
        has_checkpoint=bool(committed_numbers(run / "checkpoints")),
        has_policy=policy_path(run).exists(),
        has_best_policy=policy_path(run, best=True).exists(),
        summary=read_summary(run),
    )
    try:
        return replace(stored, settings=experiment_settings(read_config(run)))
    except InputError as error:
        return replace(stored, settings_error=str(error))


def stored_checkpoint(run: Path, manifest: Manifest, *, online: bool) -> StoredRun:
    """Returns the run as this checkpoint has it."""
    checkpoint = Checkpointed(
        manifest.settings,
        position=manifest.progress.env_steps if online else manifest.progress.updates,
        sources=Sources(
            manifest.code, manifest.dataset_fingerprint, manifest.initial_weights_sha256, manifest.inputs
        ),
        spaces=Spaces(TaskSpec.from_json(manifest.task), manifest.frame_stack),
    )
    return StoredRun(run, has_policy=policy_path(run).exists(), checkpoint=checkpoint)


def config_of_begun_run(run: Path) -> Config | None:
    """Returns the folder's config if something has been learned there.

    It raises nothing. Whatever is wrong with the folder is reported later, by all ranks together.
    """
    try:
        has_policy = policy_path(run).exists() or policy_path(run, best=True).exists()
        return read_config(run) if has_policy or committed_numbers(run / "checkpoints") else None
    except (InputError, OSError):
        return None
