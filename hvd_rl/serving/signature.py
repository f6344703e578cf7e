"""A policy as one TensorFlow function, from raw observations to the env's own actions."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.datasets.tables.features import feature_of_element
from hvd_rl.networks.network import Network
from hvd_rl.serving.graph_checks import GraphChecks
from hvd_rl.specs.spaces import ActionSpec


class ServingFunction:
    """Holds the `function` that an exported model runs, and the specs of its `inputs`.

    These are the observation's fields, then a `mask` if the observation lacks one that the task needs, and last the
    `history_inputs` of a recurrent policy: its `state`, and the last `reward` if it reads that.
    """

    def __init__(self, network: Network, checks: GraphChecks) -> None:
        self._network = network
        self.feature_checks = checks.features
        self._checks = checks
        is_vector = network.frame_stack == 1 and bool(network.task.observation.fields[0].shape)
        self._takes_rows = bool(checks.features.features) and is_vector
        self._task = network.task
        fields = network.task.observation.fields
        self._fields = dict(zip(_identifiers(field.name for field in fields), fields, strict=True))
        self._part_outputs = _identifiers(f"action/{part.name}" for part in self._task.action.parts)
        # The input that has the mask, if that is a field of the observation.
        self._mask_field_name = next(
            (name for name, field in self._fields.items() if field.path == ("action_mask",)), None
        )

        self.history_inputs = []
        if network.state_size:
            self.history_inputs.append(tf.TensorSpec([None, network.state_size], tf.float32, "state"))
        if network.recurrent and network.recurrent.needs_rewards:
            self.history_inputs.append(tf.TensorSpec([None], tf.float32, "reward"))
        self.inputs = [
            tf.TensorSpec([None, *field.stacked_shape(network.frame_stack)], field.dtype, name)
            for name, field in self._fields.items()
        ]
        if self._task.masked and not self._mask_field_name:
            self.inputs.append(tf.TensorSpec([None, self._task.action.count], tf.bool, "mask"))
        self.inputs += self.history_inputs
        self.function = tf.function(self._serve, input_signature=self.inputs, autograph=False)

    def _serve(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        network = self._network
        inputs = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        observation = self._task.observation.nest([inputs[name] for name in self._fields])
        if self._takes_rows:
            observation = self._checks.checked_vectors(observation)
        mask = self._mask(inputs)
        state = inputs.get("state")
        if "reward" in inputs:  # it takes the place of the state's last column
            state = tf.concat([inputs["state"][:, :-1], inputs["reward"][:, None]], 1)
        decision = network.act(observation, mask, state)
        outputs = self._action_outputs(decision.action)
        if network.state_size:
            outputs["next_state"] = decision.state
        if network.has_q_values:
            outputs["q_values"] = decision.values.q
        return outputs

    def _mask(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        """Returns the legal actions, as bool [batch, actions]."""
        action_count = self._task.action.count
        if not self._task.masked:
            batch_size = tf.shape(inputs[self.inputs[0].name])[0]
            return tf.ones([batch_size, action_count]) > 0
        if self._mask_field_name:
            field = self._fields[self._mask_field_name]
            legal = field.newest_frame(inputs[self._mask_field_name], self._network.frame_stack)
        else:
            legal = inputs["mask"]
        return self._checks.checked_mask(
            tf.reshape(tf.cast(legal, tf.bool), [-1, action_count]), self._task.action
        )

    def _action_outputs(self, action: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the output `action`, or one for each part of a composite action."""
        spec = self._task.action
        if not spec.parts:
            return {"action": _env_values(action, spec)}
        return {
            name: _env_values(action[:, place], part.spec)
            for name, part, place in zip(self._part_outputs, spec.parts, spec.places, strict=True)
        }

    def example(self, rows: int) -> dict[str, np.ndarray]:
        """Returns valid random inputs, the same at every call, to check an export with."""
        generator = np.random.default_rng(0)
        example = {}
        for spec in self.inputs:
            shape = (rows, *spec.shape[1:])
            if spec.name in ("mask", self._mask_field_name):
                values = np.ones(shape)
            elif spec.name == "observation" and self._takes_rows:
                features = self.feature_checks.features
                values = self.feature_checks.example(rows)[:, feature_of_element(features)]
            elif spec.dtype.is_floating:
                values = generator.normal(size=shape)
            else:
                values = generator.integers(2, size=shape)
            example[spec.name] = values.astype(spec.dtype.as_numpy_dtype)
        return example

    def describe(self) -> dict[str, Any]:
        """Returns what a caller has to know, as JSON. None in a shape is the batch axis."""
        inputs = {spec.name: _array_type(spec) for spec in self.inputs}
        for name, field in self._fields.items():
            inputs[name]["path"] = list(field.path)
        outputs = self.function.get_concrete_function().structured_outputs
        features = self._task.observation.features
        return {
            "inputs": inputs,
            "outputs": {name: _array_type(tensor) for name, tensor in sorted(outputs.items())},
            "frame_stack": self._network.frame_stack,
            "feature_names": [name for feature in features for name in feature.element_names],
            "features": [
                {"name": feature.name, "categories": list(feature.categories), "nullable": feature.nullable}
                for feature in features
            ],
            **_action_codes(self._task.action),
            "action_parts": {
                name: {"path": list(part.path), **_action_codes(part.spec)}
                for name, part in zip(self._part_outputs, self._task.action.parts, strict=True)
            },
        }


def _env_values(action: tf.Tensor, spec: ActionSpec) -> tf.Tensor:
    """Returns what `ActionSpec.env_values` does, except that a labelled action stays an index."""
    if spec.low:
        dtype = np.promote_types(spec.env_dtype, np.float32)
        low, high = (bound.astype(dtype) for bound in spec.bounds)
        action = tf.minimum(tf.maximum(tf.cast(action, dtype), low), high)
    elif spec.numbers:
        action = tf.gather(np.array(spec.numbers), tf.cast(action, tf.int32))
    else:
        action = tf.cast(action, tf.int64) + np.array(spec.starts or _first_action(spec))
    return tf.cast(tf.reshape(action, [-1, *spec.shape]), spec.env_dtype)


def _first_action(spec: ActionSpec) -> int:
    """Returns the number that the model gives for the first Discrete action."""
    return 0 if spec.labels else spec.start


def _action_codes(spec: ActionSpec) -> dict[str, Any]:
    return {
        "action_labels": list(spec.labels),
        "action_numbers": list(spec.numbers),
        "action_start": _first_action(spec),
    }


def _array_type(tensor: tf.Tensor | tf.TensorSpec) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": [None, *tensor.shape[1:]]}


def _identifiers(names: Iterable[str]) -> list[str]:
    """Returns distinct names for inputs or outputs. They have to be lower-case, and a Dict's keys can be any text."""
    identifiers: list[str] = []
    for name in names:
        identifier = re.sub(r"[^a-z0-9]", "_", name.lower())
        while identifier in identifiers:
            identifier += "_"
        identifiers.append(identifier)
    return identifiers
