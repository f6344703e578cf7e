"""The compiled loop that runs a chunk of updates in one call."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from hvd_rl.learner.allreduce import GradientSum
from hvd_rl.learner.learner import Columns, Learner
from hvd_rl.learner.stats import ChunkRequest, ChunkResult, LoopState, UpdateStats, unpack_result
from hvd_rl.learner.update import UpdateFunction
from hvd_rl.learner.xla_plan import Execution, XlaPlan
from hvd_rl.networks.compiling import compiled
from hvd_rl.replay.buffer import Transitions

Chunk = dict[str, Any]  # nested tensors of [updates, samples, ...]


class ChunkRunner(Protocol):
    """What the trainer's rounds need: an UpdateLoop, or something that wraps one."""

    samples: range  # this rank's places in each batch that it learns from

    def begin_round(self, drawn: Transitions, updates_done: int) -> Transitions:
        """Returns the batches to feed to `run`, given those that were drawn for the round."""

    def run(self, chunk: Chunk, count: int, stop: bool) -> ChunkResult:
        """Makes up to `count` updates. Every rank calls it with the same count, and any may ask to stop."""


class UpdateLoop:
    """A ChunkRunner that compiles at its first chunk. All later ones have that chunk's shape."""

    def __init__(
        self,
        learner: Learner,
        execution: Execution,
        gradient_sum: GradientSum,
        samples: range,
        make_update: Callable[[Columns], tuple[UpdateFunction, XlaPlan]],
    ) -> None:
        """`make_update` is given one batch as an example."""
        self._learner = learner
        self._execution = execution
        self._gradient_sum = gradient_sum
        self.samples = samples
        self._make_update = make_update
        self._program: Callable[..., tf.Tensor] | None = None

    def begin_round(self, drawn: Transitions, updates_done: int) -> Transitions:
        return drawn

    def run(self, chunk: Chunk, count: int, stop: bool) -> ChunkResult:
        with tf.device(self._execution.placement.device):
            # Outside a graph, comparing with a tensor would ask the GPU at every update.
            count_input = count if self._execution.eager else tf.constant(count)
            request = ChunkRequest(count, stop).pack()
        if self._program is None:
            self._program = self._compile(chunk, count_input, request)
        flat = self._program(chunk, count_input, request).numpy()
        stats, priorities = unpack_result(flat, len(self._learner.objectives), chunk["weight"].shape)
        updates_done = count - int(stats[0].updates_remaining)
        return ChunkResult(
            updates=updates_done,
            metrics=self._named_metrics(stats),
            priorities=priorities[:updates_done],
            stop=any(of_objective.stop for of_objective in stats),
            kl_exceeded=any(of_objective.kl_exceeded for of_objective in stats),
            not_finite=self._what_is_not_finite(stats),
            allreduce_seconds=self._gradient_sum.seconds_spent(updates_done),
        )

    def _compile(self, chunk: Chunk, count: int | tf.Tensor, request: tf.Tensor) -> Callable[..., tf.Tensor]:
        self._update, self._plan = self._make_update(_batch_at(chunk, 0))
        if self._execution.eager:
            return self.loop
        return compiled(self.loop, xla=self._plan.loop).get_concrete_function(chunk, count, request)

    def loop(self, chunk: Chunk, count: int | tf.Tensor, request: tf.Tensor) -> tf.Tensor:
        """Runs the chunk. This is the program that is compiled, and it returns one tensor so a GPU is asked once."""
        shape = chunk["weight"].shape

        def update(place: tf.Tensor, state: LoopState) -> tuple[tf.Tensor, LoopState]:
            return place + 1, self._update(_batch_at(chunk, place), state, request)

        def goes_on(place: tf.Tensor, state: LoopState) -> tf.Tensor:
            if not self._execution.masked:
                return state.running > 0
            # XLA asks a GPU after every turn, unless the number of turns is a constant.
            turns = shape[0] if self._plan.loop else count
            return place < turns

        stats = UpdateStats.before_chunk(
            ChunkRequest.unpack(request).count, self._gradient_sum.replicas
        ).pack()
        start = LoopState(tf.constant(1.0), (stats,) * len(self._learner.objectives), tf.zeros(shape))
        # With parallel iterations, two allreduces of one name would be in flight.
        _, state = tf.while_loop(goes_on, update, (0, start), parallel_iterations=1)
        return state.pack_result()

    def _named_metrics(self, stats: list[UpdateStats]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for index, objective in enumerate(self._learner.objectives):
            prefix = f"{objective.name}_" if objective.name else ""
            names = self._learner.metric_names.get(index, [])  # an eager objective may not have run yet
            values = dict(zip(names, stats[index].metrics.tolist(), strict=False))
            values["gradient_norm"] = float(stats[index].gradient_norm)
            metrics |= {prefix + name: value for name, value in values.items()}
        return metrics

    def _what_is_not_finite(self, stats: list[UpdateStats]) -> str | None:
        replicas = np.flatnonzero(sum(of_objective.loss_not_finite for of_objective in stats))
        if len(replicas) and self._gradient_sum.replicas > 1:
            member = "replica" if self._execution.placement.replicas else "rank"
            return f"the loss on {member} {' and '.join(map(str, replicas))}"
        if len(replicas):
            return "the loss"
        if not all(np.isfinite(of_objective.gradient_norm) for of_objective in stats):
            return "the gradient"
        return None


def _batch_at(chunk: Chunk, place: int | tf.Tensor) -> Columns:
    return tf.nest.map_structure(lambda column: column[place], chunk)
