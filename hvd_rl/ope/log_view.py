"""What a policy sees and does at the stored states of a log."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.layers import Encode
from hvd_rl.networks.masking import legal_only, of_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.torsos import sees_images
from hvd_rl.replay.buffer import ReplayBuffer

_MAX_IMAGE_FEATURES = 256


class LogView:
    """Runs a network over the observations in a replay buffer, with the weights that it has at each call."""

    def __init__(
        self,
        network: Network,
        buffer: ReplayBuffer,
        heartbeat: Callable[[], None] = lambda: None,
        *,
        epsilon: float = 0,
        sample: bool = False,
        eager: bool = False,
        action_names: Sequence[str] = (),
    ) -> None:
        """With `epsilon` and `sample`, Discrete actions are taken as an evaluation in an env would take them.

        `action_names` are those of the buffer's masks, if the log may have actions that the network lacks.
        """
        self._network = network
        self._buffer = buffer
        self._heartbeat = heartbeat
        self._epsilon = epsilon
        self._sample = sample
        action = network.task.action
        is_wider = action.discrete and len(action_names) > action.count
        self._own_actions = [action_names.index(name) for name in action.names] if is_wider else slice(None)
        self._fields = network.task.observation.fields
        self._encoders = [Encode(field, network.frame_stack) for field in self._fields]
        has_images = sees_images(network.name, network.task.observation)
        features = self._image_features if has_images else self._flat_features
        self._infer_features = BatchedInference(network, features, self._frames_at, eager=eager)
        self._infer_actions = BatchedInference(network, self._act, self._frames_at, eager=eager)

    def features(self, slots: np.ndarray) -> np.ndarray:
        """Returns [states, features], with NaN for a missing value."""
        return self._infer_features(self._frame_slots(slots))["features"]

    def actions(self, slots: np.ndarray) -> np.ndarray:
        """Returns [states, width]: the probabilities of Discrete actions, or a Box's action."""
        return self.decisions(slots)["action"]

    def decisions(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the `action` as `actions` does and, where the network has them, its `value` and all `q`."""
        masks = self._buffer.masks(slots)[:, self._own_actions]
        return self._infer_actions(self._frame_slots(slots), masks | ~masks.any(axis=1, keepdims=True))

    def _frame_slots(self, slots: np.ndarray) -> np.ndarray:
        return self._buffer.frame_slots(*self._buffer.locate(slots))

    def _frames_at(self, frame_slots: np.ndarray) -> Any:
        self._heartbeat()
        return self._buffer.observations([field.name for field in self._fields], frame_slots)

    def _flat_features(self, observation: Any) -> dict[str, tf.Tensor]:
        """Returns the observation itself, as one vector."""
        parts = []
        for field, encode in zip(self._fields, self._encoders, strict=True):
            leaf = observation
            for key in field.path:
                leaf = leaf[key]
            parts.append(tf.reshape(encode(leaf), [leaf.shape[0], -1]))
        return {"features": tf.concat(parts, 1)}

    def _image_features(self, observation: Any) -> dict[str, tf.Tensor]:
        """Returns the policy's own features, because pixels are too many for a small network."""
        features = self._network.features(observation)
        width = features.shape[-1]
        if width > _MAX_IMAGE_FEATURES:
            projection = np.random.default_rng(0).normal(size=(width, _MAX_IMAGE_FEATURES))
            features = features @ projection.astype(np.float32)
        return {"features": features}

    def _act(self, observation: Any, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        action_spec = self._network.task.action
        decision = self._network.act(observation, mask)
        if not action_spec.discrete:
            outputs = {"action": decision.action}
            if "critics" in self._network.heads and hasattr(self._network.agent, "action_value"):
                outputs["value"] = self._network.agent.action_value(
                    self._network, observation, decision.action
                )
            return outputs
        if self._sample:
            probabilities = tf.nn.softmax(legal_only(decision.values.policy, mask))
        else:
            probabilities = tf.one_hot(decision.action, action_spec.count)
        uniform = tf.nn.softmax(legal_only(tf.zeros_like(probabilities), mask))
        outputs = {"action": (1 - self._epsilon) * probabilities + self._epsilon * uniform}
        if self._network.has_q_values:
            outputs["q"] = decision.values.q
            outputs["value"] = of_action(decision.values.q, decision.action)
        return outputs
