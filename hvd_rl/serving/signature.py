"""A policy as one TensorFlow function, from raw observations to the env's own actions."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.networks.network import Network
from hvd_rl.specs.spaces import Field


class Serving:
    def __init__(self, network: Network) -> None:
        self._network, self._task = network, network.task
        self._fields = _by_input_name(network.task.observation.fields)
        self._own_mask = next((name for name, f in self._fields.items() if f.path == ("action_mask",)), None)
        self.inputs = [
            tf.TensorSpec([None, *field.stacked_shape(network.frame_stack)], field.dtype, name)
            for name, field in self._fields.items()
        ]
        if self._task.masked and not self._own_mask:
            self.inputs.append(tf.TensorSpec([None, self._task.action.count], tf.bool, "mask"))
        self.history_inputs = []  # they come last
        if network.state_size:
            self.history_inputs.append(tf.TensorSpec([None, network.state_size], tf.float32, "state"))
        if network.recurrent and network.recurrent.needs_rewards:
            self.history_inputs.append(tf.TensorSpec([None], tf.float32, "reward"))
        self.inputs += self.history_inputs
        self.function = tf.function(self._serve, input_signature=self.inputs, autograph=False)

    def _serve(self, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        network, task = self._network, self._task
        given = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        observation = task.observation.nest([given[name] for name in self._fields])
        if task.masked:
            legal = given[self._own_mask or "mask"]
            if self._own_mask:
                legal = self._fields[self._own_mask].newest_frame(legal, network.frame_stack)
            mask = tf.reshape(tf.cast(legal, tf.bool), [-1, task.action.count])
        else:
            mask = tf.ones([tf.shape(tensors[0])[0], task.action.count]) > 0
        state = given.get("state")
        if "reward" in given:
            state = tf.concat([given["state"][:, :-1], given["reward"][:, None]], 1)
        action, values, _, following = network.act(observation, mask, state)
        outputs = {"action": self._env_values(action)} | (
            {"next_state": following} if network.state_size else {}
        )
        return outputs | ({"q_values": values.q} if network.has_q_values else {})

    def _env_values(self, action: tf.Tensor) -> tf.Tensor:
        """As `ActionSpec.env_values`, but a labelled action stays an index."""
        spec = self._task.action
        if spec.low:
            wide = np.promote_types(spec.own_dtype, np.float32)
            low, high = (bound.astype(wide) for bound in spec.bounds)
            action = tf.minimum(tf.maximum(tf.cast(action, wide), low), high)
        elif spec.numbers:
            action = tf.gather(np.array(spec.numbers), action)
        else:
            action = tf.cast(action, tf.int64) + np.array(spec.starts or (0 if spec.labels else spec.start))
        return tf.cast(tf.reshape(action, [-1, *spec.shape]), spec.own_dtype)

    def example(self, rows: int) -> dict[str, np.ndarray]:
        """Valid inputs, the same at every call."""
        generator, arrays = np.random.default_rng(0), {}
        for spec in self.inputs:
            shape, dtype = (rows, *spec.shape[1:]), spec.dtype.as_numpy_dtype
            floating = spec.dtype.is_floating and spec.name != self._own_mask
            values = generator.normal(size=shape) if floating else generator.integers(2, size=shape)
            arrays[spec.name] = values.astype(dtype)
        return arrays

    def describe(self) -> dict[str, Any]:
        """What a caller has to know, as JSON. None in a shape is the batch axis."""
        task, outputs = self._task, self.function.get_concrete_function().structured_outputs
        paths = {name: {"path": list(field.path)} for name, field in self._fields.items()}
        features = task.observation.features
        return {
            "inputs": {spec.name: _array_type(spec) | paths.get(spec.name, {}) for spec in self.inputs},
            "outputs": {name: _array_type(tensor) for name, tensor in outputs.items()},
            "frame_stack": self._network.frame_stack,
            "feature_names": [name for feature in features for name in feature.element_names],
            "features": [{"name": f.name, "categories": list(f.categories)} for f in features],
            "action_labels": list(task.action.labels),
            "action_numbers": list(task.action.numbers),
            "action_start": 0 if task.action.labels else task.action.start,
        }


def _array_type(tensor: Any) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": [None, *tensor.shape[1:]]}


def _by_input_name(fields: tuple[Field, ...]) -> dict[str, Field]:
    """A signature's inputs have to be lower-case identifiers, and a Dict's keys can be any text."""
    named: dict[str, Field] = {}
    for field in fields:
        name = re.sub(r"[^a-z0-9]", "_", field.name.lower())
        while name in named:
            name += "_"
        named[name] = field
    return named
