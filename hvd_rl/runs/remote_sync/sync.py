"""A job's calls to its mirror: `open_mirror`, `restore`, then `begin` and `finish` around training, or `complete`."""

import contextlib
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from hvd_rl.cluster.agreement import require_agreement
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest, same_checkpoint
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync import layout
from hvd_rl.runs.remote_sync.contents import Record, read_mirrored_summary
from hvd_rl.runs.remote_sync.restoring import Restorer
from hvd_rl.runs.remote_sync.uploading import Uploader
from hvd_rl.runs.resume.plan import Checkpointed, Refusal, Request, StoredRun, plan_resume
from hvd_rl.runs.summary_file import Summary
from hvd_rl.storage.remote_folder import RemoteFolder
from hvd_rl.urls import url_of


class _FinishedFolder(BaseModel):
    """What a rank reports of its folder when the run turns out to be finished."""

    summary: Summary | None  # None unless the rank owns a folder that holds the finished run
    newest: Manifest | None
    has_unsent_files: bool


def open_mirror(
    config: Config, folder: RunFolder, coordinator: Coordinator, console: Console, held: contextlib.ExitStack
) -> "RemoteSync | None":
    """Looks at the job's mirror, or returns None if it has none. Leaving `held` stops the uploads."""
    require_agreement(coordinator, {"checkpoint.mirror": config.checkpoint.mirror})
    if not config.checkpoint.mirror:
        return None
    remote_sync = RemoteSync(config, folder, coordinator, console)
    held.callback(remote_sync.uploader.close)
    return remote_sync


def mirror_has_summary(url: str, summary: Summary) -> bool:
    """Returns whether the mirror is known to have the end of the job that wrote this summary."""
    try:
        return read_mirrored_summary(RemoteFolder(url)) == summary
    except ReportedError:
        return False


class RemoteSync:
    """Keeps a run's folders and its mirror in step. All ranks make every call together."""

    def __init__(self, config: Config, folder: RunFolder, coordinator: Coordinator, console: Console) -> None:
        self._config = config
        self._folder = folder
        self._coordinator = coordinator
        self._console = console
        self._remote = coordinator.run_here(self._open_remote)
        self.restorer = Restorer(self._remote, folder, coordinator, console)
        self.uploader = Uploader(self._remote, folder, coordinator, console, config.checkpoint.keep)

    def _open_remote(self) -> RemoteFolder:
        place = self._config.place("checkpoint.mirror")
        url = self._config.checkpoint.mirror or ""
        if (url_of(url) or "").startswith(
            "hf://"
        ):  # each file would be a commit, and stay in the history for good
            raise InputError(
                f"{place}: hf:// URLs can only be read. Name a bucket, such as s3://BUCKET/FOLDER, or a mounted "
                "folder."
            )
        try:
            remote = RemoteFolder(url, self._console)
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

    def begin(self, config: Config, resumed: Manifest | None, lead_rank: int = 0) -> str:
        """Claims the mirror for a job with this settled config, and returns the run's id."""
        run_id = self._run_id(resumed)
        record = Record(run_id=run_id, job_id=self._folder.job_id, settings=experiment_settings(config))
        self.uploader.begin(record, self.restorer.at_start, resumed, lead_rank)
        return run_id

    def _run_id(self, resumed: Manifest | None) -> str:
        """Returns the id of the job that began the run, even if that job's first checkpoint never arrived."""
        if resumed:
            return resumed.run_id
        mirror = self.restorer.at_start
        if mirror and not mirror.is_vacant and mirror.run_id:
            return mirror.run_id
        return self._folder.job_id

    def finish(self) -> JobError | None:
        """Sends what is left at the job's end, and waits for it. Returns the error to raise if it does not arrive."""
        return self.uploader.finish(self._config.cluster.stall_seconds)

    def complete(self, config: Config, summary: Summary | None) -> JobError | None:
        """Sends what the mirror lacks of a run that needs no more training, and returns what `finish` does.

        At least one rank passes the run's `summary`, and the first of those leads.
        """
        newest_here = self._coordinator.run_here(
            lambda: manifests.newest(self._folder.checkpoints) if summary else None
        )
        report_here = _FinishedFolder(
            summary=summary, newest=newest_here, has_unsent_files=self._has_unsent_files(newest_here)
        )
        gathered = self._coordinator.ranks.gather(report_here.model_dump())
        reports = [_FinishedFolder(**fields) for fields in gathered]
        lead_rank = next(rank for rank, report in enumerate(reports) if report.summary)
        lead = reports[lead_rank]

        mirror = self.restorer.at_start
        has_the_end = (
            mirror and mirror.summary == lead.summary and same_checkpoint(mirror.newest, lead.newest)
        )
        if has_the_end and not any(report.has_unsent_files for report in reports):
            return None
        self.begin(config, lead.newest, lead_rank)
        return self.finish()

    def _has_unsent_files(self, newest: Manifest | None) -> bool:
        """Returns whether this rank's folder has a common file, or one of `newest`, that the mirror lacks."""
        mirror = self.restorer.at_start
        if mirror is None:
            return False
        names = list(layout.COMMON_FILES)
        if newest:
            names += [layout.name_of(entry) for entry in newest.files]
        return any(name not in mirror.files and (self._folder.path / name).exists() for name in names)
