"""Chooses the checkpoint to resume from, and loads it on all ranks.

Its files may lie in any host's folder, or only in the mirror. Whether the command may resume from it is decided
afterwards, by `plan_resume`.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.errors import InputError
from hvd_rl.runs.array_files import FileEntry, read_entry, unpack
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest, Segment
from hvd_rl.runs.checkpoints.replay_segments import holds_rows_of
from hvd_rl.runs.checkpoints.writing import Checkpoints
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.restoring import Restorer


class Candidate(NamedTuple):
    """A checkpoint whose manifest and learner are whole. Its replay may not be."""

    manifest: Manifest
    learner: dict[str, np.ndarray]


class _PackedCandidate(NamedTuple):
    """A candidate as the bytes that one rank broadcasts."""

    manifest: bytes = b""
    learner: bytes = b""


class Recovery:
    """Reads a run's checkpoints back. All ranks make every call together, and get the same checkpoint."""

    def __init__(
        self,
        folder: RunFolder,
        coordinator: Coordinator,
        warn: Callable[[str], None],
        restorer: Restorer | None = None,
    ) -> None:
        """With a `restorer`, the files that a folder lacks are fetched from the mirror."""
        self._folder = folder
        self._root = folder.checkpoints
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        self._warn = warn
        self._restorer = restorer
        self._is_intact: dict[
            str, bool
        ] = {}  # by file name. Checkpoints share segments, so each is checked once

    def newest(self) -> Manifest | None:
        """Returns the newest manifest of the first folder that has one, which is enough to tell what the run is."""
        manifest = self._coordinator.run_here(
            lambda: manifests.newest(self._root) if self._folder.is_owner else None
        )
        for fields in self._ranks.gather(manifest.model_dump() if manifest else None):
            if fields:
                return Manifest(**fields)
        return None

    # Choosing

    def choose(self, checkpoints: Checkpoints) -> Candidate | None:
        """Returns the newest whole checkpoint or, failing that, the newest whose learner is whole.

        Returns None for a new run. Raises InputError if the run has checkpoints, and none of them will do.
        """
        numbers = self._committed_numbers()
        if not numbers:
            return None
        oldest_allowed = self._restorer.oldest_number if self._restorer else 0
        chosen = None
        damage: dict[int, str] = {}  # what is damaged, by checkpoint
        for number in numbers:
            if number < oldest_allowed:
                break
            candidate = self._read_candidate(number)
            if candidate is None:
                damage[number] = "its manifest or learner.npz"
                continue
            damaged_file = self._damaged_replay_file(candidate.manifest, checkpoints)
            if damaged_file is None:
                chosen = candidate
                break
            damage[number] = damaged_file
            if chosen is None:  # it stands unless an older one is whole
                chosen = candidate

        if chosen is None:
            self._coordinator.fail(
                InputError(
                    f"{self._root}: every checkpoint is damaged. Restore one from a copy, or start again "
                    "with another --run folder."
                )
            )
        for number, what in damage.items():
            if chosen and number >= chosen.manifest.number:
                self._warn(f"Checkpoint {number} is damaged: {what} is missing or fails its checksum.")
        return chosen

    def _committed_numbers(self) -> list[int]:
        """Returns the numbers of the checkpoints in any of the job's folders, newest first."""
        numbers_here = self._coordinator.run_here(
            lambda: manifests.committed_numbers(self._root) if self._folder.is_owner else []
        )
        by_rank = self._ranks.gather(numbers_here)
        return sorted({number for numbers in by_rank for number in numbers}, reverse=True)

    def _read_candidate(self, number: int) -> Candidate | None:
        """Returns a checkpoint's manifest and learner from the first rank that has both whole, if any has."""
        packed = self._coordinator.run_here(lambda: self._read_candidate_here(number))
        if self._restorer and not any(self._ranks.gather(packed is not None)):
            self._fetch_learner(self._restorer, number)
            packed = self._coordinator.run_here(lambda: self._read_candidate_here(number))
        has_it_by_rank = self._ranks.gather(packed is not None)
        if not any(has_it_by_rank):
            return None
        sender = has_it_by_rank.index(True)
        packed = packed or _PackedCandidate()
        manifest = self._ranks.broadcast(packed.manifest, sender)
        learner = self._ranks.broadcast(packed.learner, sender)
        return Candidate(Manifest(**json.loads(manifest)), unpack(learner))

    def _read_candidate_here(self, number: int) -> _PackedCandidate | None:
        manifest = self._read_manifest_here(number)
        if manifest is None:
            return None
        learner = read_entry(self._root, manifest.learner)
        if not learner:
            return None
        return _PackedCandidate(json.dumps(manifest.model_dump()).encode(), learner)

    def _read_manifest_here(self, number: int) -> Manifest | None:
        return manifests.read_manifest(self._root, number) if self._folder.is_owner else None

    def _fetch_learner(self, restorer: Restorer, number: int) -> None:
        """Downloads `learner.npz` to the first folder that has its manifest. The others get it by broadcast."""
        manifest = self._coordinator.run_here(lambda: self._read_manifest_here(number))
        has_manifest_by_rank = self._ranks.gather(manifest is not None)
        is_first = not any(has_manifest_by_rank[: self._ranks.rank])
        restorer.fetch([manifest.learner] if manifest and is_first else [])

    def _damaged_replay_file(self, manifest: Manifest, checkpoints: Checkpoints) -> str | None:
        """Returns the name of a file of rows or priorities that some rank needs and cannot get whole, if any."""
        needed: list[FileEntry] = [
            *checkpoints.needed_segments(manifest),
            *self._needed_priorities(manifest, checkpoints.replay_files.envs),
        ]
        unchecked = [entry for entry in needed if entry["file"] not in self._is_intact]
        self._check_files(unchecked)
        if self._restorer:
            lacking = [entry for entry in unchecked if not self._is_intact[entry["file"]]]
            self._restorer.fetch(lacking)
            self._check_files(lacking)
        damaged_here = next((entry["file"] for entry in needed if not self._is_intact[entry["file"]]), None)
        return next((name for name in self._ranks.gather(damaged_here) if name), None)

    def _check_files(self, entries: list[FileEntry]) -> None:
        """Compares files with their checksums, and notes the results in `_is_intact`."""

        def check() -> None:
            for entry in entries:
                name = entry["file"]
                self._is_intact[name] = (
                    self._may_be_elsewhere(name) or read_entry(self._root, entry) is not None
                )
                self._coordinator.heartbeat()

        self._coordinator.run_in_background(check, supervised=False)

    def _may_be_elsewhere(self, name: str) -> bool:
        """Returns whether a file is absent, but may just be on another host. That does not count as damage."""
        every_file_is_in_reach = self._folder.is_shared or self._restorer is not None
        return not every_file_is_in_reach and not (self._root / name).exists()

    # Loading

    def load_replay(self, manifest: Manifest, checkpoints: Checkpoints) -> None:
        """Fills this rank's replay buffer and priorities, and makes `checkpoints` go on from this manifest."""
        replay_files = checkpoints.replay_files

        def load() -> list[str]:
            unreadable = replay_files.restore_rows(checkpoints.needed_segments(manifest), manifest.heads)
            replay_files.restore_priorities(
                self._needed_priorities(manifest, replay_files.envs),
                manifest.highest_priority,
                self._dataset_priorities(manifest),
            )
            return [name for name in unreadable if not self._may_be_elsewhere(name)]

        lost_here = self._coordinator.run_in_background(load)
        # Later checkpoints do without what is lost for good, or each would count as damaged.
        lost_files = {name for names in self._ranks.gather(lost_here) for name in names}
        checkpoints.continue_from(manifest, lost_files)

    def discard_replay(self, manifest: Manifest, checkpoints: Checkpoints) -> None:
        """Works like `load_replay`, but leaves out the steps that envs took, now and in later checkpoints."""
        self.load_replay(manifest.model_copy(update={"replay": []}), checkpoints)

    def _needed_priorities(self, manifest: Manifest, envs: range) -> list[Segment]:
        """Returns the files with priorities of this rank's envs, or of its shard of the dataset."""
        of_dataset = self._dataset_priorities(manifest)
        from_the_start = np.zeros(len(manifest.heads), np.int64)
        return [
            segment
            for segment in manifest.priorities
            if segment is of_dataset or holds_rows_of(segment, envs, from_the_start)
        ]

    def _dataset_priorities(self, manifest: Manifest) -> Segment | None:
        """Returns the file with the priorities of this rank's shard of the dataset.

        The shards are only the same at the same number of ranks, so at another there is none.
        """
        if manifest.priorities and manifest.world_size == self._ranks.size:
            return manifest.priorities[self._ranks.rank]
        return None
