"""Finds what in the user's network, loss or agent would not train, or would depend on the number of ranks."""

import dataclasses
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.agents.agent import Loss, LossFunction, Networks, Objective
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.training_mode import TrainingMode, running_in
from hvd_rl.plugins.losses import made_up_batch

_TRIAL_BATCH, _TRIAL_SHARES = range(7), (range(3), range(3, 7))
_TOLERANCE = {"float32": 1e-4, "bfloat16": 3e-2}


def own_code(settings: AgentSettings) -> str:
    """The keys that name some, to begin a message with. Empty if there is none."""
    references = {key: getattr(settings, key) or "" for key in ("name", "network", "loss")}
    return ", ".join(f"agent.{key}: {code}" for key, code in references.items() if ":" in code)


def refuse_unowned_weights(settings: AgentSettings, unknown: Sequence[Any], gradients: Sequence[Any]) -> None:
    """The loss has read these variables, and the learner does not know them."""
    strangers = [own for own, gradient in zip(unknown, gradients, strict=True) if gradient is not None]
    if not strangers:
        return
    # Freezing a built Keras layer leaves its TensorFlow variables trainable, and they do not know their owner.
    frozen = {id(own.value) for own in gc.get_objects() if type(own) is keras.Variable and not own.trainable}
    if loose := [own for own in strangers if id(own) not in frozen]:
        cures = {
            "in a network, make them with a layer's add_weight, not in a Lambda or as a tf.Variable": settings.network,
            "for a loss, name a subclass of keras.layers.Layer that makes them in __init__": settings.loss,
            "for an agent, return their layers from `heads`": settings.name,
        }
        raise InputError(
            f"{own_code(settings)} uses trainable weights that nothing would train or save, such as "
            f"{loose[0].name.removesuffix(':0')}. Freeze them with trainable=False; or, "
            f"{'; '.join(cure for cure, code in cures.items() if ':' in (code or ''))}."
        )


def reviewed(
    objectives: list[Objective], networks: Networks, loss_layer: Any, sharing: Ranks | None
) -> tuple[list[Objective], list[str]]:
    """Objectives that give the same update at any rank count, and warnings. A collective of those `sharing` batches."""
    place = own_code(networks.settings)
    if not place:
        return objectives, []
    warnings = list(_untrained(objectives, networks.online))
    if sharing:
        trials = sharing.gather([_Trial(own.loss, networks, loss_layer).verdict() for own in objectives])
        verdicts = [set(filter(None, seen)) for seen in zip(*trials, strict=True)]
        objectives = [
            own._replace(loss=_on_whole_batch(own.loss)) if verdict else own
            for own, verdict in zip(objectives, verdicts, strict=True)
        ]
        warnings += [f"{place}: {text}" for text in sorted(set().union(*verdicts))]
    return objectives, warnings


def _untrained(objectives: list[Objective], network: Network) -> Iterator[str]:
    settings = network.settings
    if network.extra_outputs and not settings.has_user_loss:
        yield (
            f"agent.network: nothing reads the output {network.extra_outputs[0]} of {settings.network}, so the "
            "layers that only lead to it are not trained. An agent.loss finds it in `extras`."
        )
    trained = {id(weight) for objective in objectives for weight in objective.weights}
    left = [weight for weight in network.trainable_weights if id(weight) not in trained]
    if left and ":" in settings.name:
        yield (
            f"agent.name: {settings.name}: no objective trains {sum(int(np.prod(own.shape)) for own in left):,} of "
            f"the weights, such as {left[0].path}. List them in one, or freeze them with trainable=False."
        )


def _on_whole_batch(loss: LossFunction) -> LossFunction:
    def whole(networks: Networks, batch: Any, key: Key) -> Loss:
        assert networks.online.training is not None
        key = dataclasses.replace(key, _samples=range(key._batch_size))
        return networks.online.training.on_gathered_batch(lambda samples: loss(networks, samples, key), batch)

    return whole


class _FixedMeans(TrainingMode):
    """Means over the job's batch are right at any split, so a trial leaves them out."""

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        return tf.fill(values.shape[1:], 0.5)


class _Trial:
    """Calls a loss on a made-up batch, whole and in shares. It changes no weight."""

    def __init__(self, loss: LossFunction, networks: Networks, loss_layer: Any) -> None:
        self._loss, self._networks, generator = loss, networks, np.random.default_rng(0)
        self._own = [*networks.online.weights, *(loss_layer.weights if loss_layer else ())]
        self._start = []
        for weight in {id(own): own for own in [*self._own, *networks.target.weights]}.values():
            value = np.asarray(weight.numpy())
            if weight.trainable and not value.any():  # it might hide the branch behind it
                value = generator.normal(0, 0.1, value.shape).astype(value.dtype)
            self._start.append((weight, value))

    def verdict(self) -> str | None:
        try:
            with tf.device("/CPU:0"):
                whole, again, first, second = map(self._results, (_TRIAL_BATCH, _TRIAL_BATCH, *_TRIAL_SHARES))
        except Exception:  # either the real batches suit it better, or the first update says what is wrong
            return None
        slower = "So every rank computes the whole batch, which is no faster than one rank."
        if not self._agree(whole, again):
            return (
                f"two calls on the same batch differ, and the seed will not fix the weights. {slower} "
                "Draw random numbers with `key`, or with keras.random and a layer's SeedGenerator."
            )
        (values, penalty, state), share = whole, len(_TRIAL_SHARES[0]) / len(_TRIAL_BATCH)
        joined = np.concatenate([first[0], second[0]], 1), share * first[1] + (1 - share) * second[1]
        if self._agree((values, penalty, state, state), (*joined, first[2], second[2])):
            return None
        return (
            f"a sample's result depends on the rest of its batch. {slower} "
            "Keras' BatchNormalization and Dropout, and `networks.batch_mean` in a loss, need no such help."
        )

    def _results(self, samples: range) -> tuple[np.ndarray, float, list[np.ndarray]]:
        """[value, sample]; the regularisers' sum; and the weights that the call may have moved."""
        online, size = self._networks.online, len(_TRIAL_BATCH)
        batch = tf.nest.map_structure(
            lambda own: own[samples.start : samples.stop], made_up_batch(online, size)
        )
        key = Key(tf.zeros(2, tf.int64), samples, size)
        mode = _FixedMeans(key, samples, size, tf.fill([len(samples)], 1 / size), None)
        with keras.StatelessScope(self._start, collect_losses=True), running_in(mode):
            result = self._loss(
                dataclasses.replace(self._networks, online=online.in_training(mode)), batch, key
            )
            state = [np.asarray(weight.value) for weight in self._own if not weight.trainable]
        penalty = sum(float(own) for part in mode.penalties.values() for own in part)
        return np.array(tf.nest.flatten(result)), penalty, state

    def _agree(self, first: Any, second: Any) -> bool:
        tolerance = _TOLERANCE[self._networks.settings.precision]
        rows = ([*own[0], *tf.nest.flatten(own[1:])] for own in (first, second))
        return all(
            np.allclose(
                one, other, rtol=0, atol=tolerance * np.nanmax(np.abs(one), initial=0.01), equal_nan=True
            )
            for one, other in zip(*rows, strict=True)
        )
