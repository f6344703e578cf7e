"""The learner: an agent's networks and optimizers, and the steps that an update is made of.

It is the same on every device and at every rank count. `update.py` puts the steps together.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.agents.agent import Agent, Loss, Networks, Objective
from hvd_rl.agents.sequence_loss import over_sequences
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.learner.optimizers import FirstMoments, MakeOptimizer, Optimizer, optimizer_of
from hvd_rl.learner.target import TargetNetwork
from hvd_rl.networks.agent_protocol import named_batch
from hvd_rl.networks.batch_parts import Samples
from hvd_rl.networks.compiling import traced
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key, PortableKey
from hvd_rl.networks.training_mode import SumOverReplicas, TrainingMode, running_in
from hvd_rl.networks.user_layers import moving_weights
from hvd_rl.networks.weights import (
    SavedVariable,
    Weights,
    assign_variables,
    layer_weights,
    read_variables,
    under,
    weights_sha256,
)
from hvd_rl.plugins import user_code_keys
from hvd_rl.plugins.checks import review
from hvd_rl.plugins.loose_weights import LooseWeightCheck
from hvd_rl.plugins.losses import build_loss_layer, with_user_losses
from hvd_rl.specs.randomness import seeds
from hvd_rl.user_code import describe_exception

Columns = dict[str, Any]  # nested tensors of [samples, ...]


@dataclass(frozen=True)
class BatchPart:
    """The part of each batch that a gradient is computed from."""

    samples: Samples  # its places in the batch
    batch_size: int
    total: SumOverReplicas | None = None  # sums a tensor over all parts, if there are others
    random_stream: int = 0  # the parts of one batch have the same


class Gradient(NamedTuple):
    """One objective's gradient from one part of a batch. The parts' gradients and metrics add up to the batch's."""

    gradients: list[tf.Tensor]  # by weight
    metrics: list[tf.Tensor]  # in the order of `Learner.metric_names`
    priorities: tf.Tensor  # [samples]
    is_finite: tf.Tensor  # whether the loss and the priorities are
    batch_sums: list[tf.Tensor]  # what the loss has asked `BatchPart.total` for, in order


class Learner:
    """Owns all that updates change. Methods that take an `index` concern that one of the agent's objectives."""

    def __init__(
        self,
        network: Network,
        optimizer: OptimizerSettings,
        total_updates: int,
        seed: int = 0,
        make_optimizer: MakeOptimizer = Optimizer,
    ) -> None:
        assert isinstance(network.agent, Agent)
        self._agent = network.agent
        self.network = network
        self.settings = network.settings
        self._seed = seed
        self._total_updates = total_updates
        self.target_network = TargetNetwork(network)
        self.target = self.target_network.network
        self._loss_layer = build_loss_layer(self._agent, network, int(seeds(seed, "loss weights")[0]))
        self.objectives = self._build_objectives(optimizer)
        # Calling the loss changes these, as it does BatchNorm's averages.
        self.moving_weights = list(network.moving_weights)
        if self._loss_layer:
            self.moving_weights += moving_weights(self._loss_layer)
        self._loose_weights = LooseWeightCheck(self.settings, self._all_weights().values())
        # The job may be ahead of the optimizer's count: by updates that other ranks made, and those it skipped.
        self._updates_elsewhere = tf.Variable(0, dtype=tf.int64)
        self._skipped_updates = 0
        self._schedule_offset = tf.Variable(0, dtype=tf.int64)
        undecayed = self._agent.undecayed_weights(network)
        self.optimizers = [
            optimizer_of(objective, undecayed, total_updates, self._schedule_offset, make_optimizer)
            for objective in self.objectives
        ]
        self._updates_done = self.optimizers[0].rule.iterations
        self.has_after_update = self._agent.defines("after_update")
        self._first_moments = FirstMoments(self.optimizers if self.has_after_update else [])
        self.metric_names: dict[int, list[str]] = {}  # known once an objective's gradient has been traced

    def _build_objectives(self, optimizer: OptimizerSettings) -> list[Objective]:
        """Returns the agent's objectives, with losses that take batches as its sampler draws them."""
        objectives = self._agent.objectives(self.network, optimizer)
        if objectives[0].period != 1:
            raise InputError(
                f"agent.name: {self.settings.name}: the first objective counts the updates, so its period has to be 1."
            )
        objectives = with_user_losses(objectives, self.settings, self._loss_layer)
        if self.settings.recurrent:
            return [objective._replace(loss=over_sequences(objective.loss)) for objective in objectives]
        return objectives

    def review_user_code(self, sharing: Ranks | None) -> list[str]:
        """Returns warnings about the user's network, loss or agent. Every rank calls it before the first update.

        `sharing` has the ranks among whose replicas each batch is split, if it is.
        """
        networks = Networks(self.network, self.target, self.settings, total_updates=self._total_updates)
        self.objectives, warnings = review(self.objectives, networks, self._loss_layer, sharing)
        return warnings

    # The steps of an update

    def gradient(self, index: int, columns: Columns, part: BatchPart) -> Gradient:
        """Differentiates the weighted sum of the samples' losses. Frames in `columns` are already stacked."""
        objective = self.objectives[index]
        sample_weights = columns["weight"]
        variables = [weight.value for weight in objective.weights]
        key = self._key(objective.name, part)
        updates = self.job_updates() - min(index, 1)  # the first objective's step has counted this update

        def call_loss(sum_over_replicas: SumOverReplicas | None) -> tuple[Loss, TrainingMode]:
            mode = TrainingMode(key, part.samples, part.batch_size, sample_weights, sum_over_replicas)
            networks = self._networks(self.network.in_training(mode), updates)
            with running_in(mode):
                return objective.loss(networks, named_batch(self._agent, columns), key), mode

        def call_loss_alone() -> None:
            call_loss(tf.identity if part.total else None)

        # The user's code may read variables that the learner does not know, and the tape has to see those too.
        with tf.GradientTape(watch_accessed_variables=bool(user_code_keys(self.settings))) as tape:
            tape.watch(variables)
            result, mode = call_loss(part.total)
            losses = result.losses
            metrics = dict(result.metrics)
            if mode.penalties:
                metrics["regularization"] = tf.add_n(mode.penalties)
                losses += metrics["regularization"]
            loss = tf.reduce_sum(sample_weights * losses)
        gradients = self._differentiate(tape, loss, variables, call_loss_alone)
        metric_sums = {name: tf.reduce_sum(sample_weights * values) for name, values in metrics.items()}
        metric_sums["loss"] = loss
        self.metric_names[index] = list(metric_sums)
        is_finite = tf.math.is_finite(loss + tf.reduce_sum(result.priorities))
        return Gradient(gradients, list(metric_sums.values()), result.priorities, is_finite, mode.collectives)

    def _networks(self, online: Network, updates: tf.Tensor) -> Networks:
        return Networks(
            online, self.target, self.settings, updates=updates, total_updates=self._total_updates
        )

    def _key(self, objective_name: str, part: BatchPart) -> Key:
        """Returns the key of this update. `Key.fold` adds to the seed's lower 32 bits, so streams use the upper."""
        stream = seeds(self._seed, "loss")[0] + (part.random_stream << 32)
        seed = tf.stack([tf.constant(stream, tf.int64), tf.cast(self._updates_done, tf.int64)])
        return Key(seed, part.samples, part.batch_size, objective_name)

    def _differentiate(
        self,
        tape: tf.GradientTape,
        loss: tf.Tensor,
        variables: list[tf.Variable],
        call_loss_alone: Callable[[], None],
    ) -> list[tf.Tensor]:
        """Returns a dense gradient for each variable. Raises InputError if the loss would train the wrong ones.

        `call_loss_alone` computes the loss again, without meeting any other replica.
        """
        unknown = self._loose_weights.unknown(tape.watched_variables())
        gradients, gradients_of_unknown = tape.gradient(loss, (variables, unknown))
        unknown_in_loss = [
            variable
            for variable, gradient in zip(unknown, gradients_of_unknown, strict=True)
            if gradient is not None
        ]
        self._loose_weights.require_frozen(unknown_in_loss, call_loss_alone)
        if all(gradient is None for gradient in gradients):
            raise InputError(
                "agent.loss: the loss does not depend on networks.online, so nothing would learn."
            )
        return [
            tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, variable in zip(gradients, variables, strict=True)
        ]

    def kl_exceeded(self, index: int, metrics: tf.Tensor) -> tf.Tensor:
        """Returns whether the whole batch's metrics show that the policy has passed `agent.max_kl`."""
        names = self.metric_names[index]
        if not self._agent.max_kl or "kl" not in names:
            return tf.constant(False)
        return metrics[names.index("kl")] > self._agent.max_kl

    def objective_due(self, index: int) -> tf.Tensor:
        return self._updates_done % self.objectives[index].period == 0

    def target_due(self) -> tf.Tensor:
        return (self._updates_done + self._updates_elsewhere) % self.target_network.period == 0

    def after_update(self, updates: tf.Tensor) -> None:
        """Calls the agent's `after_update`, once the job has finished this many."""
        networks = replace(self._networks(self.network, updates), reset_optimizer=self._first_moments.restore)
        key = PortableKey(tf.stack([tf.constant(seeds(self._seed, "after update")[0], tf.int64), updates]))
        try:
            self._agent.after_update(networks, key)
        except Exception as error:
            if not self.settings.is_plug_in:
                raise
            raise InputError(
                f"agent.name: {self.settings.name}: after_update raised {describe_exception(error)}"
            ) from None

    # Counts and schedules

    def job_updates(self) -> tf.Tensor:
        """Returns the count that schedules follow. It includes other ranks' updates, and those that were skipped."""
        return tf.cast(self._updates_done, tf.int64) + self._schedule_offset

    @property
    def target_copies(self) -> int:
        return int(self.target_network.updates.numpy())

    @property
    def learning_rate(self) -> float:
        return float(self._learning_rate())

    @functools.cached_property
    def _learning_rate(self) -> Callable[[], tf.Tensor]:
        """The schedule's current value. It is traced, because an eager schedule takes as long as several updates."""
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

    # Weights and saved state

    def learned_weights(self) -> list[keras.Variable]:
        """Returns the Keras variables that updates change, each once, but for the target network's."""
        weights = [weight for objective in self.objectives for weight in objective.weights]
        optimizer_state = [variable for optimizer in self.optimizers for variable in optimizer.variables]
        by_id = {id(weight): weight for weight in [*weights, *self.moving_weights, *optimizer_state]}
        return list(by_id.values())

    def policy_network(self, *, online: bool) -> Network:
        """Returns the network that acts, is evaluated and is saved as the policy, in an `online` run or another."""
        return self.target if online and self._agent.acts_with_target else self.network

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
        # An agent of the user's may also train weights that are not the network's.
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
