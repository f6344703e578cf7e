"""One job of a run: it builds its parts, loads a checkpoint into them, runs the rounds, and saves them again."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, Protocol

from hvd_rl.cluster.agreement import require_agreement
from hvd_rl.cluster.coordinator import Coordinator, StoppedError
from hvd_rl.cluster.devices import Placement
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console, count_text
from hvd_rl.errors import ReportedError
from hvd_rl.runs import migrations
from hvd_rl.runs.array_files import pack, unpack
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Change, Manifest, Progress, Snapshot
from hvd_rl.runs.checkpoints.recovery import Candidate, Recovery
from hvd_rl.runs.checkpoints.replay_segments import ReplayFiles
from hvd_rl.runs.checkpoints.writing import Checkpoints
from hvd_rl.runs.code import digests, keep_copy, named_code
from hvd_rl.runs.config_file import write_config
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.metrics import MetricsLog
from hvd_rl.runs.policy_file import policy_path
from hvd_rl.runs.remote_sync.sync import RemoteSync
from hvd_rl.runs.resume.changes import dated_changes, describe_change, write_changes
from hvd_rl.runs.resume.inputs import Inputs
from hvd_rl.runs.resume.plan import Spaces
from hvd_rl.runs.seen_episodes import keep_seen_episodes
from hvd_rl.runs.snapshot_arrays import snapshot_arrays, split_snapshots
from hvd_rl.runs.summary_file import REACHED, Summary
from hvd_rl.training.acting import ActingBesideLearning
from hvd_rl.training.acting_ranks.learner_side import ActingRanks
from hvd_rl.training.callbacks import Callbacks
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.envs import Envs, takes_turns
from hvd_rl.training.evaluator import Evaluator
from hvd_rl.training.game_acting import make_acting
from hvd_rl.training.header import say_header
from hvd_rl.training.profiling import Profiler
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.resuming import plan_from_checkpoint
from hvd_rl.training.rounds import Rounds
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState
from hvd_rl.training.strategy_choice import choose_strategy


class Stateful(Protocol):
    """A part whose state is a few JSON values, the same on all ranks. It is saved in the manifest."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Job:
    """All learners make every call together. Until `train` is called, nothing in the run folder has changed."""

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        folder: RunFolder,
        envs: Envs | ActingRanks,
        placement: Placement,
        coordinator: Coordinator,
        console: Console,
        callbacks: Callbacks,
        remote_sync: RemoteSync | None,
        *,
        allow_changes: bool,
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._folder = folder
        self._envs = envs
        self._coordinator = coordinator
        self._console = console
        self._callbacks = callbacks
        self._schedule = Schedule(config)
        self._progress = Progress()
        ranks = coordinator.ranks

        self._code = coordinator.run_here(lambda: named_code(config))
        self._code_digests = digests(self._code)
        require_agreement(
            coordinator, {f"the code of {key}": digest for key, digest in self._code_digests.items()}
        )

        coordinator.run_in_background(inputs.read, supervised=False)

        plan = DevicePlan.agree(ranks, placement)
        strategy = choose_strategy(config, ranks, plan)
        recovery = Recovery(folder, coordinator, console.warn, remote_sync.restorer if remote_sync else None)
        self._state = state = TrainerState(
            config, envs, plan, strategy, coordinator, console, recovery.newest()
        )
        require_agreement(coordinator, {"the dataset's fingerprint": state.dataset_fingerprint})
        acting_ranks = envs if isinstance(envs, ActingRanks) else None
        self._reporter = Reporter(config, self._progress, state.learner, coordinator, console, callbacks)
        self._reporter.has_acting_ranks = acting_ranks is not None
        self._acting = self._make_acting(plan)
        self._evaluator = Evaluator(
            config, state, self._acting, folder, self._reporter, coordinator, console, self._code_digests
        )
        replay_files = ReplayFiles(
            folder.checkpoints, state.sampler.buffer, envs.ids, state.sampler.priorities
        )
        uploader = remote_sync.uploader if remote_sync else None
        self._checkpoints = Checkpoints(config, folder, coordinator, replay_files, state.capacities, uploader)
        acting_lines = acting_ranks.descriptions if acting_ranks else []
        say_header(config, folder.path, state, placement, strategy, ranks, acting_lines, console)

        self._resumed: Manifest | None = None
        self._changes: list[Change] = []
        self._restored_transitions = 0
        if checkpoint := recovery.choose(self._checkpoints):
            self._resume(checkpoint, recovery, allow_changes)
        elif ranks.size > 1:  # a user's network may ignore the seed, so every rank takes rank 0's weights
            state.learner.load_state_dict(unpack(ranks.broadcast(pack(state.learner.state_dict()))), "rank 0")
        if remote_sync:
            self._checkpoints.run_id = remote_sync.begin(config, self._resumed)

    def _make_acting(self, plan: DevicePlan) -> ActingBesideLearning | ActingRanks:
        config = self._config
        envs = self._envs
        coordinator = self._coordinator
        network = self._state.learner.policy_network(online=config.online)
        if isinstance(envs, ActingRanks):
            return envs.build(network, self._reporter)
        acting = coordinator.run_here(lambda: make_acting(config, network, envs, plan, coordinator))
        shares_one_core = takes_turns(config, coordinator.ranks.local_size, found_quick=envs.found_quick)
        self._reporter.envs_share_its_core = shares_one_core
        in_turns = shares_one_core and not plan.placement.on_gpu
        return ActingBesideLearning(acting, self._reporter, coordinator, takes_turns=in_turns)

    # Checkpoints. One holds the learner's arrays, the replay buffer's rows and priorities, and a `Snapshot`.

    def _parts(self) -> dict[str, Stateful]:
        """Returns the small parts, whose state is JSON in the snapshot."""
        units = self._state.units
        parts: dict[str, Stateful] = {
            "observation_statistics": units.observations,
            "reporter": self._reporter,
            "evaluator": self._evaluator,
        }
        if units.rewards:
            parts["reward_normalizer"] = units.rewards
        return parts

    def _checkpoint(self, *, hurried: bool = False) -> None:
        """Saves the run and its policy. A `hurried` job commits the learner first, as it may soon be killed."""
        state = self._state
        snapshot = Snapshot(
            settings=experiment_settings(self._config),
            task=state.task.to_json(),
            frame_stack=state.frame_stack,
            code=self._code_digests,
            inputs=self._inputs.of_job(self._coordinator.ranks),
            dataset_fingerprint=state.dataset_fingerprint,
            initial_weights_sha256=state.initial_weights_sha256,
            changes=self._changes,
            progress=self._progress,
            metrics_lines=self._coordinator.ranks.gather(self._reporter.lines)[0],
            parts={name: part.state_dict() for name, part in self._parts().items()},
        )
        with self._reporter.timing("checkpointing"):
            learner = state.learner
            arrays = learner.state_dict() | snapshot_arrays(state.snapshot_pool.snapshots)
            self._checkpoints.take(snapshot, arrays, learner.weights_sha256(), hurried=hurried)
            self._evaluator.save_policy()
            self._checkpoints.advance_mirror()
        self._publish(snapshot.metrics_lines)
        self._callbacks.note("on_checkpoint", self._checkpoints.newest_folder)

    def _resume(self, checkpoint: Candidate, recovery: Recovery, allow_changes: bool) -> None:
        """Loads the checkpoint, unless `plan_resume` refuses it. Results may be newer; `_open_folder` recalls those."""
        config = self._config
        state = self._state
        learner = state.learner
        self._resumed = manifest = checkpoint.manifest
        spaces = Spaces(state.task, state.frame_stack)
        self._inputs.continue_from(manifest.inputs)
        inputs = self._inputs.of_job(self._coordinator.ranks)
        plan = self._coordinator.run_here(
            lambda: plan_from_checkpoint(
                self._folder.path, manifest, config, allow_changes, state.dataset, spaces, inputs
            )
        )

        name = f"checkpoints/{manifests.folder_name(manifest.number)}"
        state.snapshot_pool.snapshots, arrays = split_snapshots(checkpoint.learner)
        arrays = migrations.learner_state(arrays, learner.state_names, learner.network)
        self._coordinator.run_here(lambda: learner.load_state_dict(arrays, str(self._folder.path / name)))
        self._progress.load(manifest.progress)
        for part_name, part in self._parts().items():
            if part_name in manifest.parts:
                part.load_state_dict(copy.deepcopy(manifest.parts[part_name]))
        from_dataset = self._job_transitions()
        if plan.changes_env:
            recovery.discard_replay(manifest, self._checkpoints)
        else:
            recovery.load_replay(manifest, self._checkpoints)
        transitions = self._job_transitions()
        self._restored_transitions = transitions - from_dataset

        self._console.say(
            f"resumed from {name} (of {count_text(manifest.world_size, 'learning rank')}): {self._describe_resumed()}"
        )
        self._make_up_for_lost_replay(manifest, transitions, is_discarded=plan.changes_env)
        learner.skip_to(self._progress.skipped_updates)
        learner.count_as(self._progress.updates)

        new_changes = dated_changes(plan.changes, manifest.progress)
        self._changes = manifest.changes + new_changes
        for change in new_changes:
            self._console.say(describe_change(change))
        for warning in plan.warnings:
            self._console.warn(warning)

    def _job_transitions(self) -> int:
        return sum(self._coordinator.ranks.gather(len(self._state.sampler.buffer)))

    def _describe_resumed(self) -> str:
        updates = f"{self._progress.updates:,} updates"
        if not self._config.online:
            return updates
        return f"{self._progress.env_steps:,} steps, {updates}, {self._restored_transitions:,} transitions of replay"

    def _make_up_for_lost_replay(self, manifest: Manifest, transitions: int, *, is_discarded: bool) -> None:
        lost_steps = self._state.sampler.plan_for_lost_steps(
            manifest.transitions, transitions, manifest.replay_complete
        )
        if lost_steps is None:
            return
        progress = self._progress
        if lost_steps.skips_round:
            progress.skipped_updates += len(self._schedule.next_updates(progress))
        if lost_steps.pause_steps:
            progress.refill_until = max(progress.refill_until, progress.env_steps + lost_steps.pause_steps)
        if is_discarded:
            self._console.say("the env has changed, so its earlier steps are not trained on")
        else:
            self._console.warn(lost_steps.warning)

    # Training

    def train(self, publish: Callable[[int], None], *, profile: bool) -> None:
        """Runs to the end, or raises StoppedError after a checkpoint if the job is asked to stop.

        `publish` hears how many lines of metrics are there to stay.
        """
        self._publish = publish
        self._open_folder()
        publish(self._reporter.lines)
        profiles_here = profile and self._coordinator.ranks.rank == 0
        profiler = Profiler(self._folder.path / "tensorboard" if profiles_here else None)
        self._checkpoints.restart_clock()
        self._coordinator.requests.begin_training()
        try:
            with profiler, contextlib.closing(self._state.pipeline):
                self._run_rounds(profiler)
            self._reporter.log_training()
            self._checkpoint()
            self._evaluator.evaluate(final=True)
            publish(self._reporter.lines)
            self._envs.pass_on_warnings(self._coordinator, self._console)
            self._callbacks.deliver()
        except StoppedError:
            self._reporter.log_training()
            self._checkpoint(hurried=True)
            self._callbacks.deliver()
            raise
        except ReportedError as error:
            self._save_what_is_sound(error)
            raise
        finally:
            self._reporter.stop_clock()

    def _open_folder(self) -> None:
        """Makes the folder this job's: from here on it holds this config, and no summary.

        An evaluation may have come after the checkpoint. So the evaluator recalls what the summary, the metrics and
        the policy files know.
        """
        self._evaluator.recall_final_evaluation()
        log = self._coordinator.run_here(self._write_first_files)
        self._reporter.start(log)
        was_evaluated_here = self._coordinator.ranks.gather(log is not None and log.ends_with_evaluation)[0]
        if was_evaluated_here:
            self._evaluator.evaluated_at = self._schedule.position(self._progress)
        self._evaluator.recall_policies(self._changes)

    def _write_first_files(self) -> MetricsLog | None:
        """Returns the log of metrics on rank 0."""
        run = self._folder.path
        resumed = self._resumed
        if self._folder.is_owner:
            write_config(run, self._config)
            write_changes(run, self._changes)
            (run / "summary.json").unlink(missing_ok=True)
            manifests.set_aside_after(self._folder.checkpoints, resumed.number if resumed else 0)
            for code in self._code.values():
                keep_copy(run, code)
            keep_seen_episodes(run, self._config, self._state.seen_log, resumes=resumed is not None)
            # A job of this experiment that died before its first checkpoint may have left a best policy.
            if not resumed:
                policy_path(run, best=True).unlink(missing_ok=True)
        if self._coordinator.ranks.rank != 0:
            return None
        progress = self._progress
        kept_lines = resumed.metrics_lines if resumed else 0
        return MetricsLog(
            run, kept_lines, (progress.env_steps, progress.updates), self._schedule.position(progress)
        )

    def _run_rounds(self, profiler: Profiler) -> None:
        progress = self._progress
        reporter = self._reporter
        rounds = Rounds(self._schedule, progress, self._state, self._acting, reporter, self._coordinator)
        with self._console.task("training") as show_progress:
            for new_steps in rounds:
                if reporter.is_due():
                    reporter.log_training()
                    self._envs.pass_on_warnings(self._coordinator, self._console)
                reached_goal = False
                if self._evaluator.is_due():
                    self._evaluator.evaluate()
                    reached_goal = self._evaluator.reached_goal
                self._hear_callbacks()
                if reached_goal:
                    raise StoppedError(REACHED)
                self._save_if_due(new_steps)
                reporter.show(show_progress)
                profiler.after_round(progress.updates)

    def _save_if_due(self, new_steps: int) -> None:
        if self._checkpoints.is_due():
            self._checkpoint()
            self._hear_callbacks()
        elif self._checkpoints.spill_due(new_steps):
            with self._reporter.timing("checkpointing"):
                self._checkpoints.spill()
        with self._reporter.timing("checkpointing"):
            self._checkpoints.advance_mirror()

    def _hear_callbacks(self) -> None:
        self._callbacks.deliver()
        if self._callbacks.stop_reason and not self._schedule.finished(self._progress):
            raise StoppedError(self._callbacks.stop_reason)

    def _save_what_is_sound(self, error: ReportedError) -> None:
        """Takes a checkpoint if an env or a callback failed, since all that was learned and stored is then sound."""
        all_ranks_know = error is self._coordinator.failure
        if all_ranks_know:
            is_sound = any(self._coordinator.ranks.gather(self._acting.failed or self._callbacks.failed))
            if is_sound and (self._progress.env_steps or self._progress.updates):
                self._reporter.log_training()
                self._checkpoint(hurried=True)
        saved_updates = self._checkpoints.saved_updates
        if saved_updates is not None:
            error.args = (
                f"{error}\nThe same command resumes from the checkpoint at update {saved_updates:,}.",
            )

    # The summary

    def summary(self) -> Summary:
        """Returns this rank's own part of the summary. It needs no collective, so a failing rank has it too."""
        return {
            "env_steps": self._progress.env_steps,
            "updates": self._progress.updates,
            "skipped_updates": self._progress.skipped_updates,
            "resumed_from_updates": self._resumed.progress.updates if self._resumed else 0,
            "replay_restored": self._restored_transitions,
            "dataset_fingerprint": self._state.dataset_fingerprint,
            "code": self._code_digests,
            "initial_weights_sha256": self._state.initial_weights_sha256,
            "loading_seconds": round(self._state.loading_seconds, 3),
            **self._reporter.summary(),
            **self._evaluator.summary(),
        }

    def summary_of_ranks(self) -> Summary:
        """Returns the part of the summary that takes all ranks."""
        buffer = self._state.sampler.buffer
        by_rank = self._coordinator.ranks.gather(
            {
                "weights_sha256": self._state.learner.weights_sha256(),
                "restarts": self._envs.restarts,
                "transitions": len(buffer),
                "bytes": sum(array.nbytes for array in buffer.arrays.values()),
            }
        )
        return {
            "weights_sha256": [rank["weights_sha256"] for rank in by_rank],
            "inputs": self._inputs.of_job(self._coordinator.ranks),
            "target_copies": self._state.learner.target_copies,
            "actor_restarts": sum(rank["restarts"] for rank in by_rank),
            "transitions": [rank["transitions"] for rank in by_rank],
            "store_bytes": [rank["bytes"] for rank in by_rank],
        }
