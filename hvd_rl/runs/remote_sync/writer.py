"""One rank's writes to the mirror, in an order that leaves a whole checkpoint there at every moment.

The lead rank calls `claim` once. Then, for each transfer, every rank calls `send_share`, and the lead calls `commit`.
"""

import json
import threading
import time
from pathlib import Path
from typing import NamedTuple

from hvd_rl.errors import JobError, ReportedError
from hvd_rl.runs.array_files import read_entry
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.code import is_private_copy
from hvd_rl.runs.remote_sync import contents, layout
from hvd_rl.runs.remote_sync.contents import Contents, FileSizes, ForeignMirrorError, Record
from hvd_rl.runs.remote_sync.held_back import once_mirrored
from hvd_rl.runs.summary_file import read_summary
from hvd_rl.storage.remote_folder import RemoteFolder, is_closed

# The lead looks for the other ranks' files often at first, and then ever more rarely.
_FIRST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 2.0


class UnclaimedError(JobError):
    """The mirror has lost its record, as when the bucket was emptied."""


class TransferPlan(NamedTuple):
    """What one transfer sends. It is the same on all ranks, and its names are relative to the run folder."""

    manifest: Manifest | None  # None if only replay is sent, ahead of its checkpoint
    senders: dict[str, int]  # the rank that sends each file
    sizes: dict[str, int]
    live_replay: set[str]  # the segments that later checkpoints will need
    is_final: bool  # the job has ended, so its summary is sent too


class _Version(NamedTuple):
    """Tells one state of a local file from another."""

    size: int
    modified_ns: int = 0  # left out for a checkpoint's files, which never change


class MirrorWriter:
    """Makes one rank's requests. Its methods use no collective, and are called by one thread at a time."""

    def __init__(self, remote: RemoteFolder, run: Path, record: Record, keep: int) -> None:
        self._remote = remote
        self._run = run
        self._record = record
        self._keep = keep
        self._sent: dict[str, _Version] = {}  # what this rank last sent of each file
        self._replay_by_checkpoint: dict[int, set[str]] = {}  # spares reading the mirror's manifests again
        self.advanced_at = time.monotonic()  # when a file last arrived, not counting repeats

    # Claiming

    def claim(self, at_start: Contents | None, resumed_number: int, newest: Manifest | None) -> None:
        """Makes the mirror this job's, and clears away what the job is going to write anew.

        `at_start` is what the mirror held when the job began, if it could be read. `resumed_number` is the checkpoint
        that the job resumed from, or 0, and `newest` is the job's newest by now.
        """
        now = contents.read_contents(self._remote)
        last_kept = now.newest.number if now.newest else 0
        if at_start and now.is_unchanged_since(at_start):
            last_kept = min(
                last_kept, resumed_number
            )  # the job has seen any later ones, and found them damaged
        else:
            self._require_no_other_work(now, newest)

        self._record.trained = now.is_trained
        self._write_record()
        self._replay_by_checkpoint.clear()

        later_files = [name for name in now.files if (layout.checkpoint_number(name) or 0) > last_kept]
        self._copy_aside(later_files, layout.committed_numbers(now.files))
        outdated = [layout.SUMMARY] if now.is_trained else [layout.SUMMARY, *layout.COMMON_FILES]
        self._remove([name for name in outdated if name in now.files] + later_files)
        for folder in ("", layout.REPLAY_FOLDER, *layout.COMMON_FOLDERS):
            self._remote.tidy(folder)

    def require_claim(self) -> None:
        """Raises ForeignMirrorError if another job has claimed the mirror since, and UnclaimedError if none has it."""
        record = contents.read_record(self._remote)
        if record is None:
            raise UnclaimedError(f"{self._remote.url}: has no readable {layout.RECORD} any more.")
        if record.job_id != self._record.job_id:
            raise ForeignMirrorError(f"{self._remote.url}: another job has taken it over.")

    def _require_no_other_work(self, now: Contents, newest: Manifest | None) -> None:
        """Raises ForeignMirrorError if the mirror holds work that this job's checkpoints do not follow from."""
        if not now.is_vacant and now.run_id != self._record.run_id:
            raise ForeignMirrorError(f"{self._remote.url}: holds another run.")
        if now.newest and not now.is_reached_by(newest):
            raise ForeignMirrorError(
                f"{self._remote.url}: another job has taken this run further there, to checkpoint "
                f"{now.newest.number}. The same command resumes from that."
            )

    def _write_record(self) -> None:
        data = self._record.model_dump_json(indent=2).encode()
        self._remote.write(layout.RECORD, data, private=is_closed(self._run, layout.CONFIG))

    def _copy_aside(self, names: list[str], committed_numbers: list[int]) -> None:
        """Copies those of the files that belong to a committed checkpoint to a `damaged-` folder."""
        for name in names:
            if layout.checkpoint_number(name) in committed_numbers:
                root, folder, file = name.split("/")
                aside = f"{root}/damaged-{folder}-{self._record.job_id[:6]}/{file}"
                self._remote.write(
                    aside, self._remote.read(name) or b"", private=self._remote.is_private(name)
                )

    # Sending

    def send_share(self, plan: TransferPlan, rank: int) -> None:
        """Sends the files that the plan gives to this rank, unless the mirror has them already."""
        names = [name for name, sender in plan.senders.items() if sender == rank]
        if not names:
            return
        self.require_claim()
        mirrored = self._list_folders_of(names)
        for name in names:
            if mirrored.get(name) != plan.sizes[name]:
                data = self._read_checkpoint_file(name, plan.manifest)
                self._send(name, data, _Version(len(data)))

    def _read_checkpoint_file(self, name: str, manifest: Manifest | None) -> bytes:
        """Returns a local file's contents. Raises JobError if it is not the file that the manifest names.

        That can happen in a numbered folder, where an earlier job may have left another checkpoint of this number.
        A segment of replay has a name of its own, and needs no check.
        """
        numbered_entries = [manifest.learner, *manifest.priorities] if manifest else []
        for entry in numbered_entries:
            if layout.name_of(entry) == name:
                data = read_entry(self._run / layout.CHECKPOINTS_FOLDER, entry)
                if data is None:
                    raise JobError(f"{self._run / name}: is missing or fails its checksum.")
                return data
        return (self._run / name).read_bytes()

    def _send(self, name: str, data: bytes, version: _Version) -> None:
        self._remote.write(name, data, private=is_closed(self._run, name))
        if self._sent.get(name) != version:
            self._sent[name] = version
            self.advanced_at = time.monotonic()

    def _list_folders_of(self, names: list[str]) -> FileSizes:
        """Returns what the mirror has in the folders of these files, which takes one request for each folder."""
        sizes: FileSizes = {}
        for folder in {layout.folder_of(name) for name in names}:
            sizes |= {name: entry.size for name, entry in self._remote.children(folder).items()}
        return sizes

    # Committing

    def commit(self, plan: TransferPlan, others_ended: threading.Event) -> str | None:
        """Waits for all ranks' files, sends the common files, the manifest and the summary, and then prunes.

        So a manifest in the mirror always has its files, its config and its policy, and a summary has its checkpoint.
        `others_ended` is set once no other rank is sending any more.

        Returns why old checkpoints could not be removed, if so. That does not fail the transfer.
        """
        self._wait_for_files(plan, others_ended)
        self.require_claim()
        mirrored = contents.list_files(self._remote)
        for name in self._local_common_files():
            self._send_if_changed(name, mirrored)
        if plan.manifest:
            self._send_manifest(plan.manifest, mirrored)
        if not self._record.trained and (plan.manifest or (self._run / layout.POLICY).exists()):
            self._record.trained = True
            self._write_record()
        if plan.is_final:
            self._send_summary()
        try:
            self._prune(mirrored, plan.live_replay)
        except ReportedError as error:
            return str(error)
        return None

    def _wait_for_files(self, plan: TransferPlan, others_ended: threading.Event) -> None:
        """Returns once the mirror has all files of the plan. Raises JobError if one is no longer on its way.

        It asks the mirror and not the ranks, so that a commit need not wait for the end of a round.
        """
        missing = list(plan.sizes)
        pause = _FIRST_POLL_SECONDS
        while missing:
            is_last_look = others_ended.is_set()  # read before the listing, or a file could arrive in between
            mirrored = self._list_folders_of(missing)
            missing = [name for name in missing if mirrored.get(name) != plan.sizes[name]]
            if not missing:
                return
            if is_last_look:
                raise JobError(f"{self._remote.url}: lacks {missing[0]}.")
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
            others_ended.wait(pause)

    def _local_common_files(self) -> list[str]:
        paths = [path for folder in layout.COMMON_FOLDERS for path in (self._run / folder).rglob("*")]
        names = [*(str(path.relative_to(self._run)) for path in paths), *layout.COMMON_FILES]
        names = [name for name in names if layout.is_common(name) and (self._run / name).is_file()]
        return [name for name in names if not is_private_copy(self._run, name)]

    def _send_if_changed(self, name: str, mirrored: FileSizes) -> None:
        file = self._run / name
        stat = file.stat()
        version = _Version(stat.st_size, stat.st_mtime_ns)
        has_same_size = mirrored.get(name) == version.size
        size_tells_all = layout.in_common_folder(name)  # events are only appended, and code never changes
        if has_same_size and (size_tells_all or self._sent.get(name) == version):
            return
        self._send(name, file.read_bytes(), version)

    def _send_summary(self) -> None:
        if summary := read_summary(self._run):
            data = json.dumps(once_mirrored(summary), indent=2).encode() + b"\n"
            self._send(layout.SUMMARY, data, _Version(len(data)))

    def _send_manifest(self, manifest: Manifest, mirrored: FileSizes) -> None:
        """Makes the checkpoint exist in the mirror, unless it does, and adds its manifest to `mirrored`."""
        name = layout.manifest_name(manifest.number)
        if name in mirrored:
            return
        learner = layout.name_of(manifest.learner)
        if learner not in mirrored:
            raise JobError(f"{self._run}: {learner} is missing.")
        self.require_claim()
        self._remote.write(name, manifests.encode(manifest), private=is_closed(self._run, name))
        mirrored[name] = None
        self._replay_by_checkpoint[manifest.number] = _replay_names(manifest)

    # Removing

    def _prune(self, mirrored: FileSizes, live_replay: set[str]) -> None:
        """Removes all but the newest checkpoints, and the replay that neither they nor later ones need."""
        kept = layout.committed_numbers(mirrored)[: self._keep]
        for number in kept:
            if number not in self._replay_by_checkpoint:
                manifest = contents.read_manifest(self._remote, number)
                self._replay_by_checkpoint[number] = _replay_names(manifest) if manifest else set()
        self._replay_by_checkpoint = {number: self._replay_by_checkpoint[number] for number in kept}
        needed_replay = live_replay.union(*self._replay_by_checkpoint.values())

        def is_needed(name: str) -> bool:
            return name in needed_replay or layout.checkpoint_number(name) in kept

        self._remove([name for name in mirrored if layout.in_checkpoints(name) and not is_needed(name)])

    def _remove(self, names: list[str]) -> None:
        """Removes files from the mirror. Manifests go first, so that none outlives its files."""
        manifest_names = [name for name in names if name.endswith("/manifest.json")]
        other_names = [name for name in names if not name.endswith("/manifest.json")]
        for name in manifest_names + other_names:
            self._remote.remove(name)
            self._sent.pop(name, None)
        for folder in {layout.folder_of(name) for name in names if layout.checkpoint_number(name)}:
            self._remote.tidy(folder, remove=True)


def _replay_names(manifest: Manifest) -> set[str]:
    return {layout.name_of(segment) for segment in manifest.replay}
