"""TD3+BC (Fujimoto and Gu, 2021) is TD3 whose actor also stays near the logged actions."""

from __future__ import annotations

from hvd_rl.agents.agent import Networks
from hvd_rl.agents.continuous.td3 import TD3
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative
from hvd_rl.specs.rows import Batch


class TD3BC(TD3):
    name = "td3_bc"

    class Settings(TD3.Settings):
        q_weight: NonNegative = 2.5
        """How much the actor follows its critic rather than the logged actions (alpha); 0 only copies them."""

    settings: Settings
    defaults = TD3.defaults | {"agent.target_step": 0.04}
    offline_alternatives = None

    def actor_objective(self, networks: Networks, batch: Batch, action: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
        mean_size_of_q = networks.batch_mean(tf.stop_gradient(tf.abs(q)))
        distance = tf.reduce_mean(tf.square(action - self.in_units(networks.online, batch.action)), axis=-1)
        return tf.math.divide_no_nan(self.settings.q_weight, mean_size_of_q) * q - distance
