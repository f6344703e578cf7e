"""One update on one replica. `Update._step` is the place to start.

For each of the agent's objectives:

1. `_before_sum` computes the gradient of this replica's part of the batch, with `Learner.gradient`.
2. A `GradientSum`, of one of the kinds that `allreduce.py` lists, adds it up over all replicas. The samples' weights
   already hold the 1 / batch size.
3. `_after_sum` clips that sum, in `_clip_and_apply`, and the optimizer takes its step.

Then the target network follows, if it is due, and the agent's `after_update`. Steps 1 and 3 are functions of their own
so that XLA can compile them where it cannot compile the sum.

An objective may not be due, and a chunk may have halted. `BranchingUpdate` then leaves the work out, and
`MaskedUpdate` does it and reverts it.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.learner.allreduce import GradientSum
from hvd_rl.learner.learner import BatchPart, Columns, Learner
from hvd_rl.learner.norms import order_free_norm
from hvd_rl.learner.optimizers import Optimizer
from hvd_rl.learner.stats import ChunkRequest, LoopState, UpdateStats
from hvd_rl.learner.xla_plan import XlaPlan, with_stacked_frames
from hvd_rl.networks.compiling import compiled, has_long_backward_pass

# (a batch, the state before it, the packed ChunkRequest) -> the state after it
UpdateFunction = Callable[[Columns, LoopState, tf.Tensor], LoopState]
Variables = Sequence[keras.Variable | tf.Variable]
Result = TypeVar("Result")


def _clip_and_apply(
    optimizer: Optimizer, gradients: list[tf.Tensor], max_norm: float | None, *, kernels_may_differ: bool
) -> tf.Tensor:
    """Clips the whole batch's gradient by its global norm, and takes the optimizer's step. Returns the unclipped norm.

    It has to come after the sum. Clipping each replica's part would make the update depend on their number.
    With a sharded optimizer (`sharding.py`), a rank has only its rows of a large gradient, so both the norm and the
    step exchange data with the host's other ranks. Where the replicas' `kernels_may_differ`, the norm has to be one
    that they all round alike, or their weights would drift apart.
    """
    norm = tf.sqrt(tf.add_n(optimizer.squared_norms(gradients)))
    if max_norm and kernels_may_differ:
        norm = tf.where(tf.math.is_finite(norm), order_free_norm(gradients), norm)
    if max_norm:
        gradients = [gradient * (max_norm / tf.maximum(norm, max_norm)) for gradient in gradients]
    optimizer.apply(gradients)
    return norm


class Update(abc.ABC):
    """An UpdateFunction. Methods that take an `index` concern that one of the agent's objectives."""

    def __init__(
        self,
        learner: Learner,
        gradient_sum: GradientSum,
        part: BatchPart,
        plan: XlaPlan,
        *,
        finishes_updates: bool = True,
    ) -> None:
        """Unless it `finishes_updates`, the caller moves the target network and calls `after_update`."""
        self._learner = learner
        self._gradient_sum = gradient_sum
        self._part = part
        self._plan = plan
        self._with_target = finishes_updates and learner.target_network.exists
        self._with_after_update = finishes_updates and learner.has_after_update

    @abc.abstractmethod
    def __call__(self, columns: Columns, state: LoopState, request: tf.Tensor) -> LoopState: ...

    def _step(self, index: int, columns: Columns, state: LoopState, request: tf.Tensor) -> LoopState:
        """Computes one objective's gradient, sums it over the replicas, and applies it."""
        before_sum = _under_xla_if(index in self._plan.gradients, functools.partial(self._before_sum, index))
        after_sum = _under_xla_if(self._plan.small_steps, functools.partial(self._after_sum, index))
        with self._only_if(lambda: self._due(index, state), self._learner.moving_weights):
            buckets, priorities = before_sum(columns, request)
        summed_buckets = self._gradient_sum.sum(buckets)
        return after_sum(summed_buckets, priorities, state, request)

    def _before_sum(
        self, index: int, columns: Columns, request: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns this replica's gradient and statistics, packed for the sum, and its priorities."""
        learner = self._learner
        gradient_sum = self._gradient_sum
        stack_under_xla = self._plan.small_steps and index not in self._plan.gradients
        columns = with_stacked_frames(learner.network, columns, xla=stack_under_xla)
        result = learner.gradient(index, columns, self._part)
        # Each replica has its own flag, so that the error can name it.
        not_finite = tf.cast(~result.is_finite, tf.float32) * tf.one_hot(
            gradient_sum.index, gradient_sum.replicas
        )
        with tf.control_dependencies(result.batch_sums[-1:]):  # one collective at a time
            stop = ChunkRequest.unpack(request).stop
            stats = UpdateStats.of_replica(stop, not_finite, result.metrics).pack()
        largest_first = self._may_send_early() and not result.batch_sums
        buckets = gradient_sum.pack(
            result.gradients, stats, learner.optimizers[index], largest_first=largest_first
        )
        return buckets, result.priorities

    def _after_sum(
        self,
        index: int,
        buckets: list[tf.Tensor],
        priorities: tf.Tensor,
        state: LoopState,
        request: tf.Tensor,
    ) -> LoopState:
        """Applies the summed gradient, and returns the state with this step's priorities and statistics."""
        learner = self._learner
        objective = learner.objectives[index]
        optimizer = learner.optimizers[index]
        due = self._due(index, state)
        gradients, summed_stats = self._gradient_sum.unpack(buckets, optimizer)
        with self._only_if(lambda: due, [*objective.weights, *optimizer.variables]):
            norm = _clip_and_apply(
                optimizer,
                gradients,
                objective.optimizer.max_gradient_norm,
                kernels_may_differ=self._gradient_sum.kernels_may_differ,
            )
        if index == 0:
            state = _with_priorities(state, priorities, ChunkRequest.unpack(request))
        stats = UpdateStats.unpack(summed_stats)
        kl_exceeded = tf.cast(learner.kl_exceeded(index, stats.metrics), tf.float32)
        # These are added to the chunk's totals, so -1 counts this update off.
        stats = stats._replace(updates_remaining=-1.0, kl_exceeded=kl_exceeded, gradient_norm=norm)
        totals = list(state.stats)
        # An objective with a period stands for that many updates, so that its metrics' means are right.
        totals[index] += tf.where(due, stats.pack() * objective.period, 0.0)
        return self._after_objective(index, state._replace(stats=tuple(totals)))

    def _after_objective(self, index: int, state: LoopState) -> LoopState:
        return self._finish(state) if index == len(self._learner.objectives) - 1 else state

    def _finish(self, state: LoopState) -> LoopState:
        """Ends the update, and returns a state that says whether another follows."""
        remaining = UpdateStats.unpack(state.stats[0]).updates_remaining
        halts = UpdateStats.unpack(tf.add_n(state.stats)).halts()
        return state._replace(running=tf.where((remaining > 0) & ~halts, state.running, 0.0))

    def _after_update(self) -> None:
        self._learner.after_update(self._learner.job_updates())

    def _due(self, index: int, state: LoopState) -> tf.Tensor:
        return (state.running > 0) & self._learner.objective_due(index)

    @abc.abstractmethod
    def _only_if(
        self, condition: Callable[[], tf.Tensor], variables: Variables
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context whose changes to `variables` count only if the condition held at its start."""

    @abc.abstractmethod
    def _may_send_early(self) -> bool:
        """Returns whether the largest gradient should be summed on its own."""


class BranchingUpdate(Update):
    """The form for CPUs. The loop calls it only while the chunk is running."""

    def __call__(self, columns: Columns, state: LoopState, request: tf.Tensor) -> LoopState:
        for index, objective in enumerate(self._learner.objectives):
            step = functools.partial(self._step, index, columns, state, request)
            skip = functools.partial(self._after_objective, index, state)
            state = step() if objective.period == 1 else tf.cond(self._due(index, state), step, skip)
        if self._with_target:
            tf.cond(self._learner.target_due(), self._learner.target_network.update, lambda: None)
        if self._with_after_update:
            self._after_update()
        return state

    def _only_if(
        self, condition: Callable[[], tf.Tensor], variables: Variables
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # a branch has seen to the condition

    def _may_send_early(self) -> bool:
        # With a user's code a lone gradient may be constant, and TensorFlow could optimise its collective away.
        return has_long_backward_pass(self._learner.network) and not self._learner.settings.has_user_loss


class MaskedUpdate(Update):
    """The form without branches.

    It reverts with `tf.where`, because `tf.cond` would make the host wait for the GPU, and because
    `tf.distribute` cannot sum inside a branch.
    """

    def __call__(self, columns: Columns, state: LoopState, request: tf.Tensor) -> LoopState:
        was_running = state.running > 0
        for index in range(len(self._learner.objectives)):
            state = self._step(index, columns, state, request)
        if self._with_after_update:
            # It may change any weight, and saving them all would cost more than a branch.
            tf.cond(was_running, self._after_update, lambda: None)
        return state

    def _finish(self, state: LoopState) -> LoopState:
        if self._with_target:
            target = self._learner.target_network
            with self._only_if(lambda: (state.running > 0) & self._learner.target_due(), target.variables()):
                target.update()
        return super()._finish(state)

    @contextlib.contextmanager
    def _only_if(self, condition: Callable[[], tf.Tensor], variables: Variables) -> Iterator[None]:
        before = [tf.identity(variable) for variable in variables]
        keep = condition() if variables else None
        yield
        for variable, old in zip(variables, before, strict=True):
            variable.assign(tf.where(keep, variable, old))

    def _may_send_early(self) -> bool:
        return False  # on a GPU, XLA delivers all gradients at once


def _under_xla_if(condition: bool, function: Callable[..., Result]) -> Callable[..., Result]:
    return compiled(function, xla=True) if condition else function


def _with_priorities(state: LoopState, priorities: tf.Tensor, request: ChunkRequest) -> LoopState:
    """Writes the current update's row. It is found with floats, which a GPU keeps in its own memory."""
    current = request.count - UpdateStats.unpack(state.stats[0]).updates_remaining
    is_current = current == np.arange(state.priorities.shape[0], dtype=np.float32)
    return state._replace(priorities=tf.where(is_current[:, None], priorities, state.priorities))
