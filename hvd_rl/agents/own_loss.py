"""Runs the losses of the user's `agent.loss` or agent, and holds what they return to the learner's form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hvd_rl.agents.agent import Loss, LossFunction, Networks, Objective
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.random_key import Key
from hvd_rl.plugins import describe_exception, load_callable

MAX_METRICS = 24


def has_own_loss(settings: AgentSettings) -> bool:
    return bool(settings.loss) or ":" in settings.name


def checked_objectives(settings: AgentSettings, objectives: list[Objective]) -> list[Objective]:
    """The agent's, with `agent.loss` in place of the first one's loss."""
    if objectives[0].period != 1:
        raise InputError(
            f"agent.name: {settings.name}: the first objective counts the updates, so its period has to be 1."
        )
    if ":" in settings.name:
        objectives = [
            own._replace(loss=_checked(own.loss, f"agent.name: {settings.name}")) for own in objectives
        ]
    if settings.loss:
        loss = _checked(load_callable(settings.loss, "agent.loss"), f"agent.loss: {settings.loss}")
        objectives = [objectives[0]._replace(loss=loss), *objectives[1:]]
    return objectives


def _checked(function: Callable[..., Any], place: str) -> LossFunction:
    def checked(networks: Networks, batch: Any, key: Key) -> Loss:
        try:
            result = function(networks, batch, key)
        except Exception as error:
            hint = "" if tf.executing_eagerly() else "\ntrain.eager=true runs it as plain Python."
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
