"""The checkpoints in one folder. A checkpoint exists from the moment its manifest does."""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hvd_rl.atomic import remove_abandoned_drafts, write_whole
from hvd_rl.runs import migrations
from hvd_rl.runs.array_files import FileEntry
from hvd_rl.runs.format_version import FORMAT_VERSION, require_readable

# The names that we write. Whatever else lies among them is the user's.
_CHECKPOINT_FILE = re.compile(r"manifest\.json|learner\.npz|(priorities-\d+|[0-9a-f]{32})\.npz\.lz4")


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
    """Of one setting, made on purpose when the run resumed."""

    key: str
    old: Any
    new: Any
    env_steps: int
    updates: int
    time: str


class Segment(FileEntry):
    """Rows `starts[i]` to `stops[i]` of env `first_env + i`, or their priorities."""

    first_env: int
    starts: list[int]
    stops: list[int]


class Snapshot(BaseModel):
    """What a job hands over for a checkpoint, beside its learner's arrays. It is the same on all ranks."""

    # What tells this run from another. `plan_resume` compares it with the command that resumes.
    settings: dict[str, Any]
    task: dict[str, Any]
    frame_stack: int
    code: dict[str, str]  # digests of the user's code, by the key that names it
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
    jobs: list[tuple[str, int]]  # the id of each job that led here, with the number of its first checkpoint

    learner: FileEntry  # `Learner.state_dict`
    replay: list[Segment]
    heads: list[int]  # each env's next position
    transitions: int  # in the replay buffers of all ranks
    replay_complete: bool  # false while the newest rows of a stopping job have yet to be written
    priorities: list[Segment]  # by rank
    highest_priority: float  # which a new transition gets

    @property
    def key(self) -> tuple[str, int]:
        """Tells it from every other checkpoint, also from one of the same number."""
        return self.jobs[-1][0], self.number

    @property
    def files(self) -> list[FileEntry]:
        """All that it names."""
        return [*self.replay, *self.priorities, self.learner]

    def follows(self, other: "Manifest") -> bool:
        """Whether this is `other`, or was trained on from it. Two jobs may each go on from one checkpoint."""
        earlier = [job for job in self.jobs if job[1] <= other.number]
        return other.number <= self.number and earlier[-1:] == other.jobs[-1:]


def same(first: Manifest | None, second: Manifest | None) -> bool:
    return (first and first.key) == (second and second.key)


def folder_name(number: int) -> str:
    return f"{number:06d}"


def _numbered(root: Path) -> list[int]:
    """Newest first, whether whole or not."""
    names = (path.name for path in root.glob("[0-9]*/") if path.name.isdecimal())
    return sorted((int(name) for name in names if name == folder_name(int(name))), reverse=True)


def committed_numbers(root: Path) -> list[int]:
    return [number for number in _numbered(root) if (root / folder_name(number) / "manifest.json").exists()]


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def encode(manifest: Manifest) -> bytes:
    data = manifest.model_dump()
    return json.dumps({"sha256": _digest(data), "checkpoint": data}).encode()


def commit(root: Path, manifest: Manifest) -> None:
    write_whole(root / folder_name(manifest.number) / "manifest.json", encode(manifest))


def read_manifest(root: Path, number: int) -> Manifest | None:
    file = root / folder_name(number) / "manifest.json"
    try:
        return decode(file.read_bytes(), str(file))
    except OSError:
        return None


def newest(root: Path) -> Manifest | None:
    """Of those that can be read."""
    return next(filter(None, (read_manifest(root, number) for number in committed_numbers(root))), None)


def decode(data: bytes, file: str) -> Manifest | None:
    """None if it is damaged. The version is inside the checksum, so damage never passes for a newer format."""
    try:
        stored = json.loads(data)
        manifest = stored["checkpoint"]
        if stored["sha256"] != _digest(manifest):
            return None
    except (ValueError, KeyError, TypeError):
        return None
    require_readable(file, manifest["format_version"])
    return Manifest(**migrations.manifest(manifest))


def set_aside_after(root: Path, resumed: int) -> None:
    """Clears the numbers that the resumed run will use. What was once committed is renamed, not deleted."""
    committed = committed_numbers(root)
    for number in _numbered(root):
        folder = root / folder_name(number)
        if number > resumed and number in committed:
            folder.rename(root / f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}")
        elif resumed < number <= max(committed, default=0) + 1:  # no later one can be a draft of ours
            _remove(folder)


def prune(root: Path, keep: int, pinned: Iterable[str] = ()) -> None:
    """Deletes older checkpoints, and the replay that only they needed, but no pinned file. No rank may be writing."""
    kept, needed = committed_numbers(root)[:keep], {root / name for name in pinned}
    for number in {number for number in _numbered(root) if number < max(kept, default=0)} - set(kept):
        (root / folder_name(number) / "manifest.json").unlink(missing_ok=True)
        _remove(root / folder_name(number), needed)
    manifests = filter(None, (read_manifest(root, number) for number in kept))
    needed |= {root / segment["file"] for manifest in manifests for segment in manifest.replay}
    _remove(root / "replay", needed)


def _remove(folder: Path, needed: Container[Path] = ()) -> None:
    """Our own files in it, and the folder if that empties it."""
    remove_abandoned_drafts(folder)
    migrations.remove_drafts(folder)
    for file in folder.glob("*"):
        if _CHECKPOINT_FILE.fullmatch(file.name) and file not in needed:
            file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
