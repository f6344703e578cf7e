"""One rank's writes to the mirror, in an order that leaves a whole checkpoint there at every moment."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

from hvd_rl.errors import JobError, ReportedError
from hvd_rl.runs.array_files import read_entry
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.remote_sync import contents
from hvd_rl.runs.remote_sync.contents import Contents, ForeignMirrorError, Record
from hvd_rl.storage.remote_folder import RemoteFolder

_POLL_SECONDS = (0.05, 2.0)  # the wait for other ranks' files starts at the first, and slows to the second
_REPLAY = "checkpoints/replay"


class UnclaimedError(JobError):
    """The mirror has lost its record, as when the bucket was emptied."""


class Plan(NamedTuple):
    """The same on all ranks. Names are relative to the run folder."""

    manifest: Manifest | None  # None while only replay goes ahead of its checkpoint
    senders: dict[str, int]  # the rank that sends each file
    sizes: dict[str, int]
    live: set[str]  # the replay that later checkpoints will need
    final: bool


class Transfers:
    """Its methods use no collective, and are called by one thread at a time."""

    def __init__(self, remote: RemoteFolder, run: Path, record: Record, keep: int) -> None:
        self._remote, self._run, self._record, self._keep = remote, run, record, keep
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each file when it went
        self._needs: dict[int, set[str]] = {}  # the replay of the mirror's checkpoints, by number
        self.advanced_at = time.monotonic()  # when a file last arrived, not counting repeats

    def claim(self, seen: Contents | None, resumed: int, ours: Manifest | None) -> None:
        """`seen` is what the job found at its start, if anything, and `resumed` the checkpoint that it took."""
        remote, now = self._remote, Contents.read(self._remote)
        kept = now.newest.number if now.newest else 0
        if seen and now.is_as(seen):
            kept = min(kept, resumed)
        elif not now.vacant and now.run_id != self._record.run_id:
            raise ForeignMirrorError(f"{remote.url}: holds another run.")
        elif now.newest and not (ours and ours.follows(now.newest)):
            raise ForeignMirrorError(
                f"{remote.url}: another job has taken this run further there, to checkpoint {kept}. The same "
                "command resumes from that."
            )
        self._record.trained = now.trained
        self._write_record()
        self._needs.clear()
        later = [name for name in now.files if (contents.number_of(name) or 0) > kept]
        committed = contents.committed_numbers(now.files)
        for name in later:
            if contents.number_of(name) in committed:
                _, folder, file = name.split("/")
                aside = f"checkpoints/damaged-{folder}-{self._record.job_id[:6]}/{file}"
                remote.write(aside, remote.read(name) or b"")
        unfinished = () if now.trained else contents.COMMON_FILES
        self._remove([name for name in (contents.SUMMARY, *unfinished) if name in now.files] + later)
        for folder in ("", _REPLAY, *contents.COMMON_FOLDERS):
            remote.tidy(folder)

    def _write_record(self) -> None:
        self._remote.write(contents.RECORD, self._record.model_dump_json(indent=2).encode())

    def require_claim(self) -> None:
        record = contents.read_record(self._remote)
        if record is None:
            raise UnclaimedError(f"{self._remote.url}: has no readable {contents.RECORD} any more.")
        if record.job_id != self._record.job_id:
            raise ForeignMirrorError(f"{self._remote.url}: another job has taken it over.")

    def send_share(self, plan: Plan, rank: int) -> None:
        own = [name for name, sender in plan.senders.items() if sender == rank]
        if not own:
            return
        self.require_claim()
        there, root = self._sizes(own), self._run / "checkpoints"
        entries = [plan.manifest.learner, *plan.manifest.priorities] if plan.manifest else []
        numbered = {contents.name_of(entry): entry for entry in entries}
        for name in own:
            if there.get(name) == plan.sizes[name]:
                continue
            # An earlier job may have left another checkpoint of this number on this host.
            data = read_entry(root, numbered[name]) if name in numbered else (self._run / name).read_bytes()
            if data is None:
                raise JobError(f"{self._run / name}: is missing or fails its checksum.")
            self._remote.write(name, data)
            self._note(name, (len(data), 0))

    def _sizes(self, names: list[str]) -> dict[str, int | None]:
        folders = {name.rpartition("/")[0] for name in names}
        return {name: own.size for folder in folders for name, own in self._remote.children(folder).items()}

    def _note(self, name: str, stamp: tuple[int, int]) -> None:
        if self._sent.get(name) != stamp:
            self._sent[name], self.advanced_at = stamp, time.monotonic()

    def commit(self, plan: Plan, others_ended: threading.Event) -> str | None:
        """Once all ranks' files are there. Returns why old checkpoints could not be removed, if so."""
        manifest, pause, waiting = plan.manifest, _POLL_SECONDS[0], list(plan.sizes)
        while waiting:
            last_look, there = others_ended.is_set(), self._sizes(waiting)
            waiting = [name for name in waiting if there.get(name) != plan.sizes[name]]
            if waiting and last_look:
                raise JobError(f"{self._remote.url}: lacks {waiting[0]}.")
            if waiting:
                others_ended.wait(pause := min(1.5 * pause, _POLL_SECONDS[1]))
        self.require_claim()
        files = contents.own_files(self._remote)
        for name in self._common_files():
            self._send_if_changed(name, files)
        if manifest and (name := contents.manifest_name(manifest.number)) not in files:
            if (learner := contents.name_of(manifest.learner)) not in files:
                raise JobError(f"{self._run}: {learner} is missing.")
            self.require_claim()
            self._remote.write(name, manifests.encode(manifest))
            files[name], self._needs[manifest.number] = None, _replay_of(manifest)
        if not self._record.trained and (manifest or (self._run / "policy.npz").exists()):
            self._record.trained = True
            self._write_record()
        if plan.final and (self._run / contents.SUMMARY).exists():
            self._send_if_changed(contents.SUMMARY, files)
        try:
            self._prune(files, plan.live)
        except ReportedError as error:
            return str(error)
        return None

    def _common_files(self) -> list[str]:
        inner = (path for folder in contents.COMMON_FOLDERS for path in (self._run / folder).rglob("*"))
        names = [*(str(path.relative_to(self._run)) for path in inner), *contents.COMMON_FILES]
        return [name for name in names if contents.is_common(name) and (self._run / name).is_file()]

    def _send_if_changed(self, name: str, there: dict[str, int | None]) -> None:
        facts = (self._run / name).stat()
        stamp = facts.st_size, facts.st_mtime_ns
        only_grows = "/" in name  # events are appended, and a copy of code never changes
        if there.get(name) != facts.st_size or not (only_grows or self._sent.get(name) == stamp):
            self._remote.write(name, (self._run / name).read_bytes())
            self._note(name, stamp)

    def _prune(self, files: dict[str, int | None], live: set[str]) -> None:
        kept = contents.committed_numbers(files)[: self._keep]
        for number in kept:
            if number not in self._needs:
                self._needs[number] = _replay_of(contents.read_manifest(self._remote, number))
        self._needs = {number: self._needs[number] for number in kept}
        needed = live.union(*self._needs.values())
        old = [name for name in files if contents.in_checkpoints(name) and name not in needed]
        self._remove([name for name in old if contents.number_of(name) not in kept])

    def _remove(self, names: list[str]) -> None:
        """Manifests first, so that none outlives its files."""
        for name in sorted(names, key=lambda name: not name.endswith("/manifest.json")):
            self._remote.remove(name)
            self._sent.pop(name, None)
        for folder in {name.rpartition("/")[0] for name in names if contents.number_of(name)}:
            self._remote.tidy(folder, remove=True)


def _replay_of(manifest: Manifest | None) -> set[str]:
    return set(map(contents.name_of, manifest.replay)) if manifest else set()
