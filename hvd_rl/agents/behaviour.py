"""Chooses actions for a group of envs, in one compiled call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.networks.distributions import distribution, random_action
from hvd_rl.networks.heads import Values
from hvd_rl.networks.inference import compiled
from hvd_rl.networks.masking import best_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.spaces import Leaves


def greedy_action(network: Network, values: Values, mask: tf.Tensor) -> tf.Tensor:
    if network.has_q_values:
        return best_action(values.q, network.considered(values, mask))
    return distribution(values.policy, mask, network.task.action).mode()


class Behaviour:
    """An actors' ActFunction. With `explore`, noisy layers are noisy and a stochastic policy is sampled."""

    def __init__(
        self, network: Network, *, explore: bool, seed: int = 0, device: str = "/CPU:0", eager: bool = False
    ) -> None:
        self._network, self._explore, self._device, self._eager = network, explore, device, eager
        self._seed = int(seeds(seed, "acting noise")[0])
        self._noisy = explore and network.settings.noisy
        self._by_size: dict[int, Any] = {}

    def __call__(
        self, frames: Leaves, mask: np.ndarray, draws: np.ndarray, epsilon: np.ndarray, step: int
    ) -> tuple[np.ndarray, np.ndarray]:
        # A call costs more than a small network does, and most of that is per argument.
        numbers = np.concatenate([epsilon[:, None], draws, mask], axis=1, dtype=np.float32)
        steps = [np.int64(step)] if self._noisy else []
        inputs = [tf.constant(value) for value in (numbers, *frames, *steps)]
        if len(mask) not in self._by_size:
            self._by_size[len(mask)] = self._compile(inputs)
        with tf.device(self._device):
            action, log_prob = self._by_size[len(mask)](inputs)
        return action.numpy(), log_prob.numpy()

    def _compile(self, inputs: list[tf.Tensor]) -> Callable[[list[tf.Tensor]], Any]:
        if self._eager:
            return lambda inputs: self._choose(*inputs)
        graph = compiled(self._choose, eager=False, xla=self._network.suits_xla).get_concrete_function(
            *inputs
        )
        return lambda inputs: graph._call_flat(inputs, graph.captured_inputs)  # skips matching the arguments

    def _choose(self, numbers: tf.Tensor, *frames: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        network, task, key = self._network, self._network.task, None
        width = task.action.count
        epsilon, draws, mask = numbers[:, 0], numbers[:, 1:-width], numbers[:, -width:] > 0
        if self._noisy:
            frames, key = frames[:-1], Key(tf.stack([tf.constant(self._seed, tf.int64), frames[-1]]))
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
        return tf.where(explores, random_action(mask, draws[:, 1:], task.action), action), log_prob
