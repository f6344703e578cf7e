"""PQN (Gallici et al., 2025): regression to each round's Q(lambda) returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.on_policy.rollout_agent import RolloutAgent
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import AgentSettings, Config
from hvd_rl.networks.masking import legal_only, of_action
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import huber
from hvd_rl.replay import returns
from hvd_rl.specs.rows import RolloutBatch, Rows
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


class PQN(RolloutAgent):
    name = "pqn"
    defaults = RolloutAgent.plain | {
        **{"agent.layer_norm": True, "agent.target_network": False},
        **{"agent.trace_lambda": 0.65, "agent.huber_delta": None},
    }

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        self.has_target = settings.target_network

    def used_keys(self, config: Config) -> set[str]:
        own = [
            "dueling",
            "huber_delta",
            "target_network",
            *["target_period_updates", "target_step"] * self.has_target,
        ]
        return super().used_keys(config) | {"exploration.", *(f"agent.{name}" for name in own)}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        return DQN(self.settings).heads(widths, action)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        decision = DQN(self.settings).act(network, observation, mask, state, key)
        return decision._replace(columns={"log_prob": tf.zeros_like(decision.action, tf.float32)})

    def estimate(
        self, network: Network, observation: Any, mask: tf.Tensor, action: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        return {"value": tf.reduce_max(legal_only(network(observation).q, mask), axis=-1)}

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        return {
            "target": returns.q_lambda(steps, self.settings.trace_lambda),
            "advantage": np.zeros(steps.value.shape),
        }

    def loss(self, networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
        q = of_action(networks.online(batch.observation).q, batch.action)
        losses = huber(batch.target - q, self.settings.huber_delta)
        return Loss(losses, losses, {"q_mean": q})
