"""TD3+BC (Fujimoto and Gu, 2021) is TD3 whose actor also stays near the logged actions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.continuous.td3 import TD3
from hvd_rl.agents.offline.candidate_actors import WithCandidateActors
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative
from hvd_rl.networks.random_key import Key
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import Batch

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_PAPERS_Q_WEIGHT = 2.5


class TD3BC(WithCandidateActors, TD3):
    name = "td3_bc"
    strength_key = "agent.q_weight"

    class Settings(TD3.Settings):
        q_weight: NonNegative | None = None
        """How much the actor follows its critic rather than the log (alpha). Default: 2.5, or what is picked."""

    settings: Settings
    defaults = TD3.defaults | {"agent.target_step": 0.04}
    offline_alternatives = None

    @property
    def leaves_strength_open(self) -> bool:
        return self.settings.q_weight is None

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        """Unless it runs as in the paper, its targets stay within what the logged rewards can add up to."""
        super().fit_to_data(networks, buffer, ranks)
        if self.leaves_strength_open:
            self.bound_targets(buffer, ranks)

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online = networks.online
        next_q = self.next_value(networks.target, batch, key)
        features = online.features(batch.observation)
        loss = self.critic_loss(online, features, batch, next_q)
        return self.with_candidates_loss(loss, online, features, batch, key)

    def actor_objective(self, networks: Networks, batch: Batch, action: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
        q_weight = _PAPERS_Q_WEIGHT if self.settings.q_weight is None else self.settings.q_weight
        mean_size_of_q = networks.batch_mean(tf.stop_gradient(tf.abs(q)))
        distance = tf.reduce_mean(tf.square(action - self.in_units(networks.online, batch.action)), axis=-1)
        return tf.math.divide_no_nan(q_weight, mean_size_of_q) * q - distance
