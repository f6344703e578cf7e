"""Decides which parts of an update XLA compiles, from the device, the network and the sum."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvd_rl.cluster.devices import Placement
from hvd_rl.learner.allreduce import GradientSum
from hvd_rl.learner.learner import BatchPart, Columns, Learner
from hvd_rl.networks.compiling import compiled, heads_convolve, suits_xla
from hvd_rl.networks.network import Network
from hvd_rl.replay.lookahead import FUTURE_OBSERVATION

_FRAMES = ("observation", "next_observation")


class Execution(NamedTuple):
    """Where and in which form updates run."""

    placement: Placement
    masked: bool = False  # see MaskedUpdate
    eager: bool = False


class XlaPlan(NamedTuple):
    """What is compiled. The rest runs as a graph, where oneDNN computes convolutions."""

    loop: bool = False  # the whole chunk as one program
    gradients: frozenset[int] = frozenset()  # or else these objectives' gradients, each on its own
    small_steps: bool = False  # and the optimizer's step and the stacking of frames, each on its own


def plan_xla(
    learner: Learner,
    execution: Execution,
    gradient_sum: GradientSum,
    part: BatchPart,
    example: Columns,
    on_each_device: Callable[[Sequence[tf.Variable]], bool] = lambda variables: True,
) -> XlaPlan:
    """Returns a plan that uses XLA for all that it speeds up. `example` has the samples of a batch's `part`.

    XLA reads only the variables of its own device, so a gradient needs them `on_each_device`.
    """
    placement = execution.placement
    if execution.eager or placement.on_tpu:  # a TPU compiles each update as a whole by itself
        return XlaPlan()
    if not placement.on_gpu and (learner.settings.has_user_loss or heads_convolve(learner.network)):
        return XlaPlan(small_steps=True)
    probes = [_Probe(learner, index, part) for index in range(len(learner.objectives))]
    if not all(suits_xla(learner.network, placement.device, probe.gradient, [example]) for probe in probes):
        return XlaPlan(small_steps=True)
    if gradient_sum.fits_in_xla and _after_update_suits_xla(learner, placement.device):
        return XlaPlan(loop=True)
    gradients = set()
    for index, probe in enumerate(probes):
        variables = compiled(probe.gradient, xla=True).get_concrete_function(example).variables
        if on_each_device(variables) and not probe.sums_over_batch:
            gradients.add(index)
    return XlaPlan(gradients=frozenset(gradients), small_steps=True)


def _after_update_suits_xla(learner: Learner, device: str) -> bool:
    if not learner.has_after_update:
        return True
    return suits_xla(learner.network, device, learner.after_update, [learner.job_updates()])


def with_stacked_frames(network: Network, columns: Columns, *, xla: bool = False) -> Columns:
    """Returns the columns with observations as the network takes them.

    XLA is worth a call of its own, since TensorFlow's transpose takes seven times as long over bytes.
    """

    def stack(frames: tuple[tf.Tensor, ...]) -> tf.Tensor:
        return network.task.observation.join_frames(frames, library=tf)

    def stack_each_step(frames: tuple[tf.Tensor, ...]) -> tf.Tensor:
        steps = frames[0].shape[1]
        stacks = stack(tuple(tf.reshape(leaf, [-1, *leaf.shape[2:]]) for leaf in frames))
        return tf.nest.map_structure(lambda leaf: tf.reshape(leaf, [-1, steps, *leaf.shape[1:]]), stacks)

    run_stack = compiled(stack, xla=True) if xla else stack
    stacked = {name: run_stack(columns[name]) for name in _FRAMES if name in columns}
    if FUTURE_OBSERVATION in columns:
        run_stack = compiled(stack_each_step, xla=True) if xla else stack_each_step
        stacked[FUTURE_OBSERVATION] = run_stack(columns[FUTURE_OBSERVATION])
    return columns | stacked


class _Probe:
    """An objective's gradient, to be traced and never run. It notes sums over the batch, and makes none."""

    def __init__(self, learner: Learner, index: int, part: BatchPart) -> None:
        self._learner, self._index = learner, index
        self._part = dataclasses.replace(part, total=tf.identity) if part.total else part
        self.sums_over_batch = False

    def gradient(self, columns: Columns) -> list[tf.Tensor]:
        columns = with_stacked_frames(self._learner.network, columns)
        result = self._learner.gradient(self._index, columns, self._part)
        self.sums_over_batch = bool(result.batch_sums)
        return [*result.gradients, *result.metrics, result.priorities]
