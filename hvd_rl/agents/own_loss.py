"""Runs the user's `agent.loss`, and holds what it returns to the form that the learner needs."""

from __future__ import annotations

from typing import Any

from hvd_rl.agents.agent import Loss, LossFunction, Networks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.errors import InputError
from hvd_rl.networks.random_key import Key
from hvd_rl.plugins import describe_exception, load_callable

MAX_METRICS = 24


def load_loss(reference: str) -> LossFunction:
    function = load_callable(reference, "agent.loss")

    def checked(networks: Networks, batch: Any, key: Key) -> Loss:
        try:
            result = function(networks, batch, key)
        except Exception as error:
            hint = "" if tf.executing_eagerly() else "\ntrain.eager=true runs it as plain Python."
            raise InputError(f"agent.loss: {reference} raised {describe_exception(error)}{hint}") from None
        losses, priorities, metrics = result if _is_triple(result) else (result, result, {})
        if len(metrics) > MAX_METRICS:
            raise InputError(f"agent.loss: {reference} returned more than {MAX_METRICS} metrics.")
        samples = batch.action.shape[0]

        def per_sample(name: str, value: Any) -> tf.Tensor:
            if not tf.is_tensor(value) or value.shape != [samples]:
                got = f"shape {value.shape}" if tf.is_tensor(value) else f"a {type(value).__name__}"
                raise InputError(
                    f"agent.loss: {reference} has to return {name} per sample, with shape ({samples},); "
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
