"""Periodic averaging, or local SGD: each rank learns alone from whole batches, and then all take the mean.

A round is drawn as for the exact allreduce. On N ranks, a rank's parts of N consecutive batches make one batch of
its own, so it takes every Nth update, and no sampler knows the difference. A period never outlasts its round, so
whatever acts, evaluates or is saved has the same weights on all ranks.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.learner.allreduce import NoSum
from hvd_rl.learner.learner import BatchPart, Learner
from hvd_rl.learner.stats import ChunkResult
from hvd_rl.learner.strategy import Strategy
from hvd_rl.learner.update_loop import Chunk, ChunkRunner
from hvd_rl.learner.xla_plan import Execution
from hvd_rl.networks.compiling import traced
from hvd_rl.replay.buffer import Transitions

_FAULTS = (None, "the gradient", "the loss")  # what a lone learner may find not finite, the most telling last


class LocalSgdStrategy(Strategy):
    """Within a period each rank is a lone replica, which leaves stopping and what follows an update to `LocalSgd`."""

    def __init__(self, execution: Execution, ranks: Ranks, sync_period: int, round_updates: int) -> None:
        super().__init__(execution, NoSum())
        self._ranks = ranks
        self._weight_sum = Allreduce(ranks, execution.placement)
        rank_updates = math.ceil(round_updates / ranks.size)
        periods = math.ceil(rank_updates / max(sync_period // ranks.size, 1))
        self._period = math.ceil(rank_updates / periods)  # so that a round's periods are equally long
        self.description = (
            f"averaging the weights every {self._period * ranks.size:,} updates, {self._period:,} on each rank: "
            f"{self._weight_sum.description}"
        )

    def chunk_period(self, round_updates: int) -> int:
        return self._period

    def update_loop(self, learner: Learner, samples: range, batch_size: int) -> ChunkRunner:
        size = len(samples) * self._ranks.size
        part = BatchPart(range(size), size, random_stream=self._ranks.rank)
        loop = self._loop(learner, part, finishes_updates=False)
        device = self._execution.placement.device
        return LocalSgd(learner, loop, self._ranks, self._weight_sum, self._period, device)


class _PeriodTotals(NamedTuple):
    """What the ranks add up at the end of a period."""

    share: float  # of the job's data
    updates: float
    stop: float
    kl_exceeded: float
    faults: np.ndarray  # by rank, a place in _FAULTS

    def pack(self) -> list[float]:
        return [self.share, self.updates, self.stop, self.kl_exceeded, *self.faults]

    @classmethod
    def unpack(cls, flat: np.ndarray) -> "_PeriodTotals":
        return cls(flat[0], flat[1], flat[2], flat[3], flat[4:])

    def what_is_not_finite(self) -> str | None:
        worst = int(self.faults.max())
        ranks = " and ".join(map(str, np.flatnonzero(self.faults == worst)))
        return f"{_FAULTS[worst]} on rank {ranks}" if worst else None


class LocalSgd:
    """A ChunkRunner that wraps a lone learner's, and averages the ranks after each `period` of its updates."""

    def __init__(
        self,
        learner: Learner,
        loop: ChunkRunner,
        ranks: Ranks,
        allreduce: Allreduce,
        period: int,
        device: str,
    ) -> None:
        self._learner = learner
        self._loop = loop
        self._ranks = ranks
        self._allreduce = allreduce
        self._period = period
        self._device = device
        self.samples = loop.samples
        self._average: Callable[..., tf.Tensor] | None = None
        self._update_target: Callable[..., None] | None = None
        self._after_update: Callable[..., None] | None = None
        # The current round, from the current period on.
        self._shares = np.zeros(0)  # this rank's share of the job's data, in each of its batches
        self._updates_done = 0  # by the job
        self._updates_left = 0
        # The current period.
        self._asked_in_period = 0
        self._results: list[ChunkResult] = []

    def begin_round(self, drawn: Transitions, updates_done: int) -> Transitions:
        """Merges each N drawn batches into one. If the round does not fill the last, its rest has weight 0."""
        drawn_updates, drawn_samples = drawn.columns["weight"].shape
        rank_updates = math.ceil(drawn_updates / self._ranks.size)
        order = np.arange(rank_updates * self._ranks.size)

        def merged(column: np.ndarray) -> np.ndarray:
            return column[np.minimum(order, drawn_updates - 1)].reshape(rank_updates, -1, *column.shape[2:])

        batches = Transitions(*({name: merged(column) for name, column in part.items()} for part in drawn))
        is_real = np.repeat(order < drawn_updates, drawn_samples).reshape(rank_updates, -1)
        weight = batches.columns["weight"] * is_real
        # A rank's weights add up to its share of the job's data. That counts in the mean, and not in its gradient.
        self._shares = weight.sum(1)
        batches.columns["weight"] = weight / np.where(self._shares > 0, self._shares, 1)[:, None]
        self._updates_done = updates_done
        self._updates_left = drawn_updates
        self._asked_in_period = 0
        self._results = []
        return batches

    def run(self, chunk: Chunk, count: int, stop: bool) -> ChunkResult:
        """Reports no updates until the weights are next averaged. A rank that has to halt goes ahead to there."""
        result = self._loop.run(chunk, count, stop=False)
        self._results.append(result)
        self._asked_in_period += count
        period_is_over = self._asked_in_period >= min(self._period, len(self._shares))
        if period_is_over or result.kl_exceeded or result.not_finite:
            return self._end_period(stop)
        return ChunkResult(0, {}, self._as_drawn(result.priorities)[:0])

    def _end_period(self, stop: bool) -> ChunkResult:
        """Averages the ranks, and returns what the job did in this period."""
        began = time.perf_counter()
        results = self._results
        shares = self._shares[: self._period]
        planned = min(self._updates_left, len(shares) * self._ranks.size)
        rank_updates = sum(result.updates for result in results)
        metric_sums: Counter[str] = Counter()
        for result in results:
            metric_sums.update(result.metrics)
        faults = np.zeros(self._ranks.size)
        faults[self._ranks.rank] = _FAULTS.index(results[-1].not_finite)
        rank_totals = _PeriodTotals(
            share=float(shares.sum()) / planned,
            updates=rank_updates,
            stop=stop,
            kl_exceeded=results[-1].kl_exceeded,
            faults=faults,
        )
        means, totals = self._exchange([total / rank_updates for total in metric_sums.values()], rank_totals)
        halted = totals.kl_exceeded or totals.faults.any()
        updates = min(int(totals.updates), planned) if halted else planned
        if totals.kl_exceeded:
            self._agree_on_counters()
        self._count(updates)
        self._shares = self._shares[self._period :]
        self._updates_left -= planned
        self._asked_in_period = 0
        self._results = []
        return ChunkResult(
            updates=updates,
            metrics={name: float(mean) * updates for name, mean in zip(metric_sums, means, strict=True)},
            priorities=self._as_drawn(np.concatenate([result.priorities for result in results]))[:updates],
            stop=bool(totals.stop),
            kl_exceeded=bool(totals.kl_exceeded),
            not_finite=totals.what_is_not_finite(),
            allreduce_seconds=time.perf_counter() - began,
        )

    def _as_drawn(self, priorities: np.ndarray) -> np.ndarray:
        """Splits the rows of merged batches into those of the batches that were drawn."""
        return priorities.reshape(-1, priorities.shape[1] // self._ranks.size)

    def _exchange(self, means: list[float], totals: _PeriodTotals) -> tuple[np.ndarray, _PeriodTotals]:
        """Averages the learned variables and `means` by each rank's share, and sums `totals`, in one allreduce."""
        variables = [variable for variable in self._learned_variables() if variable.dtype.is_floating]
        sizes = [variable.shape.num_elements() for variable in variables]
        totals_size = len(totals.pack())

        def average(report: tf.Tensor) -> tf.Tensor:
            rank_means, rank_totals = tf.split(report, [len(means), -1])
            flat = [tf.reshape(tf.cast(variable, tf.float32), [-1]) for variable in variables]
            share = _PeriodTotals.unpack(rank_totals).share
            # A rank with no data yet has learned from padding alone, and may hold NaNs.
            weighted = tf.math.multiply_no_nan(tf.concat([*flat, rank_means], 0), share)
            summed = self._allreduce(tf.concat([weighted, rank_totals], 0))
            weighted_sums, job_totals = tf.split(summed, [-1, totals_size])
            job_share = _PeriodTotals.unpack(job_totals).share
            *averages, job_means = tf.split(weighted_sums / job_share, [*sizes, len(means)])
            for variable, values in zip(variables, averages, strict=True):
                variable.assign(tf.cast(tf.reshape(values, variable.shape), variable.dtype))
            return tf.concat([job_means, job_totals], 0)

        with tf.device(self._device):
            report = tf.constant(np.array([*means, *totals.pack()], np.float32))
            if self._average is None:
                self._average = traced(average, [report], xla=False)
            job_means, job_totals = np.split(self._average(report).numpy(), [len(means)])
        return job_means, _PeriodTotals.unpack(job_totals)

    def _agree_on_counters(self) -> None:
        """Gives all ranks the highest counts of steps, since those that halted early have taken fewer."""
        counters = [variable for variable in self._learned_variables() if not variable.dtype.is_floating]
        by_rank = self._ranks.gather([counter.numpy().tolist() for counter in counters])
        for counter, values in zip(counters, zip(*by_rank, strict=True), strict=True):
            counter.assign(np.max(values, 0))

    def _count(self, updates: int) -> None:
        """Counts the job's updates, and moves the target network as often as fell due among them."""
        target = self._learner.target_network
        before = self._updates_done
        self._updates_done += updates
        self._learner.count_as(self._updates_done)
        due = self._updates_done // target.period - before // target.period
        if target.exists and due:
            with tf.device(self._device):
                times = tf.constant(due, tf.int64)
                if self._update_target is None:
                    self._update_target = traced(target.update, [times], xla=False)
                self._update_target(times)
        if self._learner.has_after_update:
            self._call_after_updates(updates)

    def _call_after_updates(self, updates: int) -> None:
        """Calls the agent's `after_update` for each of the period's updates, now that the ranks' weights are equal."""
        with tf.device(self._device):
            last = self._learner.job_updates()
            if self._after_update is None:
                self._after_update = traced(self._learner.after_update, [last], xla=False)
            for earlier in reversed(range(updates)):
                self._after_update(last - earlier)

    def _learned_variables(self) -> list[tf.Variable]:
        return [weight.value for weight in self._learner.learned_weights()]
