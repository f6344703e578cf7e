"""Runs the losses of the user's `agent.loss` or agent, and holds what they return to the learner's form."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.agents.agent import Agent, Loss, LossFunction, Networks, Objective
from hvd_rl.agents.sequence_loss import over_sequences
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch, Column, RolloutBatch, last_steps
from hvd_rl.specs.spaces import Field
from hvd_rl.user_code import describe_exception, load_callable

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

MAX_METRICS = 24


def loss_layer(network: Network, seed: int) -> Any:
    """If `agent.loss` is a class of Keras layer, one whose weights a trial call has built. Else None."""
    from hvd_rl.networks.network import seeded
    from hvd_rl.networks.training_mode import TrainingMode, running_in
    from hvd_rl.networks.user_layers import adapt_layers

    settings, place = network.settings, f"agent.loss: {network.settings.loss}"
    with seeded(seed + 1):  # so that layers which its file makes are the same on all ranks
        own = settings.loss and load_callable(settings.loss, "agent.loss")
    if not (isinstance(own, type) and issubclass(own, tf.keras.layers.Layer)):
        return None
    key = Key(tf.zeros(2, tf.int64), range(2), 2)
    mode = TrainingMode(key, range(2), 2, tf.ones(2), None)
    usual = network.agent.objectives(network, OptimizerSettings())[0].loss
    with seeded(seed):
        try:
            layer = own(**settings.loss_kwargs)
        except Exception as error:
            raise InputError(f"{place} raised {describe_exception(error)}") from None
        with tf.keras.StatelessScope(), running_in(mode):  # so that the trial moves no average
            networks = Networks(network.in_training(mode), network, settings)
            loss = _on_batches(settings, _checked(_in_place_of(usual, layer.call), place))
            loss(networks, made_up_batch(network, 2), key)
    adapt_layers(layer)
    return layer


def made_up_batch(network: Network, size: int) -> Any:
    """Random samples of the right form, the same on every rank."""
    task, agent, generator = network.task, network.agent, np.random.default_rng(0)

    def frames(field: Field) -> np.ndarray:
        fractions = generator.random((size, network.frame_stack, *field.shape))
        if field.counts:
            return np.floor(fractions * np.reshape(field.counts, field.shape)) + np.reshape(
                field.starts, field.shape
            )
        return (
            fractions > 0.5
            if field.dtype == "bool"
            else fractions * (field.high if field.dtype == "uint8" else 2)
        )

    def column(name: str) -> Any:
        if name in ("observation", "next_observation"):
            stacks = [tf.constant(frames(field).astype(field.dtype)) for field in task.observation.fields]
            return task.observation.join_frames(stacks, tf)
        if name in ("mask", "next_mask"):
            return tf.ones((size, task.action.count), bool)
        form = {"action": task.action.field, **agent.columns}.get(name, Column((), "float32"))
        values = generator.random((size, *form.shape))
        if name == "action" and not task.action.low:
            values *= task.action.counts or task.action.count
        return tf.constant(values.astype(form.dtype))

    if not network.recurrent:
        return named_batch(
            agent, {name: column(name) for name in (*agent.sampler.batch._fields, *agent.columns)}
        )
    # Sequences of one step.
    replayed = not agent.sampler.on_policy
    names = [name for name in (Batch if replayed else RolloutBatch)._fields if "observation" not in name]
    time = 1 + network.settings.n_step if replayed else 1
    last = last_steps(column("action").numpy(), generator.random(size), np.ones(size, bool))
    history = {
        "frames": tuple(
            np.stack([frames(field) for _ in range(time)], 1).astype(field.dtype)
            for field in task.observation.fields
        ),
        "state": generator.random((size, network.recurrent.size), np.float32),
        "last": last[:, None].repeat(time, 1),
        "carried": np.tile(np.arange(time) > 0, (size, 1)),
        "origin": np.tile(np.arange(time) == 0, (size, 1)),
        "share": np.ones((size, 1), np.float32),
    } | ({"successor": np.ones((size, 1), np.int32)} if replayed else {})
    steps = {name: column(name)[:, None] for name in (*names, *agent.columns)}
    return named_batch(agent, steps | tf.nest.map_structure(tf.constant, history))


def named_batch(agent: Agent, columns: dict[str, Any]) -> Any:
    """The sampler's fields, followed by the agent's own columns."""
    usual = agent.sampler.batch._fields
    names = [*usual, *sorted(columns.keys() - {*usual, "weight"})]
    return collections.namedtuple("Batch", names)(*[columns[name] for name in names])


def checked_objectives(settings: AgentSettings, objectives: list[Objective], layer: Any) -> list[Objective]:
    """The agent's, with `agent.loss` in place of the first one's loss. With memory, they take sequences."""
    if objectives[0].period != 1:
        raise InputError(
            f"agent.name: {settings.name}: the first objective counts the updates, so its period has to be 1."
        )
    if ":" in settings.name:
        objectives = [
            own._replace(loss=_with_penalties(_checked(own.loss, f"agent.name: {settings.name}"), None))
            for own in objectives
        ]
    if settings.loss:
        own = load_callable(settings.loss, "agent.loss")
        function = layer.call if layer else functools.partial(own, **settings.loss_kwargs)
        weights = [*objectives[0].weights, *(layer.trainable_weights if layer else ())]
        loss = _checked(_in_place_of(objectives[0].loss, function), f"agent.loss: {settings.loss}")
        objectives = [
            objectives[0]._replace(loss=_with_penalties(loss, layer), weights=weights),
            *objectives[1:],
        ]
    return [own._replace(loss=_on_batches(settings, own.loss)) for own in objectives]


def _on_batches(settings: AgentSettings, loss: LossFunction) -> LossFunction:
    """For batches as the sampler draws them."""
    return loss if settings.memory == "none" else over_sequences(loss)


def _in_place_of(usual: LossFunction, own: Callable[..., Any]) -> Callable[..., Any]:
    def loss(networks: Networks, batch: Any, key: Key) -> Any:
        return own(dataclasses.replace(networks, agent_loss=functools.partial(usual, networks)), batch, key)

    return loss


def _with_penalties(loss: LossFunction, layer: Any) -> LossFunction:
    """The layers of heads and of the loss are in training mode too, and their regularisers count."""

    def penalized(networks: Networks, batch: Any, key: Key) -> Loss:
        mode, roots = (
            networks.online.training,
            [*networks.online.layer_heads.values(), *[layer] * bool(layer)],
        )
        assert mode is not None
        for root in roots:
            root._clear_losses()  # those of earlier calls
            mode.trained.add(id(root))
        result = loss(networks, batch, key)
        for root in roots:
            mode.add_penalties(root)
        return result

    return penalized


def _checked(function: Callable[..., Any], place: str) -> LossFunction:
    def checked(networks: Networks, batch: Any, key: Key) -> Loss:
        try:
            result = function(networks, batch, key)
        except Exception as error:
            hint = "" if tf.executing_eagerly() else "\ntrain.eager=true runs it as plain Python."
            if networks.settings.memory != "none":
                hint += "\nWith agent.memory, a batch's observations can only be passed to the networks."
            raise InputError(f"{place} raised {describe_exception(error)}{hint}") from None
        losses, priorities, metrics = result if _is_triple(result) else (result, result, {})
        if len(metrics) > MAX_METRICS:
            raise InputError(f"{place} returned more than {MAX_METRICS} metrics.")
        samples = batch.action.shape[0]

        def per_sample(name: str, value: Any) -> tf.Tensor:
            if not tf.is_tensor(value) or value.shape != [samples]:
                got = f"shape {value.shape}" if tf.is_tensor(value) else f"a {type(value).__name__}"
                raise InputError(
                    f"{place} has to return {name} per sample, with shape ({samples},); "
                    f"got {got}. Take no mean over the batch: the learner weights the samples of all ranks."
                )
            return tf.cast(value, tf.float32)

        return Loss(
            per_sample("losses", losses),
            per_sample("priorities", priorities),
            {str(name): per_sample(f"the metric {name}", value) for name, value in metrics.items()},
        )

    return checked


def _is_triple(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)
