"""What a checkpoint holds, and how the checkpoints of one folder are listed, committed and deleted.

`root` is always a run's `checkpoints` folder. Nothing here uses a collective.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from hvd_rl.atomic import remove_abandoned_drafts, write_whole
from hvd_rl.runs import migrations
from hvd_rl.runs.array_files import FileEntry, sha256_of
from hvd_rl.runs.format_version import FORMAT_VERSION, require_readable

# The names that we write. Whatever else lies among them is the user's.
_CHECKPOINT_FILE = re.compile(r"manifest\.json|learner\.npz|(priorities-\d+|[0-9a-f]{32})\.npz\.lz4")

# What a checkpoint holds


@dataclass
class Progress:
    """The job's counters, which are equal on all ranks."""

    env_steps: int = 0
    updates: int = 0
    skipped_updates: int = 0  # given up to a KL stop or a refill, and never made up for
    refill_until: int = 0  # the env step at which a replay that was lost is large enough again

    def load(self, saved: "Progress") -> None:
        """Takes another's counts in place, because the job's parts share this object."""
        vars(self).update(vars(saved))


class Change(BaseModel):
    """A change of one setting, made on purpose when the run resumed."""

    key: str
    old: Any
    new: Any
    env_steps: int
    updates: int
    time: str


class Segment(FileEntry):
    """A file that holds rows `starts[i]` to `stops[i]` of env `first_env + i`, or their priorities."""

    first_env: int
    starts: list[int]
    stops: list[int]


class JobStart(NamedTuple):
    """Where one job took a run up."""

    job_id: str
    first_number: int  # of the first checkpoint that it writes


class Snapshot(BaseModel):
    """What a job hands over for a checkpoint, beside its learner's arrays. It is the same on all ranks."""

    # What tells this run from another. `plan_resume` compares it with the command that resumes.
    settings: dict[str, Any]  # `experiment_settings`, which leaves out the keys that any job may change
    task: dict[str, Any]
    frame_stack: int
    code: dict[str, str]  # digests of the user's code, by the key that names it
    inputs: dict[str, list[str]] = {}  # see `runs/resume/inputs.py`
    dataset_fingerprint: str | None
    initial_weights_sha256: str | None
    changes: list[Change]

    # Where it stands.
    progress: Progress
    metrics_lines: int  # `metrics.jsonl` is cut here on resuming
    parts: dict[str, dict[str, Any]]  # each part's `state_dict`, by the names in `Job._parts`


class Manifest(Snapshot):
    """A checkpoint's `manifest.json`: the snapshot, and the files that hold the rest."""

    format_version: int = FORMAT_VERSION
    number: int
    world_size: int
    run_id: str
    jobs: list[JobStart]  # every job that led here. The last one wrote this checkpoint

    learner: FileEntry  # `Learner.state_dict`
    replay: list[Segment]
    heads: list[int]  # for each env, the position in its ring at which its next row goes
    transitions: int  # in the replay buffers of all ranks
    replay_complete: bool  # false while the newest rows of a stopping job have yet to be written
    priorities: list[Segment]  # by rank
    highest_priority: float  # which a new transition gets

    @property
    def files(self) -> list[FileEntry]:
        return [*self.replay, *self.priorities, self.learner]

    def follows(self, other: "Manifest") -> bool:
        """Returns whether this is `other`, or was trained on from it.

        The numbers alone do not tell, because two jobs may each go on from the same checkpoint.
        """
        if self.number < other.number:
            return False
        jobs_until_then = [job for job in self.jobs if job.first_number <= other.number]
        return bool(jobs_until_then) and jobs_until_then[-1] == other.jobs[-1]


def same_checkpoint(first: Manifest | None, second: Manifest | None) -> bool:
    """Returns whether both have the same number and were written by the same job, or both are None."""
    if first is None or second is None:
        return first is second
    return first.number == second.number and first.jobs[-1].job_id == second.jobs[-1].job_id


# A manifest as bytes


def encode(manifest: Manifest) -> bytes:
    fields = manifest.model_dump()
    return json.dumps({"sha256": _checksum(fields), "checkpoint": fields}).encode()


def decode(data: bytes, file: str) -> Manifest | None:
    """Returns the manifest, or None if it is damaged. Raises InputError, naming `file`, for a newer format.

    The checksum covers the version, so damage never passes for a newer format.
    """
    try:
        stored = json.loads(data)
        fields = stored["checkpoint"]
        if stored["sha256"] != _checksum(fields):
            return None
    except (ValueError, KeyError, TypeError):
        return None
    require_readable(file, fields["format_version"])
    return Manifest(**migrations.manifest(fields))


def _checksum(fields: dict[str, Any]) -> str:
    return sha256_of(json.dumps(fields, sort_keys=True).encode())


# The checkpoints in a folder


def folder_name(number: int) -> str:
    return f"{number:06d}"


def commit(root: Path, manifest: Manifest) -> None:
    """Writes the manifest, which makes its checkpoint exist. The files that it names must be on disk."""
    write_whole(_manifest_path(root, manifest.number), encode(manifest))


def committed_numbers(root: Path) -> list[int]:
    """Returns the numbers of the checkpoints that have a manifest, newest first."""
    return [number for number in _folder_numbers(root) if _manifest_path(root, number).exists()]


def read_manifest(root: Path, number: int) -> Manifest | None:
    """Returns a checkpoint's manifest, or None if it is missing or damaged."""
    file = _manifest_path(root, number)
    try:
        return decode(file.read_bytes(), str(file))
    except OSError:
        return None


def newest(root: Path) -> Manifest | None:
    """Returns the newest manifest that can be read, without checking the files that it names."""
    for number in committed_numbers(root):
        if manifest := read_manifest(root, number):
            return manifest
    return None


def _manifest_path(root: Path, number: int) -> Path:
    return root / folder_name(number) / "manifest.json"


def _folder_numbers(root: Path) -> list[int]:
    """Returns the numbers of all checkpoint folders, committed or not, newest first."""
    names = [path.name for path in root.glob("[0-9]*/") if path.name.isdecimal()]
    return sorted((int(name) for name in names if name == folder_name(int(name))), reverse=True)


# Deleting


def set_aside_after(root: Path, resumed: int) -> None:
    """Frees the numbers that a run resumed from checkpoint `resumed` will use.

    A checkpoint that was once committed is renamed, not deleted.
    """
    committed = committed_numbers(root)
    # A job that died can have begun one more checkpoint. A folder with a higher number is the user's.
    last_begun = max(committed, default=0) + 1
    for number in _folder_numbers(root):
        if not resumed < number <= last_begun:
            continue
        folder = root / folder_name(number)
        if number in committed:
            folder.rename(root / f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}")
        else:
            _remove_files(folder)


def prune(root: Path, keep: int, pinned: Iterable[str] = ()) -> None:
    """Deletes all but the `keep` newest checkpoints, and the replay that only the deleted ones needed.

    The `pinned` files stay, since they are on their way to the mirror. No rank may be writing meanwhile.
    """
    kept = committed_numbers(root)[:keep]
    newest_number = max(kept, default=0)
    needed = {root / name for name in pinned}
    for number in reversed(_folder_numbers(root)):
        if number < newest_number and number not in kept:
            _manifest_path(root, number).unlink(missing_ok=True)  # first, so that it never outlives its files
            _remove_files(root / folder_name(number), needed)
    for number in kept:
        if manifest := read_manifest(root, number):
            needed.update(root / segment["file"] for segment in manifest.replay)
    _remove_files(root / "replay", needed)


def _remove_files(folder: Path, needed: Container[Path] = ()) -> None:
    """Removes our files that are not `needed`, and then the folder if it is empty."""
    remove_abandoned_drafts(folder)
    migrations.remove_drafts(folder)
    for file in folder.glob("*"):
        if _CHECKPOINT_FILE.fullmatch(file.name) and file not in needed:
            file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
