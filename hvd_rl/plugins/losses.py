"""Runs the losses of the user's `agent.loss` or agent, and holds what they return to the learner's form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvd_rl.agents.agent import Agent, Loss, LossFunction, Networks, Objective
from hvd_rl.agents.sequence_loss import over_sequences
from hvd_rl.arguments import as_declared
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.networks import keras_internals
from hvd_rl.networks.agent_protocol import named_batch
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.seeding import seeded
from hvd_rl.networks.training_mode import TrainingMode, running_in
from hvd_rl.networks.user_layers import adapt_layers
from hvd_rl.plugins.made_up_batch import made_up_columns
from hvd_rl.user_code import describe_exception, load_callable

MAX_METRICS = 24
_BUILDING_BATCH = 2

# It takes what a LossFunction does, and should return the losses or (losses, priorities, metrics).
UserLoss = Callable[[Networks, Any, Key], object]


def build_loss_layer(agent: Agent, network: Network, seed: int) -> keras.layers.Layer | None:
    """Returns a built instance of `agent.loss` if that names a class of Keras layer, and else None."""
    settings = network.settings
    if not settings.loss:
        return None
    with seeded(seed + 1):  # so that any layers which its file makes are the same on all ranks
        layer_class = load_callable(settings.loss, "agent.loss")
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.layers.Layer)):
        return None
    agent_loss = agent.objectives(network, OptimizerSettings())[0].loss
    with seeded(seed):
        try:
            layer = layer_class(**as_declared(layer_class, settings.loss_kwargs))
        except Exception as error:
            raise InputError(f"agent.loss: {settings.loss} raised {describe_exception(error)}") from None
        _call_to_build(_replacing(agent_loss, layer.call, settings), network)
    adapt_layers(layer)
    return layer


def _call_to_build(loss: LossFunction, network: Network) -> None:
    """Calls the loss on a made-up batch, so that Keras creates the weights of its layers."""
    if network.recurrent:
        loss = over_sequences(loss)
    samples = range(_BUILDING_BATCH)
    key = Key(tf.zeros(2, tf.int64), samples, len(samples))
    mode = TrainingMode(key, samples, len(samples), tf.ones(len(samples)), None)
    batch = named_batch(network.agent, made_up_columns(network, len(samples)))
    with keras.StatelessScope(), running_in(mode):  # the scope keeps the call from moving any average
        loss(Networks(network.in_training(mode), network, network.settings), batch, key)


def with_user_losses(
    objectives: list[Objective], settings: AgentSettings, loss_layer: keras.layers.Layer | None
) -> list[Objective]:
    """Returns the agent's objectives, with `agent.loss` in place of the first one's loss.

    What each loss of the user's returns is checked, and the regularisers of its layers count.
    """
    if settings.is_plug_in:
        place = f"agent.name: {settings.name}"
        objectives = [
            objective._replace(loss=_with_penalties(_checked(objective.loss, place), None))
            for objective in objectives
        ]
    if not settings.loss:
        return objectives
    first, *others = objectives
    weights = list(first.weights)
    if loss_layer:
        user_loss = loss_layer.call
        weights += loss_layer.trainable_weights
    else:
        function = load_callable(settings.loss, "agent.loss")
        user_loss = functools.partial(function, **as_declared(function, settings.loss_kwargs))
    loss = _with_penalties(_replacing(first.loss, user_loss, settings), loss_layer)
    return [first._replace(loss=loss, weights=weights), *others]


def _replacing(agent_loss: LossFunction, user_loss: UserLoss, settings: AgentSettings) -> LossFunction:
    """Returns `agent.loss`, checked, and with the loss that it replaces as `networks.agent_loss`."""

    def loss(networks: Networks, batch: Any, key: Key) -> object:
        with_agent_loss = dataclasses.replace(networks, agent_loss=functools.partial(agent_loss, networks))
        return user_loss(with_agent_loss, batch, key)

    return _checked(loss, f"agent.loss: {settings.loss}")


def _with_penalties(loss: LossFunction, loss_layer: keras.layers.Layer | None) -> LossFunction:
    """Returns the loss with the heads' layers and its own in training mode, and with their regularisers collected."""

    def penalized(networks: Networks, batch: Any, key: Key) -> Loss:
        mode = networks.online.training
        assert mode is not None
        roots = list(networks.online.layer_heads.values())
        if loss_layer:
            roots.append(loss_layer)
        for root in roots:
            keras_internals.clear_losses(root)  # those of earlier calls
            mode.train(root)
        result = loss(networks, batch, key)
        for root in roots:
            mode.add_penalties(root)
        return result

    return penalized


def _checked(user_loss: UserLoss, place: str) -> LossFunction:
    """Returns a loss that raises InputError, beginning with `place`, if the user's fails or returns the wrong thing."""

    def checked(networks: Networks, batch: Any, key: Key) -> Loss:
        try:
            result = user_loss(networks, batch, key)
        except Exception as error:
            hint = "" if tf.executing_eagerly() else "\ntrain.eager=true runs it as plain Python."
            if networks.settings.recurrent:
                hint += "\nWith agent.memory, a batch's observations can only be passed to the networks."
            raise InputError(f"{place} raised {describe_exception(error)}{hint}") from None
        return _as_loss(result, batch.action.shape[0], place)

    return checked


def _as_loss(result: object, samples: int, place: str) -> Loss:
    """Returns what a loss of the user's gave as a `Loss` of floats. Bare losses are their own priorities."""
    if isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict):
        losses, priorities, metrics = result
    else:
        losses = priorities = result
        metrics = {}
    if len(metrics) > MAX_METRICS:
        raise InputError(f"{place} returned more than {MAX_METRICS} metrics.")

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
