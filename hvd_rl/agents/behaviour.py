"""Chooses actions for all the envs of a pool, in one compiled call."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hvd_rl.actors.latest import Decisions, Latest
from hvd_rl.networks.compiling import suits_xla, traced
from hvd_rl.networks.distributions import distribution, random_action
from hvd_rl.networks.heads import Values
from hvd_rl.networks.masking import best_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.randomness import seeds


def greedy_action(network: Network, values: Values, mask: tf.Tensor) -> tf.Tensor:
    if network.has_q_values:
        return best_action(values.q, network.considered(values, mask))
    return distribution(values.policy, mask, network.task.action).mode()


class Behaviour:
    """An ActFunction. With `explore`, noisy layers are noisy and a stochastic policy is sampled."""

    def __init__(
        self, network: Network, device: str, *, explore: bool, seed: int, eager: bool = False
    ) -> None:
        """The network's weights have to be on `device`."""
        self._network, self._explore, self._device, self._eager = network, explore, device, eager
        self._seed = int(seeds(seed, "acting noise")[0])
        self._noisy = explore and network.settings.noisy
        self._call: Callable[..., tf.Tensor] | None = None

    def __call__(
        self, latest: Latest, draws: np.ndarray, epsilon: np.ndarray, steps: np.ndarray
    ) -> Decisions:
        # A call costs more than a small network does, and most of that is per argument and per result.
        numbers = np.concatenate([epsilon[:, None], draws, latest.mask], axis=1, dtype=np.float32)
        with tf.device(self._device):
            inputs = [tf.constant(value) for value in (numbers, *latest.frames, *[steps] * self._noisy)]
            if self._call is None:
                xla = not self._eager and suits_xla(self._network, self._device, self._choose, inputs)
                self._call = self._choose if self._eager else traced(self._choose, inputs, xla=xla)
            results = self._call(*inputs).numpy()
        field = self._network.task.action.field
        action = results[:, 1:].reshape(-1, *field.shape).astype(field.dtype)
        return Decisions(action, {"log_prob": results[:, 0]}, latest.state)

    def _choose(self, numbers: tf.Tensor, *frames: tf.Tensor) -> tf.Tensor:
        network, task, key = self._network, self._network.task, None
        width = task.action.count
        epsilon, draws, mask = numbers[:, 0], numbers[:, 1:-width], numbers[:, -width:] > 0
        if self._noisy:
            frames, key = frames[:-1], Key(tf.constant([self._seed, 0], tf.int64), _env_steps=frames[-1])
        # An env's own spec may differ from a dataset's in dtype, or by axes of length 1.
        frames = tuple(
            tf.reshape(tf.cast(leaf, field.dtype), [*leaf.shape[:2], *field.shape])
            for field, leaf in zip(task.observation.fields, frames, strict=True)
        )
        values = network(task.observation.join_frames(frames, tf), key)
        if self._explore and not network.has_q_values:
            policy = distribution(values.policy, mask, task.action)
            action = policy.sample(draws[:, 1:])
            log_prob = policy.log_prob(action)
        else:
            action, log_prob = greedy_action(network, values, mask), tf.zeros_like(epsilon)
        # A draw may round up to 1 as a float32, and a rate of 1 has to explore even then.
        explores = (draws[:, 0] < epsilon) | (epsilon >= 1)
        explores = explores if task.action.discrete else explores[:, None]
        action = tf.where(explores, random_action(mask, draws[:, 1:], task.action), action)
        return tf.concat([log_prob[:, None], tf.reshape(tf.cast(action, tf.float32), [mask.shape[0], -1])], 1)
