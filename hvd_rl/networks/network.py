"""An agent's whole network: a torso, and the heads that its kind needs."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.config.settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.dense import Stream
from hvd_rl.networks.heads import QHead, Values
from hvd_rl.networks.layers import Standardize
from hvd_rl.networks.masking import legal_only
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.torsos import build_torso, hidden_units, network_name
from hvd_rl.specs.spaces import TaskSpec


class Network:
    def __init__(self, settings: AgentSettings, task: TaskSpec, frame_stack: int, seed: int = 0) -> None:
        self.settings, self.task, self.frame_stack = settings, task, frame_stack
        self.name = network_name(settings, task.observation)
        hidden = hidden_units(settings, self.name)
        # Q heads own the last hidden layer, which dueling, noise and IQN all change. An actor and its
        # critic share all of a CNN and nothing of an MLP, as in their papers.
        shared = (0 if self.name == "mlp" else len(hidden)) if settings.actor_critic else len(hidden) - 1
        with _seeded(seed):
            self._torso = build_torso(settings, task.observation, frame_stack, hidden[: max(shared, 0)])
            self._build_heads([self._torso.output.shape[-1], *hidden[max(shared, 0) :]])
        heads = [head for head in (self._q_head, self._policy, self._critic) if head]
        # Checkpoints and policy files list the weights in this order.
        self.weights = [
            *self._torso.weights,
            *(w for head in heads for w in head.weights),
            *self._log_deviation,
        ]
        self.trainable_weights = [weight for weight in self.weights if weight.trainable]
        self.standardizers = [layer for layer in self._torso.layers if isinstance(layer, Standardize)]

    def _build_heads(self, widths: list[int]) -> None:
        settings, action = self.settings, self.task.action
        self._q_head = self._policy = self._critic = None
        self._log_deviation = [keras.Variable(np.zeros(action.count, np.float32))] if action.low else []
        if settings.actor_critic:
            self._policy = Stream([*widths, action.count], layer_norm=settings.layer_norm, output_gain=0.01)
            self._critic = Stream([*widths, 1], layer_norm=settings.layer_norm, output_gain=1.0)
            return
        if settings.name != "bc":
            self._q_head = QHead(settings, widths, action.count)
        if settings.name in ("bc", "bcq"):
            self._policy = Stream([*widths, action.count], layer_norm=settings.layer_norm)

    @property
    def has_q_values(self) -> bool:
        return self._q_head is not None

    def __call__(self, observation: Any, key: Key | None = None) -> Values:
        """`observation` is nested, stacked and unscaled. Without a key nothing is random."""
        leaves = []
        for field in self.task.observation.fields:
            leaves.append(observation)
            for step in field.path:
                leaves[-1] = leaves[-1][step]
        features = self._torso(leaves)
        values = self._q_head(features, key) if self._q_head else Values()
        if self._policy:
            policy = self._policy(features, None)
            for log_deviation in self._log_deviation:
                policy = tf.concat([policy, tf.zeros_like(policy) + log_deviation], axis=-1)
            values = values._replace(policy=policy)
        return values._replace(state_value=self._critic(features, None)[:, 0]) if self._critic else values

    def considered(self, values: Values, mask: tf.Tensor) -> tf.Tensor:
        """The actions that a greedy choice is among. BCQ keeps to those that the logging policy might take."""
        if self.settings.name != "bcq" or not self.settings.bcq_threshold:
            return mask
        logits = legal_only(values.policy, mask)
        return logits - tf.reduce_max(logits, axis=-1, keepdims=True) >= math.log(self.settings.bcq_threshold)

    def twin(self) -> "Network":
        """The same network with weights of its own."""
        twin = Network(self.settings, self.task, self.frame_stack)
        if {id(weight) for weight in twin.trainable_weights} & {id(weight) for weight in self.weights}:
            raise InputError(
                f"agent.network: {self.name} reuses its layers, so the target network would be the online "
                "one. Create the layers inside the function."
            )
        twin.copy_from(self)
        return twin

    def copy_from(self, source: "Network") -> None:
        for own, other in zip(self.weights, source.weights, strict=True):
            own.value.assign(other.value)

    def arrays(self) -> list[np.ndarray]:
        return [np.asarray(weight.numpy()) for weight in self.weights]

    def load(self, arrays: list[np.ndarray], place: str) -> None:
        shapes, wanted = [array.shape for array in arrays], [tuple(weight.shape) for weight in self.weights]
        if shapes != wanted:
            raise InputError(f"{place}: holds weights of shapes {shapes}, and this network needs {wanted}.")
        for weight, array in zip(self.weights, arrays, strict=True):
            weight.assign(array)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds each initialiser from Python's generator, which is then handed back as it was."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
