"""Chooses the checkpoint to resume from, in whichever rank's folder it lies, and loads it on all ranks."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.errors import InputError
from hvd_rl.runs.array_files import FileEntry, read_entry, unpack
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest, Segment
from hvd_rl.runs.checkpoints.replay_segments import holds_any
from hvd_rl.runs.checkpoints.writing import Checkpoints
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.restoring import Restorer


class Candidate(NamedTuple):
    manifest: Manifest
    learner: dict[str, np.ndarray]


class Recovery:
    def __init__(
        self,
        folder: RunFolder,
        coordinator: Coordinator,
        warn: Callable[[str], None],
        mirror: Restorer | None = None,
    ) -> None:
        self._folder, self._coordinator, self._warn, self._mirror = folder, coordinator, warn, mirror
        self.run, self._root = folder.path, folder.checkpoints
        self._intact: dict[str, bool] = {}

    def newest(self) -> Manifest | None:
        """The newest manifest that any rank can read, which is enough to tell what the run is."""
        own = self._coordinator.run_here(
            lambda: manifests.newest(self._root) if self._folder.is_owner else None
        )
        found = self._coordinator.ranks.gather(own and own.model_dump())
        return next((Manifest(**data) for data in found if data), None)

    def choose(self, checkpoints: Checkpoints) -> Candidate | None:
        """The newest whole checkpoint; failing that, the newest whose learner is whole. None for a new run."""
        coordinator = self._coordinator
        own = coordinator.run_here(
            lambda: manifests.committed_numbers(self._root) if self._folder.is_owner else []
        )
        numbers = sorted({number for seen in coordinator.ranks.gather(own) for number in seen}, reverse=True)
        chosen, faults, oldest = None, {}, self._mirror.oldest if self._mirror else 0
        for number in (number for number in numbers if number >= oldest):
            candidate = self._read(number)
            if candidate is None:
                faults[number] = "its manifest or learner.npz"
            elif damaged := self._damaged_file(candidate.manifest, checkpoints):
                chosen, faults[number] = chosen or candidate, damaged
            else:
                chosen = candidate
                break
        if numbers and chosen is None:
            coordinator.fail(
                InputError(
                    f"{self._root}: every checkpoint is damaged. Restore one from a copy, or start again "
                    "with another --run folder."
                )
            )
        for number, what in faults.items():
            if chosen and number >= chosen.manifest.number:
                self._warn(f"Checkpoint {number} is damaged: {what} is missing or fails its checksum.")
        return chosen

    def _read(self, number: int) -> Candidate | None:
        def read() -> tuple[bytes, bytes] | None:
            manifest = manifests.read_manifest(self._root, number) if self._folder.is_owner else None
            learner = manifest and read_entry(self._root, manifest.learner)
            return (json.dumps(manifest.model_dump()).encode(), learner) if manifest and learner else None

        ranks, own = self._coordinator.ranks, self._coordinator.run_here(read)
        if self._mirror and not any(ranks.gather(own is not None)):
            self._fetch_learner(self._mirror, number)
            own = self._coordinator.run_here(read)
        holders = ranks.gather(own is not None)
        if not any(holders):
            return None
        manifest, learner = (ranks.broadcast(data, holders.index(True)) for data in own or (b"", b""))
        return Candidate(Manifest(**json.loads(manifest)), unpack(learner))

    def _fetch_learner(self, mirror: Restorer, number: int) -> None:
        """On one host, which then broadcasts it."""
        ranks, owner = self._coordinator.ranks, self._folder.is_owner
        own = self._coordinator.run_here(
            lambda: manifests.read_manifest(self._root, number) if owner else None
        )
        first = not any(ranks.gather(own is not None)[: ranks.rank])
        mirror.fetch([own.learner] if own and first else [])

    def _damaged_file(self, manifest: Manifest, checkpoints: Checkpoints) -> str | None:
        entries: list[FileEntry] = [
            *checkpoints.needed(manifest),
            *self._priorities(manifest, checkpoints)[0],
        ]
        self._check(new := [entry for entry in entries if entry["file"] not in self._intact])
        if self._mirror:
            self._mirror.fetch(lacking := [entry for entry in new if not self._intact[entry["file"]]])
            self._check(lacking)
        own = next((entry["file"] for entry in entries if not self._intact[entry["file"]]), None)
        return next(filter(None, self._coordinator.ranks.gather(own)), None)

    def _check(self, entries: list[FileEntry]) -> None:
        def check() -> None:
            for entry in entries:
                name = entry["file"]
                self._intact[name] = self._may_be_elsewhere(name) or read_entry(self._root, entry) is not None
                self._coordinator.heartbeat()

        self._coordinator.run_in_background(check, supervised=False)

    def _priorities(
        self, manifest: Manifest, checkpoints: Checkpoints
    ) -> tuple[list[Segment], Segment | None]:
        """The files that this rank needs, and the one among them that has its dataset's."""
        ranks, files, envs = self._coordinator.ranks, manifest.priorities, checkpoints.files.envs
        # A dataset's shards, and so its priorities, are only the same at the same number of ranks.
        own = files[ranks.rank] if files and manifest.world_size == ranks.size else None
        tails = np.zeros(len(manifest.heads), np.int64)
        return [file for file in files if file is own or holds_any(file, envs, tails)], own

    def load_replay(self, manifest: Manifest, checkpoints: Checkpoints) -> None:
        files, ranks = checkpoints.files, self._coordinator.ranks
        priorities, own = self._priorities(manifest, checkpoints)

        def load() -> list[str]:
            unread = files.restore_rows(checkpoints.needed(manifest), manifest.heads)
            files.restore_priorities(priorities, manifest.highest_priority, own)
            return [name for name in unread if not self._may_be_elsewhere(name)]

        # Later checkpoints do without what is lost for good, or each would count as damaged.
        lost = {name for names in ranks.gather(self._coordinator.run_in_background(load)) for name in names}
        checkpoints.continue_from(manifest, lost)

    def _may_be_elsewhere(self, name: str) -> bool:
        """Without a shared folder or a mirror, a file that is not here may just be on another host."""
        return not (self._folder.is_shared or self._mirror) and not (self._root / name).exists()
