"""Makes a run folder fit to resume from, after another program has copied it to a bucket and back.

SageMaker does that file by file and in no promised order, and may be cut off at any point.
"""

import contextlib
from pathlib import Path

from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.policy_file import policy_path, read_policy
from hvd_rl.runs.remote_sync.held_back import once_mirrored
from hvd_rl.runs.summary_file import Summary, read_summary


def discard_incomplete_upload(run: Path) -> None:
    """Sets aside the manifests, the summary and the policy that arrived ahead of the files that they stand for.

    Resuming alone would not do. It checks the checksums, but takes a file that one of several hosts lacks to be on
    another. Here every host has the same copy, so each comes to the same result.
    """
    checkpoints = run / "checkpoints"
    newest_first = manifests.committed_numbers(checkpoints)
    newest_complete = next((number for number in newest_first if _is_complete(checkpoints, number)), None)
    if newest_complete is not None and newest_complete != newest_first[0]:
        Console().warn(
            f"The upload of checkpoint {newest_first[0]} is incomplete, so checkpoint {newest_complete} is taken."
        )
        manifests.set_aside_after(checkpoints, newest_complete)

    summary = read_summary(run)
    if summary and not _has_result(run, summary):
        (run / "summary.json").unlink()  # the job goes on from its checkpoint, and writes them anew

    if newest_complete is None and _has_unusable_first_checkpoint(run):
        Console().warn("The upload of the first checkpoint is incomplete, so the run starts afresh.")
        manifests.set_aside_after(checkpoints, 0)
        with contextlib.suppress(FileNotFoundError):
            policy_path(run).rename(run / "damaged-policy.npz")


def _is_complete(checkpoints: Path, number: int) -> bool:
    manifest = manifests.read_manifest(checkpoints, number)
    return manifest is not None and all((checkpoints / entry["file"]).exists() for entry in manifest.files)


def _has_result(run: Path, summary: Summary) -> bool:
    """Returns whether the policy that the summary speaks of has arrived, with the config that opens it."""
    return summary["updates"] == _policy_updates(run) and (run / "config.yaml").exists()


def _policy_updates(run: Path) -> int | None:
    """Returns the updates that the saved policy has had, or None if there is none that can be read."""
    try:
        return read_policy(policy_path(run)).updates
    except InputError:
        return None


def _has_unusable_first_checkpoint(run: Path) -> bool:
    """Returns whether the run's only checkpoint is its first, and too little of that arrived to resume from.

    A run that had come further has more to lose, and is left for the user to restore.
    """
    checkpoints = run / "checkpoints"
    first = checkpoints / manifests.folder_name(1)
    summary = read_summary(run)
    if summary and once_mirrored(summary)["status"] == "finished":
        return False
    if any(folder != first for folder in checkpoints.glob("[0-9]*/")):
        return False
    if (first / "manifest.json").exists():
        return not (first / "learner.npz").exists()
    return policy_path(run).exists()
