"""Reads what a mirror holds: its files, its newest checkpoint, and `mirror.json`, which says whose they are."""

import json
from typing import Any

from pydantic import BaseModel

from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest, same_checkpoint
from hvd_rl.runs.remote_sync import layout
from hvd_rl.runs.summary_file import Summary
from hvd_rl.storage.remote_folder import RemoteFolder

RECORD_FORMAT_VERSION = 1  # of `mirror.json` alone. The run's own files carry the run's version

FileSizes = dict[str, int | None]  # by name. A server may give no size


class ForeignMirrorError(InputError):
    """The mirror is not, or no longer, this job's to write to."""


class Record(BaseModel):
    """The mirror's `mirror.json`. A job claims the mirror by writing it."""

    format_version: int = RECORD_FORMAT_VERSION
    run_id: str
    job_id: str  # of the one job that may write
    settings: dict[str, Any]
    trained: bool = False  # a whole checkpoint or a final policy has arrived


class Contents(BaseModel):
    """What a mirror held at one moment."""

    files: FileSizes
    record: Record | None
    newest: Manifest | None  # of the checkpoints whose manifests can be read
    summary: Summary | None

    @property
    def run_id(self) -> str | None:
        source = self.newest or self.record
        return source.run_id if source else None

    @property
    def settings(self) -> dict[str, Any] | None:
        source = self.newest or self.record
        return source.settings if source else None

    @property
    def job_id(self) -> str | None:
        """The id of the job that has claimed the mirror."""
        return self.record.job_id if self.record else None

    @property
    def status(self) -> str | None:
        """How the latest job ended, if it has."""
        return self.summary.get("status") if self.summary else None

    @property
    def is_trained(self) -> bool:
        """Whether something learned has ever arrived, even if it is damaged or gone by now."""
        if layout.committed_numbers(self.files):
            return True
        return self.record is not None and self.record.trained

    @property
    def is_vacant(self) -> bool:
        """Whether any run may take the mirror: it is empty, or its job failed before it had learned anything."""
        if self.is_trained:
            return False
        has_policy = layout.POLICY in self.files or layout.BEST_POLICY in self.files
        if self.record and self.status == "failed" and not has_policy:
            return True
        return all(layout.in_checkpoints(name) for name in self.files)  # which no manifest names

    def is_reached_by(self, local: Manifest | None) -> bool:
        """Returns whether a folder whose newest checkpoint is `local` has come at least as far as the mirror."""
        if local is None:
            return False
        return self.newest is None or local.follows(self.newest)

    def is_unchanged_since(self, earlier: "Contents") -> bool:
        """Returns whether no other job has claimed the mirror, or taken its run further, in the meantime."""
        return (
            self.job_id == earlier.job_id
            and same_checkpoint(self.newest, earlier.newest)
            and self.is_vacant == earlier.is_vacant
        )


def read_contents(remote: RemoteFolder) -> Contents:
    record = read_record(remote)
    files = list_files(remote)
    summary = read_mirrored_summary(remote) if layout.SUMMARY in files else None
    newest = _read_newest_manifest(remote, files)
    return Contents(files=files, record=record, newest=newest, summary=summary)


def require_no_running_job(remote: RemoteFolder, at_start: Contents) -> None:
    """Raises ForeignMirrorError if another job has written checkpoints since `at_start`.

    That job also removes its older ones, so a file that is missing then is no sign of damage.
    """
    if set(layout.committed_numbers(list_files(remote))) - set(layout.committed_numbers(at_start.files)):
        raise ForeignMirrorError(
            f"checkpoint.mirror: {remote.url}: another job is training this run, and keeps its checkpoints there. "
            "Let it end or stop it, and then run this command again. For a run of its own, give this job another "
            "checkpoint.mirror and another --run folder."
        )


def list_files(remote: RemoteFolder) -> FileSizes:
    """Returns the mirror's files, without any that the user keeps among them."""
    return {name: entry.size for name, entry in remote.files(wanted=layout.is_ours).items()}


def read_record(remote: RemoteFolder) -> Record | None:
    """Returns `mirror.json`, or None if it is missing or damaged. Raises ForeignMirrorError for a newer format."""
    try:
        fields = json.loads(remote.read_small(layout.RECORD) or b"")
        version = fields["format_version"]
        if version > RECORD_FORMAT_VERSION:
            raise ForeignMirrorError(
                f"{remote.url}/{layout.RECORD}: has format version {version}. Upgrade hvd_rl."
            )
        return Record(**fields)
    except (ValueError, KeyError, TypeError):
        return None


def read_manifest(remote: RemoteFolder, number: int) -> Manifest | None:
    """Returns a checkpoint's manifest, or None if it is missing or damaged."""
    name = layout.manifest_name(number)
    return manifests.decode(remote.read(name) or b"", f"{remote.url}/{name}")


def _read_newest_manifest(remote: RemoteFolder, files: FileSizes) -> Manifest | None:
    for number in layout.committed_numbers(files):
        if manifest := read_manifest(remote, number):
            return manifest
    return None


def read_mirrored_summary(remote: RemoteFolder) -> Summary | None:
    try:
        summary = json.loads(remote.read_small(layout.SUMMARY) or b"")
    except ValueError:
        return None
    return summary if isinstance(summary, dict) else None
