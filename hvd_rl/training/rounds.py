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
    state: TrainerState
    acting: Acting
    reporter: Reporter
    coordinator: Coordinator

    def __iter__(self) -> Iterator[int]:
        """Runs a round, and yields its number of env steps while nothing runs. A stop raises StoppedError."""
        if not (self.progress.updates or self.progress.env_steps):
            self._note_rewards(self.state.sampler.buffer.arrays)  # those of a dataset
        while not self.schedule.finished(self.progress):
            steps = self.schedule.next_steps(self.progress)
            updates = self.schedule.next_updates(self.progress)
            if updates and self.progress.updates == 0 and not self.state.sampler.rescales_inputs:
                self._standardize_inputs()
            collecting = self._act_and_learn(steps, updates)
            with self.reporter.timing("waiting"):
                collected = self.coordinator.wait(collecting, supervised=False)
            if collected:
                self._add_to_buffer(collected)
                self.progress.env_steps = steps.stop
            yield len(steps)

    def _act_and_learn(self, steps: range, updates: range) -> Future[Collector | None]:
        """Runs the updates, and has the actors take the steps with the weights as they were before those."""

        def collect() -> Collector | None:
            with self.reporter.timing("acting"):
                return self.acting.collect(steps) if steps else None

        if steps:
            self.acting.refresh()
        if self.acting.takes_turns:
            self._learn(updates)
            return self.coordinator.start(collect)
        collecting = self.coordinator.start(collect)
        self._learn(updates)
        return collecting

    def _add_to_buffer(self, collected: Collector) -> None:
        state = self.state
        with self.reporter.timing("sampling"):
            env_ids, rows = collected.rows()
            state.sampler.add(env_ids - self.acting.envs.ids.start, rows)
            if state.reward_normalizer:
                state.reward_normalizer.observe(env_ids, rows)
            self._note_rewards(rows)
        self.reporter.collected(collected.episodes)
        if self.progress.updates == 0 or state.sampler.rescales_inputs:
            state.observation_statistics.observe(rows)

    def _note_rewards(self, rows: Rows) -> None:
        """A recurrent network keeps the statistics of the rewards that it is told."""
        if recurrent := self.state.learner.network.recurrent:
            recurrent.note_rewards(rows, self.coordinator.ranks)

    def _standardize_inputs(self) -> None:
        """A warm start keeps the statistics that its weights were trained with."""
        learner = self.state.learner
        if learner.network.settings.initial_weights is None:
            self.state.observation_statistics.apply(learner.network, learner.target)

    def _learn(self, updates: range) -> None:
        if not updates:
            return
        progress = self.progress
        sampler = self.state.sampler
        with self.reporter.timing("sampling"):
            if device_cache := self.state.pipeline.device_cache:
                device_cache.catch_up(self.coordinator.heartbeat)
            is_refilling = progress.env_steps < progress.refill_until
            drawn = None if is_refilling else sampler.draw(updates)
        round_is_over = drawn is None or self._run_updates(drawn)
        if round_is_over:  # the updates that have not run by now never will
            progress.skipped_updates = updates.stop - progress.updates
            self.state.learner.skip_to(progress.skipped_updates)
            if sampler.rescales_inputs:
                self._standardize_inputs()

    def _run_updates(self, drawn: Transitions) -> bool:
        """Runs the drawn updates, a chunk at a time. Returns False if a stop left some of them for later."""
        reporter = self.reporter
        coordinator = self.coordinator
        loop = self.state.update_loop
        priorities = []
        batches = loop.begin_round(drawn, self.progress.updates)
        with contextlib.closing(self.state.pipeline.chunks(batches)) as chunks:
            asked_at = time.monotonic()
            for chunk, count in chunks:
                reporter.spent["sampling"] += time.monotonic() - asked_at
                with reporter.timing("learning"), coordinator.ranks.naming_lost_peers():
                    result = loop.run(chunk, count, stop=coordinator.requests.reason() is not None)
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
                asked_at = time.monotonic()
        ran_all = sum(map(len, priorities)) == len(drawn.columns["weight"])
        round_is_over = ran_all or result.kl_exceeded
        with reporter.timing("sampling"):
            self.state.sampler.update_priorities(np.concatenate(priorities), round_is_over)
        return round_is_over
