"""An agent's whole network: a torso, its memory if it has one, and the heads that the agent asks for."""

import contextlib
import copy
import functools
import operator
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.errors import InputError
from hvd_rl.networks.layers import Standardize
from hvd_rl.networks.outputs import ActingKey, Decision, Recalled, Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.recurrent.core import RecurrentCore
from hvd_rl.networks.torsos import build_torso, hidden_units, network_name, sees_images
from hvd_rl.networks.training_mode import TrainingMode
from hvd_rl.networks.user_layers import adapt_layers
from hvd_rl.networks.weights import Weights, assign_variables, layer_weights, read_variables, under
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.user_code import describe_exception, load_callable


class Network:
    """A head has `named_weights`. It contributes to the outputs by its `add_to`, or as a Keras layer that is named
    after one. Any other is called by its agent.
    """

    def __init__(self, agent: Any, task: TaskSpec, frame_stack: int, seed: int = 0) -> None:
        self.agent, self.settings, self.task, self.frame_stack = agent, agent.settings, task, frame_stack
        self.name = network_name(self.settings, task.observation)
        hidden = hidden_units(self.settings, self.name)
        apart = agent.heads_apart(sees_images(self.name, task.observation))
        shared = 0 if apart else agent.shared_layers(self.name, len(hidden))
        torso = functools.partial(build_torso, self.settings, task.observation, frame_stack, hidden[:shared])
        if ":" in self.name:
            with seeded(seed + 1):  # its file may make layers, and does so only when it is first loaded
                load_callable(self.name, "agent.network")
        with seeded(seed):
            self._torso = torso()
            width, self.recurrent = self._torso.output[0].shape[-1], None
            if self.settings.memory != "none":
                self.recurrent = RecurrentCore(self.settings, task.action, width, 1 + bool(apart))
                width = self.settings.memory_units
            self.heads = agent.heads([width, *hidden[shared:]], task.action)
            self.layer_heads = {
                name: head for name, head in self.heads.items() if isinstance(head, keras.layers.Layer)
            }
            self._build_heads(width)
            self._apart = apart if self._torso.trainable_weights or self.recurrent else ()
            self._torsos = (
                [self._torso, torso()] if apart and self._torso.trainable_weights else [self._torso]
            )
        self.named_weights = self._name_weights()
        self.weights = list(self.named_weights.values())
        self.trainable_weights = [weight for weight in self.weights if weight.trainable]
        if len(set(map(id, self.trainable_weights))) < len(self.trainable_weights):
            raise self._reuses_layers("the critic's torso would be the actor's")
        self.standardizers = [
            layer for own in self._torsos for layer in own.layers if isinstance(layer, Standardize)
        ]
        # Those that a call in training mode changes, such as BatchNorm's averages.
        own_layers = [*self._torsos * (":" in self.name), *self.layer_heads.values()]
        self.moving_weights = [weight for own in own_layers for weight in adapt_layers(own)]
        self.extra_outputs = list(self._torso.output[1])
        if self.recurrent and self.extra_outputs:
            raise InputError(
                f"agent.network: {self.name} has the further output {self.extra_outputs[0]}, and with agent.memory "
                "a loss sees only what the cell recalls. Return the features alone."
            )
        self.training: TrainingMode | None = None
        self.state_size = self.recurrent.state_size if self.recurrent else agent.state_size
        self._is_target = False

    def _name_weights(self) -> dict[str, keras.Variable]:
        named = under("torso", layer_weights(self._torso))
        if self.recurrent:
            named |= under("recurrent", self.recurrent.named_weights)
        for name, head in self.heads.items():
            named |= under(
                f"heads/{name}", layer_weights(head) if name in self.layer_heads else head.named_weights
            )
        for torso in self._torsos[1:]:
            named |= under("second_torso", layer_weights(torso))
        return named

    def _build_heads(self, width: int) -> None:
        for name, head in self.layer_heads.items():
            try:
                if not head.built:
                    head(keras.Input((width,)))
            except Exception as error:
                raise InputError(
                    f"agent.name: {self.settings.name}: the head {name} is not built, and calling it on the "
                    f"features raised {describe_exception(error)}"
                ) from None

    @property
    def has_q_values(self) -> bool:
        return "q" in self.heads

    def in_training(self, mode: TrainingMode) -> "Network":
        """The same weights, for one call of a loss."""
        view = copy.copy(self)
        view.training = mode
        mode.trained.update(map(id, self.layer_heads.values()))
        return view

    def as_target(self) -> "Network":
        """The same weights, reading the target network's part of what is `Recalled`."""
        view = copy.copy(self)
        view._is_target = True
        return view

    def features(self, observation: Any) -> tf.Tensor:
        """`observation` is nested, stacked and unscaled. With memory it is `Recalled`."""
        return (
            self._recalled(observation)[0] if self.recurrent else self._through(self._torso, observation)
        )[0]

    def cell_inputs(self, observation: Any) -> list[tf.Tensor]:
        """The torso's features, for each cell of the memory."""
        features = [self._through(torso, observation)[0] for torso in self._torsos]
        return [features[0], features[-1]] if self._apart else features

    def _recalled(self, observation: Any) -> list[tuple[tf.Tensor, dict[str, tf.Tensor]]]:
        assert self.recurrent is not None
        if not isinstance(observation, Recalled):
            raise InputError(
                "agent.memory: the network takes only the observations that it is handed, unchanged."
            )
        states = observation.target if self._is_target else observation.online
        return [(own, {}) for own in self.recurrent.outputs(states)]

    def _through(self, torso: Any, observation: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        fields, mode = self.task.observation.fields, self.training
        inputs = [functools.reduce(operator.getitem, field.path, observation) for field in fields]
        features, extras = torso(inputs, training=bool(mode))
        if mode:
            mode.add_penalties(torso)
        return features, extras

    def __call__(self, observation: Any, key: Key | None = None) -> Values:
        """Without a key, and outside training mode, nothing is random."""
        values = Values()
        if self.recurrent:
            outputs = self._recalled(observation)
        else:
            outputs = [self._through(torso, observation) for torso in self._torsos]
        for name, head in self.heads.items():
            features = outputs[name in self._apart][0]
            if hasattr(head, "add_to"):
                values = head.add_to(values, features, key)
            elif name in self.layer_heads and name in ("q", "policy"):
                values = values._replace(**{name: head(features)})
            elif name in self.layer_heads and name == "state_value":
                values = values._replace(state_value=tf.squeeze(head(features), 1))
        features, extras = outputs[0]
        return values._replace(features=features, extras=extras)

    def act(
        self, observation: Any, mask: tf.Tensor, state: tf.Tensor = None, key: ActingKey | None = None
    ) -> Decision:
        if state is None and self.state_size and not isinstance(observation, Recalled):
            raise InputError(
                f"{self.settings.name} keeps a state between steps, so it cannot act on single ones."
            )
        if state is None or not self.recurrent:
            return self.agent.act(self, observation, mask, state, key)
        states = self.recurrent.step(self.cell_inputs(observation), state)
        decision = self.agent.act(self, Recalled(states, states), mask, None, key)
        return decision._replace(state=self.recurrent.state_after(states, decision.action))

    def twin(self) -> "Network":
        """The same network with weights of its own."""
        twin = Network(self.agent, self.task, self.frame_stack)
        if set(map(id, [*twin.trainable_weights, *twin.moving_weights])) & set(map(id, self.weights)):
            raise self._reuses_layers("the target network would be the online one")
        twin.copy_from(self)
        return twin

    def _reuses_layers(self, harm: str) -> InputError:
        key, code = ("agent.network", self.name) if ":" in self.name else ("agent.name", self.settings.name)
        return InputError(
            f"{key}: {code} reuses its layers, so {harm}. Create the layers inside the function."
        )

    def copy_from(self, source: "Network") -> None:
        for own, other in zip(self.weights, source.weights, strict=True):
            own.value.assign(other.value)

    def state_dict(self) -> dict[str, np.ndarray]:
        return read_variables(self.named_weights)

    def load_state_dict(self, weights: Weights, place: str) -> None:
        """Raises InputError, which begins with `place`, unless the weights have this network's names and shapes."""
        assign_variables(self.named_weights, weights, f"{place}: its weights do not fit this network.")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras seeds each initialiser from Python's generator, which is then handed back as it was."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
