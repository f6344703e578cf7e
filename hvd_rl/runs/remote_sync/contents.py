"""What a mirror holds: a run folder's files under the same names, and `mirror.json`, which says whose they are."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from hvd_rl.errors import InputError
from hvd_rl.runs.array_files import FileEntry
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.code import FOLDER
from hvd_rl.storage.remote_folder import RemoteFolder

FORMAT_VERSION = 1
RECORD, SUMMARY = "mirror.json", "summary.json"
POLICIES = ("best_policy.npz", "policy.npz")
# All that a run has beside its checkpoints and its summary.
COMMON_FILES = ("config.yaml", "metrics.jsonl", "changes.jsonl", "tracking.json", *POLICIES)
COMMON_FOLDERS = (FOLDER, "tensorboard")
_PART = r"/(?!\.|__pycache__)[^/]+"
_IN_COMMON_FOLDER = re.compile(
    rf"{FOLDER}(/[0-9a-f]{{16}}({_PART})*)?|tensorboard(/events\.out\.tfevents\.[^/]+)?"
)
_IN_CHECKPOINTS = re.compile(
    r"checkpoints(/replay(/[0-9a-f]{32}\.npz\.lz4)?"
    r"|/(?P<number>\d{6}|[1-9]\d{6,})(/(manifest\.json|learner\.npz|priorities-\d+\.npz\.lz4))?)?"
)


class ForeignMirrorError(InputError):
    """The mirror is not, or no longer, this job's to write to."""


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    run_id: str
    job_id: str  # of the one job that may write
    settings: dict[str, Any]
    trained: bool = False  # a whole checkpoint or a final policy has arrived


def is_common(name: str) -> bool:
    return name in COMMON_FILES or bool(_IN_COMMON_FOLDER.fullmatch(name))


def in_checkpoints(name: str) -> bool:
    return bool(_IN_CHECKPOINTS.fullmatch(name))


def number_of(name: str) -> int | None:
    """Of the checkpoint in whose folder the file lies."""
    match = _IN_CHECKPOINTS.fullmatch(name)
    return int(match["number"]) if match and match["number"] else None


def manifest_name(number: int) -> str:
    return f"checkpoints/{manifests.folder_name(number)}/manifest.json"


def name_of(entry: FileEntry) -> str:
    return f"checkpoints/{entry['file']}"


def own_files(remote: RemoteFolder, folder: str = "") -> dict[str, int | None]:
    """With their sizes. Whatever else lies in the mirror is the user's."""
    found = remote.files(folder, lambda n: n in (RECORD, SUMMARY) or is_common(n) or in_checkpoints(n))
    return {name: entry.size for name, entry in found.items()}


def committed_numbers(files: dict[str, Any]) -> list[int]:
    """Newest first."""
    numbers = {number for name in files if (number := number_of(name)) is not None}
    return sorted((number for number in numbers if manifest_name(number) in files), reverse=True)


def read_manifest(remote: RemoteFolder, number: int) -> Manifest | None:
    name = manifest_name(number)
    return manifests.decode(remote.read(name) or b"", f"{remote.url}/{name}")


def read_record(remote: RemoteFolder) -> Record | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        data = json.loads(remote.read(RECORD) or b"")
        if data["format_version"] > FORMAT_VERSION:
            raise ForeignMirrorError(
                f"{remote.url}/{RECORD}: has format version {data['format_version']}. Upgrade hvd_rl."
            )
        return Record(**data)
    return None


@dataclass
class Contents:
    files: dict[str, int | None]
    record: Record | None
    newest: Manifest | None  # of those that can be read
    summary: dict[str, Any] | None

    @classmethod
    def read(cls, remote: RemoteFolder) -> "Contents":
        record, files, summary = read_record(remote), own_files(remote), None
        found = (read_manifest(remote, number) for number in committed_numbers(files))
        with contextlib.suppress(ValueError, TypeError):
            summary = dict(json.loads(remote.read(SUMMARY) or b"")) if SUMMARY in files else None
        return cls(files, record, next(filter(None, found), None), summary)

    def to_json(self) -> list[Any]:
        return [self.files, *(own and own.model_dump() for own in (self.record, self.newest)), self.summary]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Contents":
        files, record, newest, summary = data
        return cls(files, record and Record(**record), newest and Manifest(**newest), summary)

    @property
    def run_id(self) -> str | None:
        return self.newest.run_id if self.newest else self.record.run_id if self.record else None

    @property
    def status(self) -> str | None:
        return (self.summary or {}).get("status")

    @property
    def trained(self) -> bool:
        return bool(committed_numbers(self.files) or (self.record and self.record.trained))

    @property
    def vacant(self) -> bool:
        """Empty, or left by a job that failed before it had learned anything."""
        failed = self.record and self.status == "failed" and not self.files.keys() & POLICIES
        return not self.trained and (bool(failed) or all(map(in_checkpoints, self.files)))

    def is_held_by(self, local: Manifest | None) -> bool:
        """Whether a folder whose newest checkpoint is `local` has come at least as far."""
        return bool(local and (not self.newest or local.follows(self.newest)))

    def is_as(self, earlier: "Contents") -> bool:
        jobs = {own.record and own.record.job_id for own in (self, earlier)}
        return (
            len(jobs) == 1 and manifests.same(self.newest, earlier.newest) and self.vacant == earlier.vacant
        )
