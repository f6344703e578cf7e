"""The learner: an agent's networks and optimizers, and the steps that an update is made of.

It is the same on every device and at every rank count. `update.py` puts the steps together.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.agents.agent import Networks
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.learner.optimizers import MakeOptimizer, Optimizer, optimizer_of
from hvd_rl.learner.target import TargetNetwork
from hvd_rl.networks.batch_parts import Samples
from hvd_rl.networks.compiling import traced
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.training_mode import TrainingMode, running_in
from hvd_rl.networks.user_layers import adapt_layers
from hvd_rl.networks.weights import (
    SavedVariable,
    Weights,
    assign_variables,
    layer_weights,
    read_variables,
    under,
    weights_sha256,
)
from hvd_rl.plugins.checks import own_code, refuse_unowned_weights, reviewed
from hvd_rl.plugins.losses import checked_objectives, loss_layer, named_batch
from hvd_rl.specs.randomness import seeds

Columns = dict[str, Any]  # nested tensors of [samples, ...]


@dataclass(frozen=True)
class BatchPart:
    """The part of each batch that a gradient is computed from."""

    samples: Samples  # its places in the batch
    batch_size: int
    total: Callable[[tf.Tensor], tf.Tensor] | None = None  # sums a tensor over all parts, if there are others
    random_stream: int = 0  # the parts of one batch have the same


class Gradient(NamedTuple):
    """Of one objective, from one part of a batch. The parts' gradients and metrics add up to the batch's."""

    gradients: list[tf.Tensor]  # by weight
    metrics: list[tf.Tensor]  # in the order of `Learner.metric_names`
    priorities: tf.Tensor  # [samples]
    is_finite: tf.Tensor  # whether the loss and the priorities are
    batch_sums: list[tf.Tensor]  # what the loss has asked `BatchPart.total` for, in order


class Learner:
    """Methods that take an `index` concern that one of the agent's objectives."""

    def __init__(
        self,
        network: Network,
        optimizer: OptimizerSettings,
        total_updates: int,
        seed: int = 0,
        make_optimizer: MakeOptimizer = Optimizer,
    ) -> None:
        self.network, self.settings, self._seed = network, network.settings, seed
        self.target_network = TargetNetwork(network)
        self.target = self.target_network.network
        self._loss_layer = loss_layer(network, int(seeds(seed, "loss weights")[0]))
        objectives = network.agent.objectives(network, optimizer)
        self.objectives = checked_objectives(self.settings, objectives, self._loss_layer)
        # Calling the loss changes these, as it does BatchNorm's averages.
        self.moving_weights = list(network.moving_weights)
        if self._loss_layer:
            self.moving_weights += adapt_layers(self._loss_layer)
        # The job may be ahead of the optimizer's count: by updates that other ranks made, and those it skipped.
        self._updates_elsewhere = tf.Variable(0, dtype=tf.int64)
        self._skipped_updates = 0
        self._schedule_offset = tf.Variable(0, dtype=tf.int64)
        undecayed = network.agent.undecayed_weights(network)
        self.optimizers = [
            optimizer_of(objective, undecayed, total_updates, self._schedule_offset, make_optimizer)
            for objective in self.objectives
        ]
        self._updates_done = self.optimizers[0].rule.iterations
        self.metric_names: dict[int, list[str]] = {}  # known once an objective's gradient has been traced

    def review_own_code(self, sharing: Ranks | None) -> list[str]:
        """Returns warnings about the user's network, loss or agent. Every rank calls it before the first update.

        `sharing` has the ranks among whose replicas each batch is split, if it is.
        """
        networks = Networks(self.network, self.target, self.settings)
        self.objectives, warnings = reviewed(self.objectives, networks, self._loss_layer, sharing)
        return warnings

    def gradient(self, index: int, columns: Columns, part: BatchPart) -> Gradient:
        """Differentiates the weighted sum of the samples' losses. Frames in `columns` are already stacked."""
        objective, sample_weight = self.objectives[index], columns["weight"]
        key = self._key(objective.name, part)
        mode = TrainingMode(key, part.samples, part.batch_size, sample_weight, part.total)
        networks = Networks(self.network.in_training(mode), self.target, self.settings)
        batch = named_batch(self.network.agent, columns)
        variables = [weight.value for weight in objective.weights]
        with (
            tf.GradientTape(watch_accessed_variables=bool(own_code(self.settings))) as tape,
            running_in(mode),
        ):
            tape.watch(variables)
            result = objective.loss(networks, batch, key)
            losses, metrics = result.losses, dict(result.metrics)
            if penalties := [penalty for of_layer in mode.penalties.values() for penalty in of_layer]:
                metrics["regularization"] = tf.add_n(penalties)
                losses += metrics["regularization"]
            loss = tf.reduce_sum(sample_weight * losses)
        gradients = self._differentiate(tape, loss, variables)
        sums = {name: tf.reduce_sum(sample_weight * value) for name, value in metrics.items()} | {
            "loss": loss
        }
        self.metric_names[index] = list(sums)
        is_finite = tf.math.is_finite(loss + tf.reduce_sum(result.priorities))
        return Gradient(gradients, list(sums.values()), result.priorities, is_finite, mode.collectives)

    def _key(self, objective: str, part: BatchPart) -> Key:
        # Keys are folded into the lower 32 bits.
        stream = seeds(self._seed, "loss")[0] + (part.random_stream << 32)
        seed = tf.stack([tf.constant(stream, tf.int64), tf.cast(self._updates_done, tf.int64)])
        return Key(seed, part.samples, part.batch_size, objective)

    def _differentiate(
        self, tape: tf.GradientTape, loss: tf.Tensor, variables: list[tf.Variable]
    ) -> list[tf.Tensor]:
        known = {id(weight.value) for weight in self._all_weights().values()}
        unknown = [variable for variable in tape.watched_variables() if id(variable) not in known]
        gradients, gradients_of_unknown = tape.gradient(loss, (variables, unknown))
        refuse_unowned_weights(self.settings, unknown, gradients_of_unknown)
        if all(gradient is None for gradient in gradients):
            raise InputError(
                "agent.loss: the loss does not depend on networks.online, so nothing would learn."
            )
        return [
            tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, variable in zip(gradients, variables, strict=True)
        ]

    def apply(self, index: int, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Clips the whole batch's gradient and takes the optimizer's step. Returns the norm before clipping."""
        norm = tf.sqrt(tf.add_n(self.optimizers[index].squared_norms(gradients)))
        if limit := self.objectives[index].optimizer.max_gradient_norm:
            gradients = [gradient * (limit / tf.maximum(norm, limit)) for gradient in gradients]
        self.optimizers[index].apply(gradients)
        return norm

    def kl_exceeded(self, index: int, metrics: tf.Tensor) -> tf.Tensor:
        """Returns whether the whole batch's metrics show that the policy has passed `agent.max_kl`."""
        names, limit = self.metric_names[index], self.network.agent.max_kl
        return metrics[names.index("kl")] > limit if limit and "kl" in names else tf.constant(False)

    def objective_due(self, index: int) -> tf.Tensor:
        return self._updates_done % self.objectives[index].period == 0

    def target_due(self) -> tf.Tensor:
        return (self._updates_done + self._updates_elsewhere) % self.target_network.period == 0

    @property
    def target_copies(self) -> int:
        return int(self.target_network.updates.numpy())

    @property
    def learning_rate(self) -> float:
        return float(self._learning_rate())

    @functools.cached_property
    def _learning_rate(self) -> Callable[[], tf.Tensor]:
        """It is traced, because an eager schedule takes as long as several updates."""
        return traced(lambda: self.optimizers[0].rule.learning_rate, [], xla=False)

    def skip_to(self, skipped_updates: int) -> None:
        """Makes the learning-rate schedules count the updates that the run has given up."""
        if skipped_updates != self._skipped_updates:
            self._skipped_updates = skipped_updates
            self._schedule_offset.assign(skipped_updates + int(self._updates_elsewhere.numpy()))

    def count_as(self, updates: int) -> None:
        """Sets the job's count of updates, of which this learner may have made only a share."""
        elsewhere = updates - int(self._updates_done.numpy())
        self._updates_elsewhere.assign(elsewhere)
        self._schedule_offset.assign(self._skipped_updates + elsewhere)

    def learned_weights(self) -> list[Any]:
        """Returns the Keras variables that updates change, each once, but for the target network's."""
        weights = [weight for objective in self.objectives for weight in objective.weights]
        optimizer_state = [variable for optimizer in self.optimizers for variable in optimizer.variables]
        return list(
            {id(weight): weight for weight in [*weights, *self.moving_weights, *optimizer_state]}.values()
        )

    def weights_sha256(self) -> str:
        return weights_sha256(self.network.state_dict())

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns what a checkpoint holds of it. All ranks call this together, since each may have a part."""
        return read_variables(self._saved_variables())

    def load_state_dict(self, state: Weights, place: str) -> None:
        refusal = f"{place}: its weights do not fit this network. Has agent.network's code changed?"
        assign_variables(self._saved_variables(), state, refusal)

    @property
    def state_names(self) -> list[str]:
        """The keys of `state_dict`. Asking for them is no collective."""
        return list(self._saved_variables())

    def _saved_variables(self) -> dict[str, SavedVariable]:
        trained = self.network.named_weights | self._loss_weights()
        weight_names = defaultdict(lambda: "weight", {id(weight): name for name, weight in trained.items()})
        variables: dict[str, SavedVariable] = dict(self._all_weights())
        for index, optimizer in enumerate(self.optimizers):
            variables |= under(f"optimizer_{index}", optimizer.saved_variables(weight_names))
        variables["target_copies"] = self.target_network.updates
        return variables

    def _all_weights(self) -> dict[str, keras.Variable]:
        target = under("target", self.target.named_weights) if self.target_network.exists else {}
        return under("online", self.network.named_weights) | target | self._loss_weights()

    def _loss_weights(self) -> dict[str, keras.Variable]:
        return under("loss", layer_weights(self._loss_layer)) if self._loss_layer else {}
