"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the logged actions."""

from __future__ import annotations

from hvd_rl.agents.agent import Agent, Networks, Problems
from hvd_rl.agents.continuous.td3 import TD3
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.specs.rows import Batch


class TD3BC(TD3):
    name, defaults = "td3_bc", {**TD3.defaults, "agent.target_step": 0.04}

    def cautions(self, config: Config) -> Problems:
        yield from Agent.cautions(self, config)

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {"agent.q_weight"}

    def gain(self, networks: Networks, batch: Batch, action: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        size = networks.batch_mean(tf.stop_gradient(tf.abs(value)))
        distance = tf.reduce_mean(tf.square(action - self.in_units(networks.online, batch.action)), axis=-1)
        return tf.math.divide_no_nan(self.settings.q_weight, size) * value - distance
