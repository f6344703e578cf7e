"""Takes checkpoints on all ranks together. `Checkpoints.take` has the order of the writes."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import CheckpointSettings, Config
from hvd_rl.errors import JobError
from hvd_rl.runs.array_files import FileEntry, pack, write_entry
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import JobStart, Manifest, Segment, Snapshot
from hvd_rl.runs.checkpoints.replay_segments import ReplayFiles, holds_rows_of
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.uploading import Uploader

# Rows go to disk whenever a rank has this much unsaved, so that a stop never has more to write.
_SPILL_BYTES = 64 << 20
# A tracker gets only the metrics that a checkpoint covers, so with one the default period is shorter.
_TRACKED_SECONDS = 30
T = TypeVar("T")


class _WeightsCheck(NamedTuple):
    """What a rank reports of its weights before a checkpoint."""

    sha256: str
    is_finite: bool


class _Holdings(NamedTuple):
    """What a rank reports once the learner is written. Combined over the ranks, it goes into the manifest."""

    learner_file: FileEntry | None  # None on a rank that owns no folder
    transitions: int
    highest_priority: float


class _Spill(NamedTuple):
    """What a rank reports once it has written its new rows."""

    segment: Segment | None  # None if it had none
    heads: list[int]  # the next position of each of its envs


class Checkpoints:
    """Writes one job's checkpoints, and its new rows between them. All ranks make every call together."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        coordinator: Coordinator,
        replay_files: ReplayFiles,
        capacities: list[int],
        uploader: Uploader | None = None,
    ) -> None:
        """`capacities` has, for every env of the job, how many rows the replay buffer keeps of it."""
        self._config = config
        self._folder = folder
        self._root = folder.checkpoints
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        self.replay_files = replay_files
        self._capacities = np.array(capacities, np.int64)
        self._uploader = uploader

        self.run_id = folder.job_id
        self._jobs = [JobStart(folder.job_id, first_number=1)]
        self._number = 0  # of the newest checkpoint
        self.saved_updates: int | None = None  # in the newest checkpoint
        self._taken_at = coordinator.clock

        # The replay that is on disk, of all ranks and equal on each.
        self._segments: list[Segment] = []
        self._heads = [0] * len(capacities)
        self._unsaved_steps = 0

    # Resuming

    def needed_segments(self, manifest: Manifest) -> list[Segment]:
        """Returns the segments of a checkpoint that hold rows for this rank's replay buffer."""
        return self._segments_in_use(manifest.replay, manifest.heads, self.replay_files.envs)

    def continue_from(self, manifest: Manifest, lost_files: set[str]) -> None:
        """Makes the next checkpoint follow this one, without the segments that are lost."""
        self.run_id = manifest.run_id
        self._jobs = [*manifest.jobs, JobStart(self._folder.job_id, first_number=manifest.number + 1)]
        self._number = manifest.number
        self.saved_updates = manifest.progress.updates
        self._segments = [segment for segment in manifest.replay if segment["file"] not in lost_files]
        self._heads = manifest.heads

    # Between checkpoints

    def restart_clock(self) -> None:
        self._taken_at = self._coordinator.clock

    def is_due(self) -> bool:
        """Returns whether it is time for a checkpoint. All ranks agree, since they go by rank 0's clock."""
        period = self._config.checkpoint.every_seconds
        if self._config.tracking.backend != "none" and period == CheckpointSettings().every_seconds:
            period = _TRACKED_SECONDS
        return self._coordinator.clock - self._taken_at >= period

    def spill_due(self, new_steps: int) -> bool:
        """Counts the job's new env steps, and returns whether enough are unsaved to call `spill`."""
        self._unsaved_steps += new_steps
        return self._unsaved_steps * self.replay_files.row_bytes >= _SPILL_BYTES * self._ranks.size

    def spill(self) -> None:
        """Writes every rank's new rows, which the next manifest will name."""
        self._unsaved_steps = 0
        segment = self._write_on_every_rank(self.replay_files.write_new_rows)
        report = _Spill(segment, self.replay_files.saved_heads)
        spills = [_Spill._make(fields) for fields in self._ranks.gather(report)]

        self._heads = [head for spill in spills for head in spill.heads]
        segments = self._segments + [spill.segment for spill in spills if spill.segment]
        self._segments = self._segments_in_use(segments, self._heads, envs=range(len(self._heads)))
        if self._uploader:
            self._uploader.note_written(self._segments)

    def advance_mirror(self) -> None:
        if self._uploader:
            self._uploader.advance()

    def _segments_in_use(self, segments: list[Segment], heads: list[int], envs: range) -> list[Segment]:
        """Returns the segments with rows of `envs` that a replay buffer at `heads` has not yet overwritten."""
        tails = np.array(heads) - self._capacities
        return [segment for segment in segments if holds_rows_of(segment, envs, tails)]

    # Taking a checkpoint

    @property
    def newest_folder(self) -> Path:
        """The folder of the newest checkpoint."""
        return self._root / manifests.folder_name(self._number)

    def take(
        self, snapshot: Snapshot, learner: dict[str, np.ndarray], weights_sha256: str, *, hurried: bool
    ) -> None:
        """Writes the learner, the new rows, the priorities and the manifest, and then deletes old checkpoints.

        Each step ends on all ranks before the next begins. So a manifest names only files that are whole, and
        nothing is deleted before its successor exists.

        A `hurried` job may be killed at any moment. It commits a first manifest as soon as the learner is written,
        so that at worst the newest rows and the priorities are lost.
        """
        self._require_sound_weights(learner, weights_sha256)
        self._number += 1
        holdings = self._write_learner(learner)
        if hurried:
            self._commit(snapshot, holdings, priorities=[], replay_complete=False)
        self.spill()
        priorities = self._write_priorities()
        manifest = self._commit(snapshot, holdings, priorities, replay_complete=True)
        if self._uploader:  # it gets a copy, because the job's counters go on changing
            self._uploader.note_written(self._segments, manifest.model_copy(deep=True))
        self._prune()
        self.restart_clock()

    def _require_sound_weights(self, learner: dict[str, np.ndarray], weights_sha256: str) -> None:
        """Raises JobError unless the weights are finite and equal on all ranks, so that no bad ones are saved."""
        is_finite = all(np.isfinite(array).all() for array in learner.values())
        report = _WeightsCheck(weights_sha256, is_finite)
        checks = [_WeightsCheck._make(fields) for fields in self._ranks.gather(report)]
        if not all(check.is_finite for check in checks):
            self._coordinator.fail(
                JobError("The weights are no longer finite. Lower optimizer.learning_rate.")
            )
        if len({check.sha256 for check in checks}) > 1:
            self._coordinator.fail(
                JobError(
                    "The ranks' weights have drifted apart. Use the same hardware on every host, and "
                    "cluster.deterministic=true."
                )
            )

    def _write_learner(self, learner: dict[str, np.ndarray]) -> _Holdings:
        """Writes `learner.npz` in every folder, and returns the holdings of the whole job."""
        name = f"{manifests.folder_name(self._number)}/learner.npz"
        learner_file = self._write_in_every_folder(lambda: write_entry(self._root, name, pack(learner)))
        report = _Holdings(learner_file, self.replay_files.transitions, self.replay_files.highest_priority)
        by_rank = [_Holdings._make(fields) for fields in self._ranks.gather(report)]
        # Each host's manifest names its own file. But the mirror gets one manifest, of which any rank may send a part.
        if self._uploader or learner_file is None:
            learner_file = by_rank[0].learner_file
        return _Holdings(
            learner_file,
            transitions=sum(holdings.transitions for holdings in by_rank),
            highest_priority=max(holdings.highest_priority for holdings in by_rank),
        )

    def _write_priorities(self) -> list[Segment]:
        """Returns every rank's file, or none if the replay is not prioritized."""
        name = f"{manifests.folder_name(self._number)}/priorities-{self._ranks.rank}.npz.lz4"
        segment_here = self._write_on_every_rank(lambda: self.replay_files.write_priorities(name))
        return [segment for segment in self._ranks.gather(segment_here) if segment]

    def _commit(
        self, snapshot: Snapshot, holdings: _Holdings, priorities: list[Segment], *, replay_complete: bool
    ) -> Manifest:
        manifest = Manifest(
            **dict(snapshot),
            number=self._number,
            world_size=self._ranks.size,
            run_id=self.run_id,
            jobs=self._jobs,
            learner=holdings.learner_file,
            replay=self._segments,
            heads=self._heads,
            transitions=holdings.transitions,
            replay_complete=replay_complete,
            priorities=priorities,
            highest_priority=holdings.highest_priority,
        )
        self._write_in_every_folder(lambda: manifests.commit(self._root, manifest))
        self.saved_updates = snapshot.progress.updates
        return manifest

    def _prune(self) -> None:
        pinned = self._uploader.pinned if self._uploader else ()
        self._write_in_every_folder(lambda: manifests.prune(self._root, self._config.checkpoint.keep, pinned))

    def _write_in_every_folder(self, write: Callable[[], T]) -> T | None:
        """Runs `write` on the ranks that own a folder. The others wait for them, and get None."""

        def write_if_owner() -> T | None:
            if not self._folder.is_owner:
                return None
            return write()

        return self._write_on_every_rank(write_if_owner)

    def _write_on_every_rank(self, write: Callable[[], T]) -> T:
        """Runs `write` and waits for all ranks. If any of them cannot write, all raise JobError."""

        def write_or_explain() -> T:
            try:
                return write()
            except OSError as error:
                raise JobError(f"{error.filename}: cannot be written: {error.strerror}.") from None

        return self._coordinator.run_here(write_or_explain)
