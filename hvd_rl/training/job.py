"""One job, from set-up to its last round."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from hvd_rl import __version__
from hvd_rl.cluster.coordinator import Coordinator, StoppedError
from hvd_rl.cluster.devices import UNUSED_GPU, UNUSED_GPU_CURE, Placement, arithmetic_threads, misses_a_gpu
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.effects import ineffective_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import ReportedError
from hvd_rl.learner.strategy import Strategy
from hvd_rl.runs import run_files
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Change, Progress, RunState
from hvd_rl.runs.checkpoints.recovery import Recovery
from hvd_rl.runs.checkpoints.replay_segments import ReplayFiles
from hvd_rl.runs.checkpoints.writing import Checkpoints
from hvd_rl.runs.code import changed_keys, digests, keep_copy, named_code
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.metrics import MetricsLog
from hvd_rl.runs.policy_file import policy_path, read_policy
from hvd_rl.runs.remote_sync.sync import RemoteSync
from hvd_rl.training import changing
from hvd_rl.training.acting import Acting
from hvd_rl.training.callbacks import Callbacks
from hvd_rl.training.compatibility import require_agreement, require_same_settings
from hvd_rl.training.device_plan import DevicePlan, unmet_wishes
from hvd_rl.training.envs import Envs
from hvd_rl.training.evaluator import Evaluator
from hvd_rl.training.profiling import Profiler
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.resuming import resume, start_afresh
from hvd_rl.training.rounds import Rounds
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState
from hvd_rl.training.strategy_choice import choose_strategy


class Job:
    """Until `train` is called, nothing in the run folder has changed."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        envs: Envs,
        placement: Placement,
        coordinator: Coordinator,
        console: Console,
        allow_changes: bool,
        mirror: RemoteSync | None,
    ) -> None:
        self._config, self._folder, self._envs = config, folder, envs
        self._coordinator, self._console, ranks = coordinator, console, coordinator.ranks
        code = coordinator.each(lambda: named_code(config))
        self._code, self._digests = code, digests(code)
        require_agreement(
            coordinator, {f"the code of {key}": digest for key, digest in self._digests.items()}
        )
        plan = DevicePlan.agree(ranks, placement)
        strategy = choose_strategy(config, ranks, plan)
        recovery = Recovery(folder, coordinator, console.warn, mirror.restorer if mirror else None)
        self.replica = replica = TrainerState(
            config, envs, plan, strategy, coordinator, console, recovery.newest()
        )
        require_agreement(coordinator, {"the dataset's fingerprint": replica.fingerprint})
        self._acting = coordinator.each(
            lambda: Acting(config, replica.learner.network, envs, plan, coordinator)
        )
        files = ReplayFiles(folder.checkpoints, replica.sampler.buffer, envs.ids, replica.sampler.priorities)
        uploader = mirror.uploader if mirror else None
        self._checkpoints = Checkpoints(config, folder, coordinator, files, replica.capacities, uploader)
        self._introduce(replica, placement, strategy)
        self._chosen = chosen = recovery.choose(self._checkpoints)
        self.progress, self._restored = Progress(), 0
        self._changes: list[Change] = []
        if chosen:
            there, now = chosen.manifest.settings, experiment_settings(config)
            coordinator.each(lambda: require_same_settings(folder.path, there, now, allow_changes))
            self.progress, self._restored = resume(
                chosen, config, replica, recovery, self._checkpoints, coordinator, console
            )
            self._changes = chosen.manifest.changes + (new := changing.new_changes(chosen.manifest, config))
            for change in new:
                console.say(changing.describe(change))
            for key in changed_keys(chosen.manifest.code, code):
                console.warn(
                    f"{key}: the code of {config.value(key)} has changed, and the run goes on with today's."
                )
        else:
            start_afresh(replica, coordinator)
        if mirror:
            self._checkpoints.run_id = mirror.begin(chosen.manifest if chosen else None)
        self._resumed_from = self.progress.updates
        self._evaluator: Evaluator | None = None

    def _introduce(self, replica: TrainerState, placement: Placement, strategy: Strategy) -> None:
        config, ranks, schedule = self._config, self._coordinator.ranks, Schedule(self._config)
        weights = sum(int(weight.numpy().size) for weight in replica.learner.network.trainable_weights)
        subject = config.env.factory or config.env.id if config.online else ", ".join(config.dataset.paths)
        steps = f"{schedule.length:,} env steps, " * config.online
        length, memory = replica.sampler.sample_steps(config), config.agent.memory
        recalls = f", its {memory.upper()} included, in sequences of {length:,} steps" * (memory != "none")
        self._console.say(
            f"hvd_rl {__version__}: {config.agent.name} on {subject}, {ranks.size} rank{'s' * (ranks.size > 1)}, "
            f"into {self._folder.path}\n{steps}{schedule.total_updates:,} updates of batch "
            f"{config.train.batch_size:,}, network {replica.learner.network.name} with {weights:,} weights{recalls}"
        )
        threads, samples = arithmetic_threads(), replica.update_loop.samples
        own = (
            f"rank {ranks.rank} on {socket.gethostname()}: {placement.description}, {threads} "
            f"thread{'s' * (threads > 1)}, batch {len(samples) * length}, {replica.holding}"
        )
        self._console.say("\n".join([*ranks.gather(own), strategy.description]).rstrip())
        for host in filter(None, ranks.gather(misses_a_gpu() and socket.gethostname())):
            self._console.warn(f"{host} trains on its CPU: {UNUSED_GPU}. {UNUSED_GPU_CURE}")
        for text in [*ineffective_settings(config), *unmet_wishes(config, placement)]:
            self._console.warn(text)
        period = "evaluation.every_env_steps" if config.online else "evaluation.every_updates"
        if config.train.stop_at_return is not None and config.value(period) is None:
            self._console.warn(
                f"train.stop_at_return has no effect: only the end is evaluated. Set {period}."
            )

    def train(self, callbacks: Callbacks, publish: Callable[[int], None], *, profile: bool) -> None:
        """Raises StoppedError after a checkpoint, if the job is asked to stop.

        `publish` hears how many lines of metrics are there to stay.
        """
        self._callbacks, self._publish = callbacks, publish
        config, replica, progress, coordinator = self._config, self.replica, self.progress, self._coordinator
        self._recall_final_evaluation()
        log = coordinator.each(self._open_folder)
        if coordinator.ranks.gather(log and log.ends_with_evaluation)[0]:
            progress.evaluated_at = Schedule(config).position(progress)
        self._reporter = reporter = Reporter(
            config, progress, replica.learner, coordinator, self._console, log, callbacks
        )
        publish(reporter.lines)
        self._evaluator = Evaluator(
            config,
            replica,
            progress,
            self._acting,
            self._folder,
            reporter,
            coordinator,
            self._console,
            self._digests,
        )
        self._evaluator.recall_best()
        if self._evaluator.best_score is not None and self._changes:
            best = read_policy(policy_path(self._folder.path, best=True))
            if changing.env_changed_since(best.updates, self._changes):
                self._evaluator.best_score = None
        profiler = Profiler(
            self._folder.path / "tensorboard" if profile and coordinator.ranks.rank == 0 else None
        )
        self._checkpoints.restart_clock()
        coordinator.requests.begin_training()
        try:
            with profiler, contextlib.closing(replica.pipeline):
                self._run_rounds(profiler)
            self._checkpoint()
            self._evaluate(final=True)
            publish(reporter.lines)
            self._envs.pass_on_warnings(coordinator, self._console)
            callbacks.deliver()
        except StoppedError:
            self._checkpoint(hurried=True)
            callbacks.deliver()
            raise
        except ReportedError as error:
            # When an env or a callback fails, all that was learned and stored is sound.
            joint = error is coordinator.failure and any(
                coordinator.ranks.gather(self._acting.failed or callbacks.failed)
            )
            if joint and (progress.env_steps or progress.updates):
                self._checkpoint(hurried=True)
            if (saved := self._checkpoints.saved_updates) is not None:
                error.args = (f"{error}\nThe same command resumes from the checkpoint at update {saved:,}.",)
            raise
        finally:
            reporter.tick()

    def _run_rounds(self, profiler: Profiler) -> None:
        schedule, progress, reporter = Schedule(self._config), self.progress, self._reporter
        with self._console.task("training") as bar:
            for steps in Rounds(schedule, progress, self.replica, self._acting, reporter, self._coordinator):
                if schedule.log_due(progress):
                    reporter.log_training()
                    self._envs.pass_on_warnings(self._coordinator, self._console)
                reached = schedule.evaluation_due(progress) and self._evaluate()
                self._hear_callbacks(schedule)
                if reached:
                    raise StoppedError(run_files.REACHED)
                if self._checkpoints.due():
                    self._checkpoint(logging=False)
                    self._hear_callbacks(schedule)
                elif self._checkpoints.spill_due(steps):
                    with reporter.timing("checkpointing"):
                        self._checkpoints.spill()
                with reporter.timing("checkpointing"):
                    self._checkpoints.advance_mirror()
                reporter.show(bar)
                profiler.after_round(progress.updates)

    def _hear_callbacks(self, schedule: Schedule) -> None:
        self._callbacks.deliver()
        if self._callbacks.stop_reason and not schedule.finished(self.progress):
            raise StoppedError(self._callbacks.stop_reason)

    def _evaluate(self, *, final: bool = False) -> bool:
        """Whether it reached `train.stop_at_return`."""
        assert self._evaluator is not None
        progress, goal = self.progress, self._config.train.stop_at_return
        self._evaluator.evaluate(final=final)
        where = {"eval_env_steps": progress.env_steps, "eval_updates": progress.updates}
        progress.evaluation = self._evaluator.final | where
        score = progress.evaluation.get("eval_return")
        return goal is not None and score is not None and score >= goal

    def _checkpoint(self, *, hurried: bool = False, logging: bool = True) -> None:
        replica, reporter, priorities = self.replica, self._reporter, self.replica.sampler.priorities
        assert self._evaluator is not None
        reporter.log_training() if logging else reporter.tick()
        own = [len(replica.sampler.buffer), priorities.highest if priorities else 1.0, reporter.lines]
        transitions, highest, lines = zip(*self._coordinator.ranks.gather(own), strict=True)
        state = RunState(
            progress=self.progress,
            settings=experiment_settings(self._config),
            task=replica.task.to_json(),
            frame_stack=replica.frame_stack,
            dataset_fingerprint=replica.fingerprint,
            statistics=replica.statistics.to_json(),
            return_statistics=replica.rewards.to_json() if replica.rewards else None,
            transitions=sum(transitions),
            highest_priority=max(highest),
            metrics_lines=lines[0],
            initial_weights_sha256=replica.initial_weights_sha256,
            code=self._digests,
            changes=self._changes,
        )
        with reporter.timing("checkpointing"):
            self._checkpoints.take(
                state, replica.learner.state(), replica.learner.weights_sha256(), hurried=hurried
            )
            self._evaluator.save_policy()
            self._checkpoints.advance_mirror()
        self._publish(lines[0])
        self._callbacks.note("on_checkpoint", self._checkpoints.newest)

    def _recall_final_evaluation(self) -> None:
        """That of a finished run came after its last checkpoint."""
        summary = self._coordinator.ranks.gather(run_files.read_summary(self._folder.path))[0] or {}
        where = {"eval_env_steps": self.progress.env_steps, "eval_updates": self.progress.updates}
        if summary.get("status") == "finished" and [summary["env_steps"], summary["updates"]] == [
            *where.values()
        ]:
            kept = ("eval_return", "eval_returns", "validation")
            self.progress.evaluation = {key: summary.get(key) for key in kept} | where

    def _open_folder(self) -> MetricsLog | None:
        run, manifest = self._folder.path, self._chosen.manifest if self._chosen else None
        if self._folder.owner:
            run_files.write_config(run, self._config)
            changing.write_changes(run, self._changes)
            (run / "summary.json").unlink(missing_ok=True)
            manifests.set_aside_after(self._folder.checkpoints, manifest.number if manifest else 0)
            for code in self._code.values():
                keep_copy(run, code)
            if not manifest:  # left by a job of this experiment that died before its first checkpoint
                policy_path(run, best=True).unlink(missing_ok=True)
        if self._coordinator.ranks.rank != 0:
            return None
        progress, lines = self.progress, manifest.metrics_lines if manifest else 0
        return MetricsLog(
            run, lines, (progress.env_steps, progress.updates), Schedule(self._config).position(progress)
        )

    def facts(self) -> dict[str, Any]:
        """For the summary. They need no collective, so a failing rank has them too."""
        progress, evaluator = self.progress, self._evaluator
        return {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "skipped_updates": progress.skipped_updates,
            "episodes": progress.episodes,
            "resumed_from_updates": self._resumed_from,
            "replay_restored": self._restored,
            "best_eval_return": evaluator.best_score if evaluator else None,
            "train_return": sum(progress.recent_returns) / len(progress.recent_returns)
            if progress.episodes
            else None,
            "dataset_fingerprint": self.replica.fingerprint,
            "code": self._digests,
            "initial_weights_sha256": self.replica.initial_weights_sha256,
            "loading_seconds": round(self.replica.loading_seconds, 3),
            "seconds": round(progress.seconds, 3),
            "phase_seconds": {phase: round(spent, 3) for phase, spent in progress.phase_seconds.items()},
        } | progress.evaluation

    def joint_facts(self) -> dict[str, Any]:
        buffer = self.replica.sampler.buffer
        size = sum(array.nbytes for array in buffer.arrays.values())
        own = [self.replica.learner.weights_sha256(), self._envs.restarts, len(buffer), size]
        digests, restarts, transitions, sizes = zip(*self._coordinator.ranks.gather(own), strict=True)
        return {
            "weights_sha256": list(digests),
            "target_copies": self.replica.learner.target_copies,
            "actor_restarts": sum(restarts),
            "transitions": list(transitions),
            "store_bytes": list(sizes),
        }
