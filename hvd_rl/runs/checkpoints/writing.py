"""Takes checkpoints jointly: every rank writes its files, and only then is the manifest committed."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import CheckpointSettings, Config
from hvd_rl.errors import JobError
from hvd_rl.runs.array_files import pack, write_entry
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest, Segment, Snapshot
from hvd_rl.runs.checkpoints.replay_segments import ReplayFiles, holds_any
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.uploading import Uploader

# Rows go to disk whenever a rank has this much unsaved, so that a stop never has more to write.
_SPILL_BYTES = 64 << 20
_TRACKED_SECONDS = 30  # a tracker gets only the metrics that a checkpoint covers
T = TypeVar("T")


class Checkpoints:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        coordinator: Coordinator,
        files: ReplayFiles,
        capacities: list[int],
        uploader: Uploader | None = None,
    ) -> None:
        """`capacities`: of the rings of all the job's envs."""
        self._config, self._folder, self._coordinator, self.files = config, folder, coordinator, files
        self._root, self._capacities = folder.checkpoints, np.array(capacities, np.int64)
        self._number, self._uploader = 0, uploader
        self.run_id, self._jobs = folder.job_id, [(folder.job_id, 1)]
        self.saved_updates: int | None = None  # in the newest checkpoint
        self._segments: list[Segment] = []  # of all ranks, equal on each
        self._heads = [0] * len(capacities)
        self._taken_at, self._unsaved_steps = coordinator.clock, 0

    def continue_from(self, manifest: Manifest, lost: set[str]) -> None:
        self._number, self._heads, self.saved_updates = (
            manifest.number,
            manifest.heads,
            manifest.progress.updates,
        )
        self._segments = [segment for segment in manifest.replay if segment["file"] not in lost]
        self.run_id, self._jobs = (
            manifest.run_id,
            [*manifest.jobs, (self._folder.job_id, manifest.number + 1)],
        )

    def needed(self, manifest: Manifest) -> list[Segment]:
        """The segments of a checkpoint that hold rows for this rank."""
        tails = np.array(manifest.heads) - self._capacities
        return [segment for segment in manifest.replay if holds_any(segment, self.files.envs, tails)]

    def restart_clock(self) -> None:
        self._taken_at = self._coordinator.clock

    def due(self) -> bool:
        config, period = self._config, self._config.checkpoint.every_seconds
        if config.tracking.backend != "none" and period == CheckpointSettings().every_seconds:
            period = _TRACKED_SECONDS
        return self._coordinator.clock - self._taken_at >= period

    @property
    def newest(self) -> Path:
        return self._root / manifests.folder_name(self._number)

    def spill_due(self, new_steps: int) -> bool:
        self._unsaved_steps += new_steps
        return self._unsaved_steps * self.files.row_bytes >= _SPILL_BYTES * self._coordinator.ranks.size

    def spill(self) -> None:
        self._unsaved_steps = 0
        segment = self._write(self.files.write_new_rows)
        segments, heads = zip(*self._coordinator.ranks.gather([segment, self.files.saved_heads]), strict=True)
        self._heads = [head for own in heads for head in own]
        tails, everyone = np.array(self._heads) - self._capacities, range(len(self._heads))
        self._segments = [
            s for s in [*self._segments, *filter(None, segments)] if holds_any(s, everyone, tails)
        ]
        if self._uploader:
            self._uploader.note(self._segments)

    def advance_mirror(self) -> None:
        if self._uploader:
            self._uploader.advance()

    def take(
        self, snapshot: Snapshot, learner: dict[str, np.ndarray], weights_sha256: str, *, hurried: bool
    ) -> None:
        """Writes a checkpoint. When `hurried`, the learner is committed before the replay's newest rows are written."""
        ranks = self._coordinator.ranks
        self._require_sound(learner, weights_sha256)
        self._number += 1
        folder = manifests.folder_name(self._number)
        learner_file = self._write_as_owner(
            lambda: write_entry(self._root, f"{folder}/learner.npz", pack(learner))
        )
        by_rank = ranks.gather([learner_file, self.files.transitions, self.files.highest_priority])
        learner_files, transitions, highest_priorities = zip(*by_rank, strict=True)
        # Each host's manifest names its own file. But the mirror gets one manifest, of which any rank may send a part.
        if self._uploader or learner_file is None:
            learner_file = learner_files[0]

        def commit(priorities: list[Segment], *, replay_complete: bool) -> None:
            manifest = Manifest(
                **dict(snapshot),
                number=self._number,
                world_size=ranks.size,
                run_id=self.run_id,
                jobs=self._jobs,
                learner=learner_file,
                replay=self._segments,
                heads=self._heads,
                transitions=sum(transitions),
                replay_complete=replay_complete,
                priorities=priorities,
                highest_priority=max(highest_priorities),
            )
            self._write_as_owner(lambda: manifests.commit(self._root, manifest))
            if self._uploader and replay_complete:
                self._uploader.note(self._segments, manifest.model_copy(deep=True))
            self.saved_updates = snapshot.progress.updates

        if hurried:
            commit([], replay_complete=False)
        self.spill()
        priorities = self._write(
            lambda: self.files.write_priorities(f"{folder}/priorities-{ranks.rank}.npz.lz4")
        )
        commit(list(filter(None, ranks.gather(priorities))), replay_complete=True)
        pinned = self._uploader.pinned if self._uploader else ()
        self._write_as_owner(lambda: manifests.prune(self._root, self._config.checkpoint.keep, pinned))
        self.restart_clock()

    def _require_sound(self, learner: dict[str, np.ndarray], weights_sha256: str) -> None:
        is_finite = all(np.isfinite(array).all() for array in learner.values())
        digests, finite = zip(*self._coordinator.ranks.gather([weights_sha256, is_finite]), strict=True)
        if not all(finite):
            self._coordinator.fail(
                JobError("The weights are no longer finite. Lower optimizer.learning_rate.")
            )
        if len(set(digests)) > 1:
            self._coordinator.fail(
                JobError("The ranks' weights have drifted apart. Do the hosts differ in hardware?")
            )

    def _write_as_owner(self, work: Callable[[], T]) -> T | None:
        return self._write(lambda: work() if self._folder.is_owner else None)

    def _write(self, work: Callable[[], T]) -> T:
        def explained() -> T:
            try:
                return work()
            except OSError as error:
                raise JobError(f"{error.filename}: cannot be written: {error.strerror}.") from None

        return self._coordinator.run_here(explained)
