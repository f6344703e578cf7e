"""The checkpoints in one folder. A checkpoint exists from the moment its manifest does."""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from hvd_rl.atomic import remove_abandoned_drafts, write_whole
from hvd_rl.errors import InputError
from hvd_rl.runs.array_files import FileEntry

FORMAT_VERSION = 1
# The names that we write, and those of release 0.1.0's drafts. Whatever else lies among them is the user's.
_OWN_FILE = re.compile(
    r"\.?(manifest\.json|learner\.npz|(priorities-\d+|[0-9a-f]{32})\.npz\.lz4)(\.\d+\.partial)?"
)


@dataclass
class Progress:
    """The counters that a checkpoint holds. They are equal on all ranks."""

    env_steps: int = 0
    updates: int = 0
    skipped_updates: int = 0  # given up to a KL stop or a refill, and never made up for
    refill_until: int = 0  # the env step at which a replay that was lost is large enough again
    episodes: int = 0
    recent_returns: list[float] = field(default_factory=list)
    logged_at: int = 0
    evaluated_at: int = 0
    seconds: float = 0.0  # spent training, in all jobs of the run
    phase_seconds: dict[str, float] = field(default_factory=dict)
    evaluation: dict[str, Any] = field(default_factory=dict)  # the latest, as the summary has it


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


class RunState(BaseModel):
    """Where a run stands, and what tells it from another. It is the same on all ranks."""

    progress: Progress
    settings: dict[str, Any]
    task: dict[str, Any]
    frame_stack: int
    dataset_fingerprint: str | None
    statistics: dict[str, Any]  # of the observations
    return_statistics: list[Any] | None = None  # by which rewards are normalised
    transitions: int
    highest_priority: float
    metrics_lines: int
    initial_weights_sha256: str | None = None
    code: dict[str, str] = {}  # digests of the user's code, by the key that names it
    changes: list[Change] = []


class Manifest(RunState):
    format_version: int = FORMAT_VERSION
    number: int
    world_size: int
    learner: FileEntry
    replay: list[Segment]
    heads: list[int]  # each env's next position
    priorities: list[Segment]  # by rank
    replay_complete: bool
    run_id: str = ""
    jobs: list[tuple[str, int]] = []  # that led here, each with the number of its first checkpoint

    @model_validator(mode="after")
    def _identify_an_older_run(self) -> Self:
        self.run_id = self.run_id or self.learner["sha256"][:12]
        self.jobs = self.jobs or [(self.run_id, self.number)]
        return self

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
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{file}: has format version {manifest['format_version']}, and this hvd_rl reads up to "
            f"{FORMAT_VERSION}. Upgrade hvd_rl."
        )
    return Manifest(**manifest)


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
    for file in folder.glob("*"):
        if _OWN_FILE.fullmatch(file.name) and file not in needed:
            file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
