"""A run folder that somebody else copied to a bucket and back, file by file and in no promised order."""

import contextlib
from pathlib import Path

from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.policy_file import policy_path, read_policy
from hvd_rl.runs.summary_file import read_summary


def settle(run: Path) -> None:
    """Sets aside what arrived ahead of the files that it stands for. Every host has the same copy to judge.

    Resuming checks the checksums, but takes a file that one of several hosts lacks to be on another.
    """
    root = run / "checkpoints"
    numbers = manifests.committed_numbers(root)
    whole = next((number for number in numbers if _has_arrived(root, number)), None)
    if whole is not None and whole != numbers[0]:
        Console().warn(
            f"The upload of checkpoint {numbers[0]} is incomplete, so checkpoint {whole} is taken."
        )
        manifests.set_aside_after(root, whole)
    if (summary := read_summary(run)) and summary["updates"] != _policy_updates(run):
        (run / "summary.json").unlink()  # the job goes on from its checkpoint, and writes both anew
    if whole is None and _is_first_upload(run):
        Console().warn("The upload of the first checkpoint is incomplete, so the run starts afresh.")
        manifests.set_aside_after(root, 0)
        with contextlib.suppress(FileNotFoundError):
            policy_path(run).rename(run / "damaged-policy.npz")


def _has_arrived(root: Path, number: int) -> bool:
    manifest = manifests.read_manifest(root, number)
    return manifest is not None and all((root / entry["file"]).exists() for entry in manifest.files)


def _policy_updates(run: Path) -> int | None:
    try:
        return read_policy(policy_path(run)).updates
    except InputError:
        return None


def _is_first_upload(run: Path) -> bool:
    """And too little of it to resume from. A later one is left for the user to restore."""
    first = run / "checkpoints" / manifests.folder_name(1)
    summary = read_summary(run)
    if (summary and summary["status"] == "finished") or set(first.parent.glob("[0-9]*/")) - {first}:
        return False
    manifest, learner = first / "manifest.json", first / "learner.npz"
    return (manifest.exists() or policy_path(run).exists()) and not (manifest.exists() and learner.exists())
