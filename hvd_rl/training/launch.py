"""`hvd_rl.train`: joins the job, claims the run folder, and sees to it that every ending leaves a summary."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_rl import __version__
from hvd_rl.atomic import write_json
from hvd_rl.cluster.agreement import require_agreement
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator, StoppedError, describe_failure
from hvd_rl.cluster.devices import Placement, claim_for_training
from hvd_rl.cluster.host import cores_per_rank, marked_as_acting_rank
from hvd_rl.cluster.launcher import Launcher, detect_launcher
from hvd_rl.cluster.scheduling import batch_scheduling
from hvd_rl.cluster.stopping import StopRequests
from hvd_rl.cluster.watchdog import Watchdog
from hvd_rl.config.comparing import job_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, clock_text
from hvd_rl.errors import InputError, JobError, PeerLostError, ReportedError
from hvd_rl.masking import scrubbed
from hvd_rl.runs import config_file
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.format_version import FORMAT_VERSION
from hvd_rl.runs.remote_sync.held_back import held_back, release_summary
from hvd_rl.runs.remote_sync.sync import RemoteSync, open_mirror
from hvd_rl.runs.resume.inputs import Inputs
from hvd_rl.runs.resume.settling import describe_kept, settle_config
from hvd_rl.runs.resume.stored import config_of_begun_run
from hvd_rl.runs.summary_file import REACHED, Summary, reached_its_return, versions
from hvd_rl.specs.spaces import Feature
from hvd_rl.training.acting_ranks.layout import acting_place, agree_on_learners
from hvd_rl.training.acting_ranks.learner_side import ActingRanks
from hvd_rl.training.callbacks import Callbacks, checked_callbacks
from hvd_rl.training.envs import Envs, EnvStarter, takes_turns
from hvd_rl.training.resuming import earlier_configs, finished_summary, request_of
from hvd_rl.training.shared_process import one_more_job
from hvd_rl.training.tracking.tracker import Tracker
from hvd_rl.training.warm_start import table_features
from hvd_rl.urls import redacted, require_local_run

if TYPE_CHECKING:
    from hvd_rl.training.job import Job

_LEARNERS_WORD_SECONDS = 4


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
    A job that is asked to stop returns with the status `stopped`. After Ctrl-C it raises KeyboardInterrupt instead,
    and after SIGTERM it raises SystemExit, or calls the program's own handler.
    Wrong input raises InputError. A failure raises JobError, and so does a result that the mirror lacks.
    """
    if not isinstance(config, Config):
        raise InputError(f"train takes what hvd_rl.load_config returns, not a {type(config).__name__}.")
    options = _Options(checked_callbacks(() if callbacks is None else callbacks), allow_changes, profile)
    requests = _stop_requests(config, run)
    try:
        summary = _run_job(config, options, requests)
    except ReportedError as failure:
        # A loop over runs may catch the failure, and must still end. A rank that has lost its peers ends by itself.
        if requests.signal and not isinstance(failure, PeerLostError):
            Console(speaks=not failure.shown_elsewhere).say(f"error: {redacted(str(failure))}")
            requests.pass_signal_on()
        raise
    requests.pass_signal_on()
    return summary


def train_as_command(
    config: Config, run: str | os.PathLike[str], *, allow_changes: bool = False, profile: bool = False
) -> Summary:
    """Works like `train` in a process that ends with this job, and so also returns after a signal."""
    return _run_job(config, _Options([], allow_changes, profile), _stop_requests(config, run))


def _stop_requests(config: Config, run: str | os.PathLike[str]) -> StopRequests:
    require_local_run(run)
    return StopRequests(Path(run).expanduser(), config.train.max_seconds)


def _run_job(config: Config, options: "_Options", requests: StopRequests) -> Summary:
    path = requests.run
    launcher = detect_launcher()
    _require_one_process_for_replicas(config, launcher)
    with contextlib.ExitStack() as held:
        end_set_up = held.enter_context(one_more_job(has_peers=launcher is not None and launcher.tasks > 1))
        held.enter_context(requests.catching_signals())
        inputs = Inputs(config)
        env_starter = EnvStarter(held)
        _start_envs_early(config, path, launcher, env_starter)
        timeline = _timeline_file(path) if options.profile else None
        ranks = Ranks(
            launcher, config.cluster.timeout_seconds, timeline, direct_sum=config.cluster.direct_sum
        )
        coordinator = Coordinator(ranks, requests)
        launch = _Launch(config, inputs, options, RunFolder(path), coordinator, env_starter, held, end_set_up)
        try:
            return launch.run() | {"rank": ranks.rank}
        except ReportedError as error:
            error.rank = ranks.rank
            raise


@dataclass(frozen=True)
class _Options:
    callbacks: list[Any]
    allow_changes: bool
    profile: bool


def _require_one_process_for_replicas(config: Config, launcher: Launcher | None) -> None:
    if launcher and launcher.tasks > 1 and config.cluster.replicas > 1:
        raise InputError(
            f"{config.place('cluster.replicas')}: replicas share one process, and {launcher.name} started "
            f"{launcher.tasks}. Start the job without {launcher.name}, or set cluster.replicas=1."
        )


def _start_envs_early(config: Config, run: Path, launcher: Launcher | None, env_starter: EnvStarter) -> None:
    """Starts the actors while TensorFlow loads, if the launcher has already said where this rank is.

    Who has a GPU is not known yet, so the first ranks are taken for the learners.
    """
    launcher = launcher or Launcher("", rank=0, tasks=1, local_tasks=1)
    place = acting_place(launcher.rank, launcher.tasks, config.cluster.learners)
    if place and launcher.local_tasks:
        with contextlib.suppress(InputError):  # it is raised again later, on all ranks together
            env_starter.start(config, *place, launcher.local_tasks, table_features(config, run))


def _timeline_file(run: Path) -> Path:
    timeline = run / "horovod_timeline.json"
    if timeline.exists() and not config_file.is_run(run):
        raise InputError(f"{run}: is not a run folder, and --profile would overwrite its {timeline.name}.")
    return timeline


class _Launch:
    """One rank's way from joining the job to its summary. `held` releases what it takes, however it ends."""

    def __init__(
        self,
        given: Config,
        inputs: Inputs,
        options: _Options,
        folder: RunFolder,
        coordinator: Coordinator,
        env_starter: EnvStarter,
        held: contextlib.ExitStack,
        end_set_up: Callable[[], None],
    ) -> None:
        self._config = given  # until it is settled
        self._inputs = inputs
        self._options = options
        self._folder = folder
        self._world_size = coordinator.ranks.size
        # These two are the whole job's at first, and then the learners'.
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        self._acting_ranks: ActingRanks | None = None  # on a learner of a job that has some
        self._acts_only = False
        self._first_acting_rank = self._world_size
        self._env_starter = env_starter
        self._held = held
        self._end_set_up = end_set_up
        self._console = Console(speaks=coordinator.ranks.rank == 0)
        self._job: Job | None = None
        self._callbacks: Callbacks | None = None
        self._tracker: Tracker | None = None  # on rank 0
        self._remote_sync: RemoteSync | None = None
        self._not_mirrored: JobError | None = None  # why the mirror lacks the job's end
        self._is_training = False  # meanwhile the folder is this job's, and a failure belongs in its summary

    def run(self) -> Summary:
        self._start_watchdog()
        try:
            placement = self._claim_devices()
            learners = agree_on_learners(self._config, self._folder.path, placement, self._coordinator)
            self._take_role(learners)
            if self._acts_only:
                return self._act_only(placement, len(learners))
            summary = self._run(placement)
            self._coordinator.share_signal()
            if self._acting_ranks:
                self._acting_ranks.dismiss(summary, self._not_mirrored)
        except Exception as error:
            failure = self._fail_as_acting_rank(error) if self._acts_only else self._agree_on_failure(error)
            if self._tracker:
                self._tracker.close("failed")
            cause = self._callbacks.error if self._callbacks else None
            raise failure from cause
        finally:
            self._job = None  # this frame may outlive the job, in a traceback that someone keeps
        if self._not_mirrored:
            self._coordinator.fail(self._not_mirrored)
        return summary

    def _take_role(self, learners: list[int]) -> None:
        """In a job with acting ranks, a learner goes on as if the learners were all of it."""
        job = self._coordinator
        if len(learners) == job.ranks.size:
            return
        group = job.ranks.divide(learners)
        self._console = Console(speaks=job.ranks.rank == 0)
        if group is None:
            self._acts_only = self._watchdog.may_idle = True
            return
        self._env_starter.close()
        self._ranks = group
        self._coordinator = self._watchdog.coordinator = Coordinator(group, job.requests)
        self._coordinator.heartbeat = job.heartbeat
        self._held.callback(self._coordinator.cancel.set)
        self._acting_ranks = ActingRanks(job, self._coordinator)
        self._inputs.of_acting_ranks = self._acting_ranks.inputs

    def _act_only(self, placement: Placement, learner_count: int) -> Summary:
        from hvd_rl.training.acting_ranks.acting_side import ActingRank  # imports TensorFlow

        ranks = self._ranks
        self._first_acting_rank = learner_count

        def start_envs(config: Config, features: Sequence[Feature]) -> Envs:
            place = ranks.rank - learner_count, ranks.size - learner_count
            return self._env_starter.start(config, *place, ranks.local_size, features)

        self._held.enter_context(marked_as_acting_rank())
        return ActingRank(
            self._config, self._inputs, placement, self._coordinator, learner_count, start_envs, self._held
        ).serve()

    def _run(self, placement: Placement) -> Summary:
        given = self._config
        try:
            self._remote_sync = open_mirror(given, self._folder, self._coordinator, self._console, self._held)
        except StoppedError as reason:
            return self._end("stopped", {"stop_reason": str(reason)})

        self._config = config = self._settle_config(given)
        require_agreement(self._coordinator, {"the version of hvd_rl": __version__} | job_settings(config))

        summary = self._claim_folder()
        if summary:
            return summary
        try:
            self._train(placement)
        except StoppedError as reason:
            return self._end("stopped", {"stop_reason": str(reason)})
        return self._end("finished", {})

    def _start_watchdog(self) -> None:
        config = self._config
        folder = self._folder
        stall_seconds = (
            math.inf if config.train.eager else config.cluster.stall_seconds
        )  # a breakpoint is no stall
        self._watchdog = watchdog = Watchdog(
            self._coordinator, stall_seconds, folder.pulse, folder.killed_rank, self._report_at_once
        )
        self._coordinator.heartbeat = watchdog.heartbeat
        self._held.callback(folder.release)
        self._held.callback(watchdog.close)
        self._held.callback(self._coordinator.cancel.set)

    def _claim_devices(self) -> Placement:
        """This comes before the first collective, at which TensorFlow takes its devices."""
        cluster = self._config.cluster
        ranks = self._ranks
        return claim_for_training(
            ranks.size,
            ranks.local_rank,
            cluster.replicas,
            cluster.threads or cores_per_rank(ranks.local_size),
            deterministic=cluster.deterministic,
            takes_turns=takes_turns(
                self._config, ranks.local_size, found_quick=self._env_starter.found_quick
            ),
        )

    def _settle_config(self, given: Config) -> Config:
        """A host that is new to the run has no folder of it, so the first rank that has one counts, or the mirror."""
        here = config_of_begun_run(self._folder.path)
        stored = self._ranks.gather(config_file.to_data(here) if here else None)
        if self._remote_sync:
            stored.append(self._remote_sync.restorer.stored_config)
        begun = next((config_file.from_data(data, "the run's config.yaml") for data in stored if data), None)
        self._earlier_configs = earlier_configs(given, begun)
        config = settle_config(given, *self._earlier_configs)
        if kept := describe_kept(given, config):
            whose = "this run began with" if begun else "agent.initial_weights was trained with"
            self._console.say(f"keeping what {whose}, in place of today's preset and defaults: {kept}")
        return config

    def _claim_folder(self) -> Summary | None:
        """Locks the folder, and brings it up to its mirror. Returns the summary if the run is already finished."""
        config = self._config
        folder = self._folder
        allow_changes = self._options.allow_changes

        def check_folder() -> Summary | None:
            return finished_summary(folder.path, config, allow_changes) if folder.is_owner else None

        def make_tracker() -> Tracker | None:
            return Tracker(config, folder.path, self._console.warn) if self._ranks.rank == 0 else None

        folder.claim(self._coordinator)
        if self._remote_sync:
            self._remote_sync.restore(request_of(config, allow_changes), check_folder)
        summary_here = self._coordinator.run_in_background(check_folder, stoppable=False)
        if config.tracking.backend != "none":
            self._tracker = self._coordinator.run_here(make_tracker)
        summary = next(filter(None, self._ranks.gather(summary_here)), None)
        if summary:
            self._end_set_up()
            self._complete(summary, summary_here)
        return summary

    def _complete(self, summary: Summary, summary_here: Summary | None) -> None:
        """Sends the mirror and the tracker what they lack of a run that needs no more training."""

        def hold_back() -> None:
            if summary_here:
                write_json(self._folder.path / "summary.json", held_back(summary_here))

        if self._remote_sync:
            self._not_mirrored = self._remote_sync.complete(self._config, summary_here)
        self._publish(None)
        if self._not_mirrored:
            self._coordinator.run_here(hold_back)
            self._close_tracker("stopped")
            return
        self._coordinator.run_here(lambda: release_summary(self._folder.path) if summary_here else None)
        key = REACHED if reached_its_return(summary) else self._config.length_key
        self._console.say(f"{self._folder.path} is already finished. Raise {key} to continue it.")
        self._close_tracker("finished")

    def _train(self, placement: Placement) -> None:
        from hvd_rl.training.job import Job  # imports TensorFlow, which has now been set up

        config = self._config
        coordinator = self._coordinator
        ranks = self._ranks
        coordinator.requests.watch_file()
        features = table_features(config, coordinator.requests.run)
        envs: Envs | ActingRanks
        if self._acting_ranks:
            envs = self._acting_ranks.start(config, self._earlier_configs, features)
        else:
            envs = coordinator.run_here(
                lambda: self._env_starter.start(config, ranks.rank, ranks.size, ranks.local_size, features)
            )
        if not placement.on_gpu:  # a GPU would stand idle while the thread that feeds it waits its turn
            self._held.enter_context(batch_scheduling(envs.pids))
        self._callbacks = Callbacks(self._options.callbacks, coordinator)
        self._job = Job(
            config,
            self._inputs,
            self._folder,
            envs,
            placement,
            coordinator,
            self._console,
            self._callbacks,
            self._remote_sync,
            allow_changes=self._options.allow_changes,
        )
        self._end_set_up()
        self._is_training = True
        self._job.train(self._publish, profile=self._options.profile)

    def _publish(self, lines: int | None) -> None:
        if self._tracker:
            self._tracker.publish(lines)

    def _close_tracker(self, status: str) -> None:
        def close() -> None:
            if self._tracker:
                self._tracker.close(status)

        if self._config.tracking.backend != "none":
            self._coordinator.run_in_background(close, stoppable=False)

    # Endings

    def _end(self, status: str, details: Summary) -> Summary:
        """Writes the summary of a job that has finished or was stopped, and waits for the mirror and the tracker."""
        if self._job:
            details = details | self._job.summary_of_ranks()
        summary = self._ranks.gather(self._summary(status, details))[0]

        is_done = status == "finished" or reached_its_return(summary)
        folder = self._folder

        def record() -> None:
            if folder.is_owner:
                self._coordinator.requests.file.unlink(missing_ok=True)
                if self._is_training or not config_file.is_run(folder.path):
                    self._write_summary(held_back(summary) if is_done and self._remote_sync else summary)
            if not is_done:
                self._console.say(self._last_words(summary))

        def record_as_done() -> None:
            if folder.is_owner:
                release_summary(folder.path)
            self._console.say(self._last_words(summary))

        # No rank exits before `run_here` is done, or the launcher would end the others.
        self._coordinator.run_here(record)
        self._is_training = False  # the summary stands, whatever happens now
        if self._remote_sync:
            self._not_mirrored = self._remote_sync.finish()
        if is_done and not self._not_mirrored:
            self._coordinator.run_here(record_as_done)
            self._close_tracker("finished")
        else:
            self._close_tracker("stopped")
        return summary

    def _last_words(self, summary: Summary) -> str:
        if summary["status"] == "finished":
            return f"finished in {clock_text(summary['seconds'])}: {self._folder.path}"
        if reached_its_return(summary):
            return f"reached train.stop_at_return in {clock_text(summary['seconds'])}: {self._folder.path}"
        where = f"at update {summary['updates']:,}" if self._is_training else "before training"
        cause = summary["stop_reason"].removesuffix(" is spent")
        return f"stopped by {cause} {where}. The same command resumes it."

    def _summary(self, status: str, details: Summary) -> Summary:
        return {
            "format_version": FORMAT_VERSION,
            "rank": 0,
            "status": status,
            "world_size": self._world_size,
            "learners": self._ranks.size,
            "replicas": self._config.cluster.replicas,
            # These stand for a job that ended before it was built.
            "env_steps": 0,
            "updates": 0,
            "resumed_from_updates": 0,
            "replay_restored": 0,
            "eval_return": None,
            "weights_sha256": [],
            **(self._job.summary() if self._job else {}),
            **details,
            "versions": versions(),
        }

    def _write_summary(self, summary: Summary) -> None:
        if not self._is_training:
            config_file.write_config(self._folder.path, self._config)
        write_json(self._folder.path / "summary.json", summary)

    def _agree_on_failure(self, error: Exception) -> ReportedError:
        """Returns the error to raise on this rank. Only the job's first cause is shown and written down."""
        if error is self._coordinator.failure:
            return self._end_in_joint_failure(self._coordinator.failure)
        lost_peer = isinstance(error, PeerLostError)
        failure: ReportedError
        if lost_peer:
            failure = PeerLostError(self._folder.lost_rank() or str(error))
        elif isinstance(error, InputError):
            failure = error
        else:
            failure = JobError(describe_failure(error, self._ranks))
        failure.only_on_this_rank = True
        if self._folder.first_to_fail():
            self._record_failure(str(failure))
        elif self._ranks.rank == 0 and self._folder.first_failed_elsewhere():
            # The other host's output may have been cut off along with its link.
            failure.shown_elsewhere = not lost_peer
        else:
            failure.shown_elsewhere = True
        return failure

    def _end_in_joint_failure(self, failure: ReportedError) -> ReportedError:
        """All ranks have raised this, so they can still send the run to its mirror."""
        if self._folder.is_owner and self._folder.first_to_fail():
            self._record_failure(str(failure))
        with contextlib.suppress(PeerLostError):
            self._ranks.gather(None)  # waits for the summary to be written
            if self._remote_sync and (not_mirrored := self._remote_sync.finish()):
                failure.args = (f"{failure}\n{not_mirrored}",)
            self._coordinator.share_signal()
            if self._acting_ranks:
                self._acting_ranks.dismiss(None, failure)
        return failure

    def _fail_as_acting_rank(self, error: Exception) -> ReportedError:
        """Returns the error to raise. It has no run folder in which to see whether another rank shows the cause."""
        if error is self._coordinator.failure:
            return self._coordinator.failure
        failure: ReportedError
        if isinstance(error, PeerLostError):
            failure = error
            # A learner that is alive says so and exits, upon which the launcher signals this rank.
            is_spokesman = self._ranks.rank == self._first_acting_rank
            if is_spokesman:
                time.sleep(_LEARNERS_WORD_SECONDS)
            failure.shown_elsewhere = not is_spokesman or self._coordinator.requests.signal is not None
        else:
            failure = JobError(describe_failure(error, self._ranks))
        failure.only_on_this_rank = True
        return failure

    def _report_at_once(self, cause: str) -> None:
        """The watchdog calls this, and then ends the process."""
        if self._acts_only or self._folder.first_to_fail():
            self._record_failure(cause)
            Console().say(f"error: {cause}")

    def _record_failure(self, cause: str) -> None:
        if self._is_training:
            with contextlib.suppress(OSError):  # the disk may be full; the cause is still shown
                self._write_summary(self._summary("failed", {"error": scrubbed(cause)}))
