"""The training loop. Every agent, online or offline, runs these same rounds."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from hvd_rl.actors.collector import Collector
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.errors import JobError
from hvd_rl.replay.buffer import Transitions
from hvd_rl.runs.checkpoints.manifests import Progress
from hvd_rl.specs.rows import Rows
from hvd_rl.training.acting import Acting
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState


@dataclasses.dataclass
class Rounds:
    schedule: Schedule
    progress: Progress
    replica: TrainerState
    acting: Acting
    reporter: Reporter
    coordinator: Coordinator

    def __iter__(self) -> Iterator[int]:
        """Yields each round's number of steps, while nothing runs. A request to stop raises StoppedError."""
        if not (self.progress.updates or self.progress.env_steps):
            self._note_rewards(self.replica.sampler.buffer.arrays)  # a dataset's
        while not self.schedule.finished(self.progress):
            steps, updates = (
                self.schedule.next_steps(self.progress),
                self.schedule.next_updates(self.progress),
            )
            if updates and self.progress.updates == 0 and not self.replica.sampler.rescales_inputs:
                self._standardize()
            collecting = self._act_and_learn(steps, updates)
            with self.reporter.timing("waiting"):
                collection = self.coordinator.wait(collecting, supervised=False)
            if collection:
                self._buffer(collection)
                self.progress.env_steps = steps.stop
            yield len(steps)

    def _act_and_learn(self, steps: range, updates: range) -> Future[Collector | None]:
        """The actors take the steps with the weights as they are now, whether during the updates or after them."""

        def collect() -> Collector | None:
            with self.reporter.timing("acting"):
                return self.acting.collect(steps) if steps else None

        if steps:
            self.acting.refresh()
        collecting = None if self.acting.takes_turns else self.coordinator.start(collect)
        if updates:
            self._learn(updates)
        return collecting or self.coordinator.start(collect)

    def _buffer(self, collection: Collector) -> None:
        with self.reporter.timing("sampling"):
            ids, rows = collection.rows()
            self.replica.sampler.add(ids - self.acting.envs.ids.start, rows)
            if self.replica.rewards:
                self.replica.rewards.observe(ids, rows)
            self._note_rewards(rows)
        self.reporter.collected(collection.episodes)
        if self.progress.updates == 0 or self.replica.sampler.rescales_inputs:
            self.replica.statistics.observe(rows)

    def _note_rewards(self, rows: Rows) -> None:
        if memory := self.replica.learner.network.recurrent:
            memory.note_rewards(rows, self.coordinator.ranks)

    def _standardize(self) -> None:
        learner = self.replica.learner
        if learner.network.settings.initial_weights is None:
            self.replica.statistics.apply(learner.network, learner.target)

    def _learn(self, updates: range) -> None:
        progress, sampler = self.progress, self.replica.sampler
        with self.reporter.timing("sampling"):
            if device_cache := self.replica.pipeline.device_cache:
                device_cache.catch_up(self.coordinator.heartbeat)
            drawn = None if progress.env_steps < progress.refill_until else sampler.draw(updates)
        if drawn is None or self._run_updates(drawn):
            progress.skipped_updates = updates.stop - progress.updates
            self.replica.learner.skip_to(progress.skipped_updates)
            if sampler.rescales_inputs:
                self._standardize()

    def _run_updates(self, drawn: Transitions) -> bool:
        """False if a stop left some of them for later."""
        sampler, reporter, coordinator, priorities = self.replica.sampler, self.reporter, self.coordinator, []
        loop = self.replica.update_loop
        batches = loop.begin_round(drawn, self.progress.updates)
        with contextlib.closing(self.replica.pipeline.chunks(batches)) as chunks:
            asked = time.monotonic()
            for chunk, count in chunks:
                reporter.spent["sampling"] += time.monotonic() - asked
                with reporter.timing("learning"), coordinator.ranks.naming_lost_peers():
                    stop = coordinator.requests.reason() is not None
                    result = loop.run(chunk, count, stop)
                coordinator.heartbeat()
                self.progress.updates += result.updates
                if result.not_finite:
                    coordinator.fail(
                        JobError(
                            f"At update {self.progress.updates:,}, {result.not_finite} is not finite. Look for huge "
                            "observations or rewards, or lower optimizer.learning_rate."
                        )
                    )
                reporter.learned(result)
                priorities.append(result.priorities)
                if result.stop or result.kl_exceeded:
                    break
                asked = time.monotonic()
        whole = result.kl_exceeded or sum(map(len, priorities)) == len(drawn.columns["weight"])
        with reporter.timing("sampling"):
            sampler.learned(np.concatenate(priorities), whole)
        return whole
