"""`hvd_rl.train`: joins the job, claims the run folder, and sees to it that every ending leaves a summary."""

import contextlib
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hvd_rl import __version__
from hvd_rl.atomic import write_json
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator, StoppedError, describe_failure
from hvd_rl.cluster.devices import Placement, claim_for_training
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.scheduling import batch_scheduling
from hvd_rl.cluster.stopping import StopRequests
from hvd_rl.cluster.watchdog import Watchdog
from hvd_rl.config.comparing import job_settings
from hvd_rl.config.keeping import Stored, describe_kept
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, clock_text
from hvd_rl.errors import InputError, JobError, PeerLostError, ReportedError, StoppedByCtrlC
from hvd_rl.runs import run_files
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync.sync import RemoteSync, open_mirror
from hvd_rl.training.callbacks import Callbacks, checked_callbacks
from hvd_rl.training.compatibility import finished_summary, require_agreement
from hvd_rl.training.continuing import as_it_began, begun_in
from hvd_rl.training.envs import Envs, takes_turns
from hvd_rl.training.tracking.tracker import Tracker
from hvd_rl.urls import require_local_run

if TYPE_CHECKING:
    from hvd_rl.training.job import Job

Summary = dict[str, Any]


class _Options(NamedTuple):
    callbacks: list[Any]
    allow_changes: bool
    profile: bool


def train(
    config: Config,
    run: str | os.PathLike[str],
    *,
    callbacks: Iterable[Any] | None = None,
    allow_changes: bool = False,
    profile: bool = False,
) -> Summary:
    """Trains in the folder `run`, or resumes there, and returns what `summary.json` holds.

    A callback has any of `on_metrics(metrics)`, `on_evaluation(metrics)` and `on_checkpoint(path)`. They are
    called on rank 0, and one that returns true stops the job.
    With `allow_changes`, a run resumes under a new learning rate, exploration or `env.kwargs`.
    Under a launcher every rank calls this, and finds its own number under `rank`.
    A job that is asked to stop returns with the status `stopped`; after Ctrl-C it raises KeyboardInterrupt.
    Wrong input raises InputError, and a failure raises JobError.
    """
    if not isinstance(config, Config):
        raise InputError(f"train takes what hvd_rl.load_config returns, not a {type(config).__name__}.")
    require_local_run(run)
    listeners = checked_callbacks(() if callbacks is None else callbacks)
    path, launcher = Path(run).expanduser(), detect_launcher()
    given, config = config, as_it_began(config, begun_in(path))
    if launcher and launcher.tasks > 1 and config.cluster.replicas > 1:
        raise InputError(
            f"{config.place('cluster.replicas')}: replicas share one process, and {launcher.name} started "
            f"{launcher.tasks}. Start the job without {launcher.name}, or set cluster.replicas=1."
        )
    requests = StopRequests(path, config.train.max_seconds)
    with contextlib.ExitStack() as held:
        held.enter_context(requests.catching_signals())
        envs = None
        if launcher is None or launcher.local_tasks:
            place = (launcher.rank, launcher.tasks, launcher.local_tasks or 1) if launcher else (0, 1, 1)
            with contextlib.suppress(InputError):  # it is raised again below, on all ranks together
                envs = held.enter_context(Envs(config, *place))
        timeline = path / "horovod_timeline.json" if profile else None
        if timeline and timeline.exists() and not run_files.is_run(path):
            raise InputError(
                f"{path}: is not a run folder, and --profile would overwrite its {timeline.name}."
            )
        ranks = Ranks(
            launcher, config.cluster.timeout_seconds, timeline, direct_sum=config.cluster.direct_sum
        )
        launch = _Launch(config, RunFolder(path), Coordinator(ranks, requests), held)
        summary = launch.run(given, envs, _Options(listeners, allow_changes, profile))
    summary |= {"rank": ranks.rank}
    if summary.get("stop_reason") == "SIGINT":
        interruption = StoppedByCtrlC()
        interruption.summary = summary
        raise interruption
    return summary


class _Launch:
    def __init__(
        self, config: Config, folder: RunFolder, coordinator: Coordinator, held: contextlib.ExitStack
    ) -> None:
        self._config, self._folder, self._coordinator, self._held = config, folder, coordinator, held
        self._console = Console(speaks=coordinator.ranks.rank == 0)
        self._job: Job | None = None
        self._callbacks: Callbacks | None = None
        self._tracker: Tracker | None = None  # on rank 0
        self._mirror: RemoteSync | None = None
        self._began = False  # from then on the folder is this job's, and a failure belongs in its summary

    def run(self, given: Config, envs: Envs | None, options: _Options) -> Summary:
        config, coordinator = self._config, self._coordinator
        limit = math.inf if config.train.eager else config.cluster.stall_seconds  # a breakpoint is no stall
        watchdog = Watchdog(
            coordinator, limit, self._folder.pulse, self._folder.killed_rank, self._report_at_once
        )
        coordinator.heartbeat = watchdog.heartbeat
        for undo in (self._folder.release, watchdog.close, coordinator.cancel.set):
            self._held.callback(undo)
        try:
            placement = self._claim_devices()
            try:
                self._mirror = open_mirror(config, self._folder, coordinator, self._console, self._held)
            except StoppedError as reason:
                return self._end("stopped", {"stop_reason": str(reason)})
            return self._train(placement, self._settle_config(given, envs), options)
        except Exception as error:
            failure = self._failed(error)
            if self._tracker:
                self._tracker.close("failed")
            raise failure from self._callbacks.error if self._callbacks else None

    def _claim_devices(self) -> Placement:
        """Before the first collective, at which TensorFlow takes its devices."""
        cluster, ranks = self._config.cluster, self._coordinator.ranks
        threads = cluster.threads or cores_per_rank(ranks.local_size)
        return claim_for_training(
            ranks.size,
            ranks.local_rank,
            cluster.replicas,
            threads,
            deterministic=cluster.deterministic,
            takes_turns=takes_turns(self._config, ranks.local_size),
        )

    def _settle_config(self, given: Config, envs: Envs | None) -> Envs | None:
        """A host that is new to the run has no folder of it. Returns the envs, if they still fit."""
        found = self._coordinator.ranks.gather(begun_in(self._folder.path))
        found.append(self._mirror.restorer.stored if self._mirror else None)
        config = as_it_began(given, next((Stored(*own) for own in found if own), None))
        if envs and config != self._config:
            envs.close()
            envs = None
        self._config = config
        if kept := describe_kept(given, config):
            whose = "this run began with" if any(found) else "agent.initial_weights was trained with"
            self._console.say(f"keeping what {whose}, in place of today's preset and defaults: {kept}")
        return envs

    def _train(self, placement: Placement, envs: Envs | None, options: _Options) -> Summary:
        config, coordinator, folder, ranks = (
            self._config,
            self._coordinator,
            self._folder,
            self._coordinator.ranks,
        )
        require_agreement(coordinator, {"the version of hvd_rl": __version__} | job_settings(config))
        folder.claim(coordinator)
        if self._mirror:
            self._mirror.restore(config, options.allow_changes)
        own = coordinator.together(
            lambda: finished_summary(folder.path, config, options.allow_changes) if folder.owner else None,
            stoppable=False,
        )
        if config.tracking.backend != "none":
            self._tracker = coordinator.each(
                lambda: Tracker(config, folder.path, self._console.warn) if ranks.rank == 0 else None
            )
        if summary := next(filter(None, ranks.gather(own)), None):
            key = "train.env_steps" if config.online else "train.updates"
            key = run_files.REACHED if run_files.reached_its_return(summary) else key
            self._console.say(f"{folder.path} is already finished. Raise {key} to continue it.")
            if self._mirror:
                self._mirror.complete(own)
            self._publish(None)
            self._close_tracker("finished")
            return summary
        coordinator.requests.watch_file()
        place = ranks.rank, ranks.size, ranks.local_size
        started = coordinator.each(lambda: envs or self._held.enter_context(Envs(config, *place)))
        if not placement.on_gpu:  # a GPU would stand idle while the thread that feeds it waits its turn
            self._held.enter_context(batch_scheduling(started.pids))
        from hvd_rl.training.job import Job  # imports TensorFlow, which has now been set up

        try:
            self._job = Job(
                config,
                folder,
                started,
                placement,
                coordinator,
                self._console,
                options.allow_changes,
                self._mirror,
            )
            self._began, self._callbacks = True, Callbacks(options.callbacks, coordinator)
            self._job.train(self._callbacks, self._publish, profile=options.profile)
        except StoppedError as reason:
            return self._end("stopped", {"stop_reason": str(reason)})
        return self._end("finished", {})

    def _publish(self, lines: int | None) -> None:
        if self._tracker:
            self._tracker.publish(lines)

    def _close_tracker(self, status: str) -> None:
        if self._config.tracking.backend != "none":
            self._coordinator.together(
                lambda: self._tracker.close(status) if self._tracker else None, stoppable=False
            )

    def _end(self, status: str, facts: Summary) -> Summary:
        folder, coordinator = self._folder, self._coordinator
        summary = coordinator.ranks.gather(
            self._summary(status, facts | (self._job.joint_facts() if self._job else {}))
        )[0]

        def record() -> None:
            if folder.owner:
                coordinator.requests.file.unlink(missing_ok=True)
                if self._began or not run_files.is_run(folder.path):
                    self._write(summary)
            if status == "finished":
                self._console.say(f"finished in {clock_text(summary['seconds'])}: {folder.path}")
            elif run_files.reached_its_return(summary):
                self._console.say(
                    f"reached train.stop_at_return in {clock_text(summary['seconds'])}: {folder.path}"
                )
            else:
                where = f"at update {summary['updates']:,}" if self._began else "before training"
                cause = facts["stop_reason"].removesuffix(" is spent")
                self._console.say(f"stopped by {cause} {where}. The same command resumes it.")

        coordinator.each(record)  # no rank exits before this is done, or the launcher would end the others
        self._began = False  # the summary stands, whatever happens now
        if self._mirror:
            self._mirror.finish()
        self._close_tracker("finished" if run_files.reached_its_return(summary) else status)
        return summary

    def _summary(self, status: str, facts: Summary) -> Summary:
        blank = dict.fromkeys(["env_steps", "updates", "resumed_from_updates", "replay_restored"], 0)
        return (
            {
                "format_version": run_files.FORMAT_VERSION,
                "rank": 0,
                "status": status,
                "world_size": self._coordinator.ranks.size,
                "replicas": self._config.cluster.replicas,
            }
            | blank
            | {"eval_return": None, "weights_sha256": []}
            | (self._job.facts() if self._job else {})
            | facts
            | {"versions": run_files.versions()}
        )

    def _write(self, summary: Summary) -> None:
        if not self._began:
            run_files.write_config(self._folder.path, self._config)
        write_json(self._folder.path / "summary.json", summary)

    def _failed(self, error: Exception) -> ReportedError:
        """The error to raise on this rank. Only the first cause is shown and written down."""
        coordinator = self._coordinator
        if error is coordinator.failure:
            if self._folder.owner and self._folder.first_to_fail():
                self._record_failure(str(error))
            with contextlib.suppress(PeerLostError):
                coordinator.ranks.gather(None)
                if self._mirror:
                    self._mirror.finish()
            return coordinator.failure
        if isinstance(error, PeerLostError):
            reported: ReportedError = PeerLostError(self._folder.lost_rank() or str(error))
        else:
            reported = (
                error
                if isinstance(error, InputError)
                else JobError(describe_failure(error, coordinator.ranks))
            )
        first, reported.alone = self._folder.first_to_fail(), True
        if first:
            self._record_failure(str(reported))
        elif coordinator.ranks.rank == 0 and self._folder.first_failed_elsewhere():
            reported.shown_elsewhere = not isinstance(error, PeerLostError)
        else:
            reported.shown_elsewhere = True
        return reported

    def _report_at_once(self, cause: str) -> None:
        if self._folder.first_to_fail():
            self._record_failure(cause)
            print(f"error: {cause}", file=sys.stderr, flush=True)

    def _record_failure(self, cause: str) -> None:
        if self._began:
            with contextlib.suppress(OSError):  # the disk may be full; the cause is still shown
                self._write(self._summary("failed", {"error": cause}))
