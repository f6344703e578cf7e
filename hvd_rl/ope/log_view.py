"""What a policy sees and does at the stored states of a log."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.layers import Encode
from hvd_rl.networks.masking import legal_only
from hvd_rl.networks.network import Network
from hvd_rl.networks.torsos import sees_images
from hvd_rl.replay.buffer import ReplayBuffer

_IMAGE_FEATURES = 256


class LogView:
    def __init__(
        self,
        network: Network,
        buffer: ReplayBuffer,
        heartbeat: Callable[[], None] = lambda: None,
        *,
        epsilon: float = 0,
        sample: bool = False,
        eager: bool = False,
    ) -> None:
        """With `epsilon` and `sample`, Discrete actions are taken as an evaluation in an env would take them."""
        self._buffer, spec, action = buffer, network.task.observation, network.task.action
        encoders = [Encode(field, network.frame_stack) for field in spec.fields]

        def see(observation: Any) -> dict[str, tf.Tensor]:
            if sees_images(network.name, spec):  # pixels are too many for a small network
                features = network.features(observation)
                if (width := features.shape[-1]) > _IMAGE_FEATURES:
                    features @= np.random.default_rng(0).normal(size=(width, _IMAGE_FEATURES)).astype("f")
                return {"features": features}
            parts = []
            for field, encode in zip(spec.fields, encoders, strict=True):
                leaf = observation
                for key in field.path:
                    leaf = leaf[key]
                parts.append(tf.reshape(encode(leaf), [leaf.shape[0], -1]))
            return {"features": tf.concat(parts, 1)}

        def act(observation: Any, mask: tf.Tensor) -> dict[str, tf.Tensor]:
            best, values, *_ = network.act(observation, mask)
            if not action.discrete:
                return {"action": best}
            own = tf.nn.softmax(legal_only(values.policy, mask)) if sample else tf.one_hot(best, action.count)
            uniform = tf.nn.softmax(legal_only(tf.zeros_like(own), mask))
            return {"action": (1 - epsilon) * own + epsilon * uniform}

        def frames_at(slots: np.ndarray) -> Any:
            heartbeat()
            return buffer.observations([field.name for field in spec.fields], slots)

        self._see, self._act = (BatchedInference(network, own, frames_at, eager=eager) for own in (see, act))

    def features(self, slots: np.ndarray) -> np.ndarray:
        """[states, features], with NaN for a missing value."""
        return self._see(self._frames(slots))["features"]

    def actions(self, slots: np.ndarray) -> np.ndarray:
        """[states, width]: the probabilities of Discrete actions, or a Box's action."""
        return self._act(self._frames(slots), self._buffer.masks(slots))["action"]

    def _frames(self, slots: np.ndarray) -> np.ndarray:
        return self._buffer.frame_slots(*self._buffer.locate(slots))
