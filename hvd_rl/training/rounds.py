"""The training loop. Every agent, online or offline, runs these same rounds."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from hvd_rl.actors.collector import Collected
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.errors import JobError
from hvd_rl.replay.buffer import Transitions
from hvd_rl.runs.checkpoints.manifests import Progress
from hvd_rl.specs.rows import GREEDY
from hvd_rl.training.acting import ActingBesideLearning
from hvd_rl.training.acting_ranks.learner_side import ActingRanks
from hvd_rl.training.reporting import Reporter
from hvd_rl.training.schedule import Schedule
from hvd_rl.training.state import TrainerState

_UPDATES_UNTIL_GREEDY = 500


@dataclasses.dataclass
class Rounds:
    schedule: Schedule
    progress: Progress
    state: TrainerState
    acting: ActingBesideLearning | ActingRanks
    reporter: Reporter
    coordinator: Coordinator

    def __iter__(self) -> Iterator[int]:
        """Runs a round, and yields its number of env steps while nothing runs. A stop raises StoppedError."""
        units = self.state.units
        buffer = self.state.sampler.buffer
        units.forget_copies()
        if not (self.progress.updates or self.progress.env_steps):
            units.note_recurrent_rewards(buffer.arrays)  # those of a dataset
        while not self.schedule.finished(self.progress):
            steps = self.schedule.next_steps(self.progress)
            updates = self.schedule.next_updates(self.progress)
            units.before_round(buffer, self.progress.updates, will_learn=bool(updates))
            opponent = self.state.snapshot_pool.opponent_in(steps)
            self.acting.start_round(steps, opponent, ignores_observations=units.lacks_statistics())
            self._learn(updates)
            if collected := self.acting.finish_round():
                self._add_to_buffer(collected)
                self.progress.env_steps = steps.stop
            yield len(steps)

    def _add_to_buffer(self, collected: Collected) -> None:
        state = self.state
        with self.reporter.timing("sampling"):
            env_ids, rows, episodes = collected
            if GREEDY in rows and self._policy_is_untrained():
                rows[GREEDY] = np.zeros_like(rows[GREEDY])
            state.sampler.add(env_ids - state.env_ids.start, rows)
            state.observe(env_ids, rows, self.progress.updates)
        self.reporter.collected(episodes)

    def _policy_is_untrained(self) -> bool:
        """An untrained network's best actions are as good as random, so an n-step return has to end before them too."""
        is_warm_start = self.state.learner.network.settings.initial_weights is not None
        return self.progress.updates < _UPDATES_UNTIL_GREEDY and not is_warm_start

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
        metric_sums: Counter[str] = Counter()
        round_is_over = drawn is None or self._run_updates(drawn, metric_sums)
        if round_is_over:  # the updates that have not run by now never will
            progress.skipped_updates = updates.stop - progress.updates
            self.state.learner.skip_to(progress.skipped_updates)
            means = {name: total / len(updates) for name, total in metric_sums.items()}
            self.state.units.after_round(sampler.buffer, updates, means)

    def _run_updates(self, drawn: Transitions, metric_sums: Counter[str]) -> bool:
        """Runs the drawn updates, a chunk at a time, and adds their metrics to `metric_sums`.

        Returns False if a stop left some of them for later.
        """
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
                metric_sums.update(result.metrics)
                priorities.append(result.priorities)
                if result.stop or result.kl_exceeded:
                    break
                asked_at = time.monotonic()
        ran_all = sum(map(len, priorities)) == len(drawn.columns["weight"])
        round_is_over = ran_all or result.kl_exceeded
        with reporter.timing("sampling"):
            self.state.sampler.update_priorities(np.concatenate(priorities), round_is_over)
        return round_is_over
