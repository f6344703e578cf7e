"""When a job reads its mirror, claims it and waits for it."""

import contextlib
from collections.abc import Callable
from typing import Any

from hvd_rl.cluster.agreement import require_agreement
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.contents import COMMON_FILES, Record, name_of
from hvd_rl.runs.remote_sync.restoring import Restorer
from hvd_rl.runs.remote_sync.uploading import Uploader
from hvd_rl.runs.resume.plan import Checkpointed, Refusal, Request, StoredRun, plan_resume
from hvd_rl.storage.remote_folder import RemoteFolder


def open_mirror(
    config: Config, folder: RunFolder, coordinator: Coordinator, console: Console, held: contextlib.ExitStack
) -> "RemoteSync | None":
    require_agreement(coordinator, {"checkpoint.mirror": config.checkpoint.mirror})
    if not config.checkpoint.mirror:
        return None
    mirror = RemoteSync(config, folder, coordinator, console)
    held.callback(mirror.uploader.close)
    return mirror


class RemoteSync:
    """All ranks call each method together."""

    def __init__(self, config: Config, folder: RunFolder, coordinator: Coordinator, console: Console) -> None:
        self._config, self._folder, self._coordinator = config, folder, coordinator
        self._remote = remote = coordinator.run_here(self._open)
        self.restorer = Restorer(remote, folder, coordinator, console)
        self.uploader = Uploader(remote, folder, coordinator, console, config.checkpoint.keep)

    def _open(self) -> RemoteFolder:
        place = self._config.place("checkpoint.mirror")
        try:
            remote = RemoteFolder(self._config.checkpoint.mirror or "")
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if remote.mounted and remote.mounted.resolve().is_relative_to(self._folder.path.resolve()):
            raise InputError(
                f"{place}: lies in the run folder, and would be lost with it. Name a place that outlives this machine."
            )
        return remote

    def restore(self, request: Request, check_folder: Callable[[], object]) -> None:
        """Brings the run folders up to the mirror. `check_folder` refuses one that holds something else."""

        def require_same_experiment(settings: dict[str, Any]) -> None:
            stored = StoredRun(self._folder.path, mirror=self._remote.url, checkpoint=Checkpointed(settings))
            plan = plan_resume(stored, request)
            if isinstance(plan, Refusal):
                raise InputError(plan.reason)

        self.restorer.restore(require_same_experiment, check_folder)

    def begin(self, config: Config, resumed: Manifest | None, lead: int = 0) -> str:
        """Returns the run's id. A run whose first checkpoint never arrived keeps the one that it was given."""
        seen, job_id = self.restorer.seen, self._folder.job_id
        run_id = resumed.run_id if resumed else (seen and not seen.vacant and seen.run_id) or job_id
        record = Record(run_id=run_id, job_id=job_id, settings=experiment_settings(config))
        self.uploader.begin(record, seen, resumed, lead)
        return run_id

    def finish(self) -> None:
        self.uploader.finish(self._config.cluster.stall_seconds)

    def complete(self, config: Config, summary: dict[str, Any] | None) -> None:
        """Sends what the mirror lacks of a run that needs no more training. Some rank has its summary."""
        ranks, seen = self._coordinator.ranks, self.restorer.seen
        own = self._coordinator.run_here(
            lambda: manifests.newest(self._folder.checkpoints) if summary else None
        )
        names = [*COMMON_FILES, *map(name_of, own.files if own else [])]
        lacks = seen and any(name not in seen.files and (self._folder.path / name).exists() for name in names)
        found = ranks.gather([summary, own and own.model_dump(), lacks])
        lead, (summary, data, _) = next(pair for pair in enumerate(found) if pair[1][0])
        newest = Manifest(**data) if data else None
        same = seen and seen.summary == summary and manifests.same(seen.newest, newest)
        if not same or any(lacks for *_, lacks in found):
            self.begin(config, newest, lead)
            self.finish()
