"""An agent's whole network: a torso, and the heads that the agent asks for."""

import contextlib
import functools
import operator
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.errors import InputError
from hvd_rl.networks.layers import Standardize
from hvd_rl.networks.outputs import ActingKey, Decision, Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.torsos import build_torso, hidden_units, network_name
from hvd_rl.specs.spaces import TaskSpec


class Network:
    """A head has `weights`. With an `add_to` it contributes to the outputs, and otherwise its agent calls it."""

    def __init__(self, agent: Any, task: TaskSpec, frame_stack: int, seed: int = 0) -> None:
        self.agent, self.settings, self.task, self.frame_stack = agent, agent.settings, task, frame_stack
        self.name = network_name(self.settings, task.observation)
        hidden = hidden_units(self.settings, self.name)
        shared = agent.shared_layers(self.name, len(hidden))
        with _seeded(seed):
            self._torso = build_torso(self.settings, task.observation, frame_stack, hidden[:shared])
            self.heads = agent.heads([self._torso.output.shape[-1], *hidden[shared:]], task.action)
        # Checkpoints and policy files list the weights in this order.
        self.weights = [
            *self._torso.weights,
            *(weight for head in self.heads.values() for weight in head.weights),
        ]
        self.trainable_weights = [weight for weight in self.weights if weight.trainable]
        self.standardizers = [layer for layer in self._torso.layers if isinstance(layer, Standardize)]

    @property
    def has_q_values(self) -> bool:
        return "q" in self.heads

    def features(self, observation: Any) -> tf.Tensor:
        """`observation` is nested, stacked and unscaled."""
        fields = self.task.observation.fields
        return self._torso([functools.reduce(operator.getitem, field.path, observation) for field in fields])

    def __call__(self, observation: Any, key: Key | None = None) -> Values:
        """Without a key nothing is random."""
        features, values = self.features(observation), Values()
        for head in self.heads.values():
            values = head.add_to(values, features, key) if hasattr(head, "add_to") else values
        return values

    def act(
        self, observation: Any, mask: tf.Tensor, state: tf.Tensor = None, key: ActingKey | None = None
    ) -> Decision:
        if state is None and self.agent.state_size:
            raise InputError(
                f"{self.settings.name} keeps a state between steps, so it can only act in an env."
            )
        return self.agent.act(self, observation, mask, state, key)

    def twin(self) -> "Network":
        """The same network with weights of its own."""
        twin = Network(self.agent, self.task, self.frame_stack)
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
