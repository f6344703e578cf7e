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
from hvd_rl.runs.checkpoints.manifests import Manifest, RunState, Segment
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
        self, run: RunState, state: dict[str, np.ndarray], weights_sha256: str, *, hurried: bool
    ) -> None:
        """When `hurried`, the learner's state is committed before the replay's tail is written."""
        ranks = self._coordinator.ranks
        finite = all(np.isfinite(array).all() for array in state.values())
        checks = ranks.gather([weights_sha256, finite])
        if not all(finite for _, finite in checks):
            self._coordinator.fail(
                JobError("The weights are no longer finite. Lower optimizer.learning_rate.")
            )
        if len({digest for digest, _ in checks}) > 1:
            self._coordinator.fail(
                JobError("The ranks' weights have drifted apart. Do the hosts differ in hardware?")
            )
        self._number += 1
        name, owner = manifests.folder_name(self._number), self._folder.owner
        entry = self._write(lambda: owner and write_entry(self._root, f"{name}/learner.npz", pack(state)))
        # The mirror gets one manifest, and any rank may send a part of it.
        entry = ranks.gather(entry)[0] if self._uploader else entry

        def commit(priorities: list[Segment], *, complete: bool) -> None:
            files = {
                "learner": entry,
                "replay": self._segments,
                "heads": self._heads,
                "priorities": priorities,
            }
            facts = (
                dict(run)
                | files
                | {"number": self._number, "world_size": ranks.size, "replay_complete": complete}
            )
            facts |= {"run_id": self.run_id, "jobs": self._jobs}
            self._write(lambda: manifests.commit(self._root, Manifest(**facts)) if owner else None)
            if self._uploader and complete:
                self._uploader.note(self._segments, Manifest(**facts).model_copy(deep=True))
            self.saved_updates = run.progress.updates

        if hurried:
            commit([], complete=False)
        self.spill()
        own = self._write(lambda: self.files.write_priorities(f"{name}/priorities-{ranks.rank}.npz.lz4"))
        commit(list(filter(None, ranks.gather(own))), complete=True)
        keep, pinned = self._config.checkpoint.keep, self._uploader.pinned if self._uploader else ()
        self._write(lambda: manifests.prune(self._root, keep, pinned) if owner else None)
        self.restart_clock()

    def _write(self, work: Callable[[], T]) -> T:
        def explained() -> T:
            try:
                return work()
            except OSError as error:
                raise JobError(f"{error.filename}: cannot be written: {error.strerror}.") from None

        return self._coordinator.each(explained)
