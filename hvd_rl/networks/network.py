"""An agent's whole network: a torso, a recurrent core if it has one, and the heads that the agent asks for."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.networks.agent_protocol import NetworkAgent
from hvd_rl.networks.layers import Standardize
from hvd_rl.networks.outputs import ActingKey, Decision, Recalled, Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.recurrent.core import RecurrentCore
from hvd_rl.networks.seeding import seeded
from hvd_rl.networks.spectral_norm import SpectralConv
from hvd_rl.networks.table_encoding import TableEncoding
from hvd_rl.networks.torsos import (
    build_torso,
    feature_grid,
    has_own_dense_layers,
    hidden_units,
    network_name,
    sees_images,
)
from hvd_rl.networks.training_mode import TrainingMode
from hvd_rl.networks.user_layers import adapt_layers, moving_weights
from hvd_rl.networks.weights import Weights, assign_variables, layer_weights, read_variables, under
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.user_code import describe_exception, load_callable

SettingsGroup = TypeVar("SettingsGroup", bound=AgentSettings)


class _HeadInput(NamedTuple):
    """What a torso or a recurrent cell hands on."""

    features: tf.Tensor
    extras: dict[str, tf.Tensor]  # the further outputs of a torso of the user's


class Network:
    """Computes `Values` from observations, with the heads that its agent gives it.

    A head is a Keras layer, or has `named_weights`. It contributes to the `Values` by its `add_to`, or as a Keras
    layer that is named `q`, `policy` or `state_value`. Any other head is called by its agent.

    The agent's `heads_apart` share no weight with the others. They have a second torso, and a second recurrent cell.
    """

    def __init__(self, agent: NetworkAgent, task: TaskSpec, frame_stack: int, seed: int = 0) -> None:
        self.agent = agent
        self.settings: AgentSettings = agent.settings
        self.task = task
        self.frame_stack = frame_stack
        self.name = network_name(self.settings, task.observation)
        self.training: TrainingMode | None = None  # set only in the view that `in_training` returns
        # The shift and the slope by which `act` corrects Q-values, for a saved policy; see `ope/calibration.py`.
        self.calibration: Sequence[float] | None = None
        self._is_target = False
        self._has_user_torso = ":" in self.name
        if self._has_user_torso:
            with seeded(seed + 1):  # its file may make layers, and does so only when it is first loaded
                load_callable(self.name, "agent.network")
        with seeded(seed):
            self._build()

        self._reward_unit = self._value_offset = None
        if self.settings.fit_units:
            self._reward_unit = keras.Variable(np.float32(0), trainable=False)
            self._value_offset = keras.Variable(np.float32(0), trainable=False)
        self.named_weights = self._name_weights()
        self.weights = list(self.named_weights.values())
        self.trainable_weights = [weight for weight in self.weights if weight.trainable]
        if len(_identities(self.trainable_weights)) < len(self.trainable_weights):
            raise self._reused_layers_error("the critic's torso would be the actor's")
        self.standardizers = [
            layer for torso in self._torsos for layer in torso.layers if isinstance(layer, Standardize)
        ]
        self.table_encodings = [
            layer for torso in self._torsos for layer in torso.layers if isinstance(layer, TableEncoding)
        ]
        self.moving_weights: list[keras.Variable] = []  # a call in training mode changes these by itself
        for layer in [layer for torso in self._torsos for layer in torso.layers]:
            if isinstance(layer, SpectralConv):
                self.moving_weights += moving_weights(layer)
        user_torsos = self._torsos if self._has_user_torso else []
        for root in [*user_torsos, *self.layer_heads.values()]:
            adapt_layers(root)
            self.moving_weights += moving_weights(root)
        if self.recurrent and self.extra_outputs:
            raise InputError(
                f"agent.network: {self.name} has the further output {self.extra_outputs[0]}, and with agent.memory "
                "a loss sees only what the cell recalls. Return the features alone."
            )
        self.state_size = self.recurrent.state_size if self.recurrent else agent.state_size

    # Building

    def _build(self) -> None:
        """Creates the layers. Their order decides which initial weights a seed gives."""
        settings, task = self.settings, self.task
        hidden = hidden_units(settings, self.name)
        heads_apart = self.agent.heads_apart(sees_images(self.name, task.observation))
        shared_count = 0 if heads_apart else self.agent.shared_layers(self.name, len(hidden))
        if has_own_dense_layers(self.name):
            shared_count = len(hidden)

        def new_torso() -> keras.Model:
            return build_torso(settings, task.observation, self.frame_stack, hidden[:shared_count])

        self._torsos = [new_torso()]
        features, extras = self._torsos[0].output
        self.extra_outputs = list(extras)
        width = features.shape[-1]

        self.recurrent: RecurrentCore | None = None
        if settings.recurrent:
            self.recurrent = RecurrentCore(settings, task.action, width, cell_count=2 if heads_apart else 1)
            width = settings.memory_units

        grid = (1, 1, width) if self.recurrent else feature_grid(self._torsos[0])
        self.heads = self.agent.grid_heads(grid, [width, *hidden[shared_count:]], task.action)
        self.layer_heads = {
            name: head for name, head in self.heads.items() if isinstance(head, keras.layers.Layer)
        }
        self._build_layer_heads(width)

        # A torso that has no weights can serve all heads.
        torso_learns = bool(self._torsos[0].trainable_weights)
        if heads_apart and torso_learns:
            self._torsos.append(new_torso())
        self._heads_apart = heads_apart if torso_learns or self.recurrent else ()

    def _build_layer_heads(self, width: int) -> None:
        for name, head in self.layer_heads.items():
            try:
                if not head.built:
                    head(keras.Input((width,)))
            except Exception as error:
                raise InputError(
                    f"agent.name: {self.settings.name}: the head {name} is not built, and calling it on the "
                    f"features raised {describe_exception(error)}"
                ) from None

    def _name_weights(self) -> dict[str, keras.Variable]:
        """Returns all weights by name. The names and their order are part of the stored format."""
        named = under("torso", layer_weights(self._torsos[0]))
        if self.recurrent:
            named |= under("recurrent", self.recurrent.named_weights)
        for name, head in self.heads.items():
            head_weights = layer_weights(head) if name in self.layer_heads else head.named_weights
            named |= under(f"heads/{name}", head_weights)
        if len(self._torsos) > 1:
            named |= under("second_torso", layer_weights(self._torsos[1]))
        if self._reward_unit is not None:
            named["units/reward"] = self._reward_unit
            named["units/value_offset"] = self._value_offset
        return named

    def _reused_layers_error(self, harm: str) -> InputError:
        place = f"agent.network: {self.name}" if self._has_user_torso else f"agent.name: {self.settings.name}"
        return InputError(f"{place} reuses its layers, so {harm}. Create the layers inside the function.")

    # What it is

    @property
    def has_q_values(self) -> bool:
        return "q" in self.heads or self.agent.defines("q_values")

    @property
    def first_dense(self) -> keras.layers.Dense | None:
        """The torso's first dense layer, if there is only one torso."""
        layers = self._torsos[0].layers if len(self._torsos) == 1 else []
        return next((layer for layer in layers if isinstance(layer, keras.layers.Dense)), None)

    def settings_of(self, group: type[SettingsGroup]) -> SettingsGroup:
        """Returns its settings as a group of keys that not every agent has. A missing key has its default.

        An agent of the user's may be given such keys without deriving from their group.
        """
        if isinstance(self.settings, group):
            return self.settings
        return cast(SettingsGroup, group.model_construct(**dict(self.settings)))

    # The reward unit. Heads and losses work with rewards that are divided by it; see `training/units.py`.

    @property
    def fitted_reward_unit(self) -> float:
        """It is 0 until a reward has been seen, and always without `agent.fit_units`."""
        return 0.0 if self._reward_unit is None else float(self._reward_unit.numpy())

    @fitted_reward_unit.setter
    def fitted_reward_unit(self, unit: float) -> None:
        assert self._reward_unit is not None
        self._reward_unit.assign(np.float32(unit))

    @property
    def value_offset(self) -> float:
        """What the heads' values lack of the env's own returns; see `replay/value_offset.py`."""
        return 0.0 if self._value_offset is None else float(self._value_offset.numpy())

    @value_offset.setter
    def value_offset(self, offset: float) -> None:
        assert self._value_offset is not None
        self._value_offset.assign(np.float32(offset))

    def as_return(self, values: tf.Tensor) -> tf.Tensor:
        """Returns a head's values as returns of the env's own rewards."""
        if self._value_offset is None:
            return values
        return self.in_reward_unit(values) + tf.convert_to_tensor(self._value_offset)

    def in_reward_unit(self, values: tf.Tensor) -> tf.Tensor:
        """Returns differences between a head's values in the unit of the env's own rewards."""
        if self._reward_unit is None:
            return values
        unit = tf.convert_to_tensor(self._reward_unit)
        return values * tf.where(unit > 0, unit, 1.0)

    # Views and copies

    def in_training(self, mode: TrainingMode) -> "Network":
        """Returns a view of the same weights that is in training mode, for one call of a loss."""
        view = copy.copy(self)
        view.training = mode
        for head in self.layer_heads.values():
            mode.train(head)
        return view

    def as_target(self) -> "Network":
        """Returns a view of the same weights that reads the target network's part of what is `Recalled`."""
        view = copy.copy(self)
        view._is_target = True
        return view

    def twin(self) -> "Network":
        """Returns an equal network that shares no weight with this one."""
        twin = Network(self.agent, self.task, self.frame_stack)
        if _identities([*twin.trainable_weights, *twin.moving_weights]) & _identities(self.weights):
            raise self._reused_layers_error("the target network would be the online one")
        twin.copy_from(self)
        return twin

    def copy_from(self, source: "Network") -> None:
        for weight, source_weight in zip(self.weights, source.weights, strict=True):
            weight.value.assign(source_weight.value)

    def state_dict(self) -> dict[str, np.ndarray]:
        return read_variables(self.named_weights)

    def load_state_dict(self, weights: Weights, place: str) -> None:
        """Raises InputError, which begins with `place`, unless the weights have this network's names and shapes."""
        assign_variables(self.named_weights, weights, f"{place}: its weights do not fit this network.")

    # Computing. An observation is nested, stacked and unscaled. For a recurrent network it is `Recalled`.

    def __call__(self, observation: Any, key: Key | None = None) -> Values:
        """Returns the outputs of all heads. Without a key, and outside training mode, nothing is random."""
        if self.recurrent:
            head_inputs = self._cell_outputs(observation)
        else:
            head_inputs = [self._run_torso(torso, observation) for torso in self._torsos]
        main = head_inputs[0]
        values = Values()
        heads = dict(self.heads)
        if self.agent.defines("q_values"):
            heads.pop("q", None)
            q = self.agent.q_values(self, main.features, key)
            values = q if isinstance(q, Values) else Values(q, atoms=q[:, :, None])
        for name, head in heads.items():
            features = head_inputs[1].features if name in self._heads_apart else main.features
            if hasattr(head, "add_to"):
                values = head.add_to(values, features, key)
            elif name in self.layer_heads and name in ("q", "policy"):
                values = values._replace(**{name: head(features)})
            elif name in self.layer_heads and name == "state_value":
                values = values._replace(state_value=tf.squeeze(head(features), 1))
        return values._replace(features=main.features, extras=main.extras)

    def features(self, observation: Any) -> tf.Tensor:
        """Returns what the heads start from, [batch, width]."""
        if self.recurrent:
            return self._cell_outputs(observation)[0].features
        return self._run_torso(self._torsos[0], observation).features

    def cell_inputs(self, observation: Any) -> list[tf.Tensor]:
        """Returns the torso's features of a real observation, for each cell of the recurrent core."""
        features = [self._run_torso(torso, observation).features for torso in self._torsos]
        return [features[0], features[-1]] if self._heads_apart else features

    def act(
        self, observation: Any, mask: tf.Tensor, state: tf.Tensor = None, key: ActingKey | None = None
    ) -> Decision:
        """Returns the agent's decision, whose Q-values are in the unit of the env's own rewards.

        Given a `state`, a recurrent network first takes the observation in.
        """
        decision = self._decide(observation, mask, state, key)
        decision = decision._replace(action=tf.cast(decision.action, self.task.action.field.dtype))
        if getattr(decision.values, "q", None) is None:
            return decision
        q = self.as_return(decision.values.q)
        if self.calibration:
            shift, slope = self.calibration
            q = shift + slope * q
        return decision._replace(values=decision.values._replace(q=q))

    def _decide(self, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None) -> Decision:
        if state is None and self.state_size and not isinstance(observation, Recalled):
            raise InputError(
                f"{self.settings.name} keeps a state between steps, so it cannot act on single ones."
            )
        if state is None or not self.recurrent:
            return self.agent.act(self, observation, mask, state, key)
        cell_states = self.recurrent.step(self.cell_inputs(observation), state)
        decision = self.agent.act(self, Recalled(cell_states, cell_states), mask, None, key)
        return decision._replace(state=self.recurrent.state_after(cell_states, decision.action))

    @property
    def is_slow_on_one_row(self) -> bool:
        """Whether two rows are quicker than one. Without AVX-512, oneDNN convolves one a hundred times more slowly."""
        convolutions = [layer for layer in self._torsos[0].layers if type(layer) is keras.layers.Conv2D]
        return bool(convolutions) and "CPU" in convolutions[0].kernel.value.device

    def _run_torso(self, torso: keras.Model, observation: Any) -> _HeadInput:
        inputs = [
            functools.reduce(operator.getitem, field.path, observation)
            for field in self.task.observation.fields
        ]
        if inputs[0].shape[0] == 1 and self.is_slow_on_one_row and not self.training:
            outputs = torso([tf.concat([row, row], 0) for row in inputs], training=False)
            return _HeadInput(*tf.nest.map_structure(lambda rows: rows[:1], outputs))
        features, extras = torso(inputs, training=self.training is not None)
        if self.training:
            self.training.add_penalties(torso)
        return _HeadInput(features, extras)

    def _cell_outputs(self, observation: Any) -> list[_HeadInput]:
        assert self.recurrent is not None
        if not isinstance(observation, Recalled):
            raise InputError(
                "agent.memory: the network takes only the observations that it is handed, unchanged."
            )
        cell_states = observation.target if self._is_target else observation.online
        return [_HeadInput(output, {}) for output in self.recurrent.outputs(cell_states)]


def _identities(weights: Sequence[keras.Variable]) -> set[int]:
    return {id(weight) for weight in weights}
