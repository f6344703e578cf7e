"""The training loop. Every agent, online or offline, runs these same rounds."""

import contextlib
import dataclasses
import time
from typing import Any

import numpy as np

from hvd_rl.actors.collection import Collection
from hvd_rl.checkpoints.writing import SPILL_BYTES, Checkpoints
from hvd_rl.cluster.coordinator import Coordinator, StoppedError
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import JobError
from hvd_rl.experience.store import Transitions
from hvd_rl.training.acting import Acting
from hvd_rl.training.envs import Envs
from hvd_rl.training.evaluator import Evaluator
from hvd_rl.training.profiling import Profiler
from hvd_rl.training.replica import Replica
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.schedule import Progress, Schedule


@dataclasses.dataclass
class Rounds:
    config: Config
    replica: Replica
    progress: Progress
    envs: Envs
    acting: Acting
    evaluator: Evaluator
    checkpoints: Checkpoints
    reporter: Reporter
    profiler: Profiler
    coordinator: Coordinator
    console: Console

    def __post_init__(self) -> None:
        self._schedule, store = Schedule(self.config), self.replica.source.store
        row_bytes = sum(array[0].nbytes for array in store.arrays.values())
        self._spill_steps = max(1, SPILL_BYTES * self.coordinator.ranks.size // row_bytes)
        self._spilled_at = self.progress.env_steps

    def run(self) -> None:
        """Raises StoppedError after a checkpoint, if the job is asked to stop."""
        schedule, progress = self._schedule, self.progress
        self.coordinator.requests.begin_training()
        try:
            with self.console.task("training") as bar, self.profiler, contextlib.closing(self.replica.feed):
                while not schedule.finished(progress):
                    self._round(schedule.next_steps(progress), schedule.next_updates(progress))
                    if schedule.log_due(progress):
                        self.reporter.log_training()
                    if schedule.evaluation_due(progress):
                        self.evaluator.evaluate()
                    if self.checkpoints.due():
                        self._checkpoint()
                    elif progress.env_steps - self._spilled_at >= self._spill_steps:
                        self._spill()
                    self.reporter.show(bar)
                    self.profiler.after_round(progress.updates)
            self.reporter.log_training()
            self._checkpoint()
            self.evaluator.evaluate(final=True)
        except StoppedError:
            self.reporter.log_training()
            self._checkpoint(hurried=True)
            raise

    def _round(self, steps: range, updates: range) -> None:
        """The actors take `steps` with the weights as they are now, while the learner runs `updates`."""
        if updates and self.progress.updates == 0 and not self.config.agent.replay_free:
            self._standardize()
        if steps:
            self.acting.refresh()
        collecting = self.coordinator.start(lambda: self._collect(steps))
        if updates:
            self._learn(updates)
        with self.reporter.timing("waiting"):
            collection = self.coordinator.wait(collecting)
        if collection:
            self._store(collection)
            self.progress.env_steps = steps.stop

    def _collect(self, steps: range) -> Collection | None:
        with self.reporter.timing("acting"):
            return self.acting.collect(steps) if steps else None

    def _store(self, collection: Collection) -> None:
        with self.reporter.timing("sampling"):
            ids, rows = collection.rows()
            self.replica.source.add(ids - self.envs.ids.start, rows)
        self.reporter.collected(collection.episodes)
        # Values that were learned on one scale cannot move to another, so replay agents fix it early.
        if self.progress.updates == 0 or self.config.agent.replay_free:
            self.replica.statistics.observe(rows)

    def _standardize(self) -> None:
        if self.config.agent.initial_weights is None:
            self.replica.statistics.apply(self.replica.learner.network, self.replica.learner.target)

    def _learn(self, updates: range) -> None:
        progress = self.progress
        with self.reporter.timing("sampling"):
            if mirror := self.replica.feed.mirror:
                mirror.catch_up(self.coordinator.beat)
            drawn = None if progress.env_steps < progress.refill_until else self.replica.source.draw(updates)
        if drawn is None or self._run_updates(drawn):
            progress.skipped_updates = updates.stop - progress.updates
            if self.config.agent.replay_free:
                self._standardize()

    def _run_updates(self, drawn: Transitions) -> bool:
        """False if a stop left some of them for later."""
        source, reporter, priorities = self.replica.source, self.reporter, []
        with contextlib.closing(self.replica.feed.chunks(drawn)) as chunks:
            asked = time.monotonic()
            for chunk, count in chunks:
                reporter.spent["sampling"] += time.monotonic() - asked
                with reporter.timing("learning"), self.coordinator.ranks.naming_lost_peers():
                    stop = self.coordinator.requests.reason() is not None
                    outcome = self.replica.learner.learn(
                        chunk, count, source.samples, source.batch_size, stop
                    )
                self.coordinator.beat()
                self.progress.updates += outcome.updates
                if outcome.not_finite:
                    self.coordinator.fail(
                        JobError(
                            f"At update {self.progress.updates:,}, {outcome.not_finite} is not finite. Look for huge "
                            "observations or rewards, or lower optimizer.learning_rate. The last checkpoint is intact."
                        )
                    )
                reporter.learned(outcome)
                priorities.append(outcome.priorities)
                if outcome.stop or outcome.too_far:
                    break
                asked = time.monotonic()
        with reporter.timing("sampling"):
            source.learned(np.concatenate(priorities))
        return outcome.too_far or sum(map(len, priorities)) == len(drawn.columns["weight"])

    def _spill(self) -> None:
        with self.reporter.timing("checkpointing"):
            self.checkpoints.spill()
        self._spilled_at = self.progress.env_steps

    def _checkpoint(self, *, hurried: bool = False) -> None:
        replica, priorities = self.replica, self.replica.source.priorities
        self.reporter.tick()
        own = [len(replica.source.store), priorities.highest if priorities else 1.0, self.reporter.lines]
        transitions, highest, lines = zip(*self.coordinator.ranks.gather(own), strict=True)
        facts: dict[str, Any] = {
            "progress": dataclasses.asdict(self.progress),
            "settings": experiment_settings(self.config),
            "task": replica.task.to_json(),
            "frame_stack": replica.frame_stack,
            "dataset_fingerprint": replica.fingerprint,
            "statistics": replica.statistics.to_json(),
            "transitions": sum(transitions),
            "highest_priority": max(highest),
            "metrics_lines": lines[0],
        }
        with self.reporter.timing("checkpointing"):
            self.checkpoints.take(
                replica.learner.state(), replica.learner.weights_sha256(), facts, hurried=hurried
            )
            self.evaluator.save_policy()
        self._spilled_at = self.progress.env_steps
