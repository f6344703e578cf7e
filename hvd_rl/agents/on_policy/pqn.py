"""PQN (Gallici et al., 2025) regresses Q-values on each round's Q(lambda) returns, with no replay."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.on_policy.rollout_agent import RolloutAgent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import (
    CutSettings,
    DuelingSettings,
    HuberSettings,
    QHeadSettings,
    TargetSettings,
)
from hvd_rl.networks.branches import Branches, action_value
from hvd_rl.networks.masking import best_action, legal_only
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

    class Settings(CutSettings, DuelingSettings, HuberSettings, TargetSettings, RolloutAgent.Settings):
        target_network: bool = True
        """Bootstrap from a target network. Naming `pqn` turns it off."""

    settings: Settings
    defaults = dict(RolloutAgent.defaults) | {
        "agent.dueling": False,
        "agent.layer_norm": True,
        "agent.target_network": False,
        "agent.trace_lambda": 0.65,
        "agent.huber_delta": None,
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.has_target = settings.target_network

    def unused_keys(self) -> dict[str, str]:
        if self.has_target:
            return {}
        return dict.fromkeys(
            ["agent.target_period_updates", "agent.target_step"], "without agent.target_network"
        )

    def takes(self, action: ActionSpec) -> bool:
        return action.box is None

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import QHead

        scalar_head = QHeadSettings(dueling=self.settings.dueling, layer_norm=self.settings.layer_norm)
        return {"q": QHead(scalar_head, widths, action.count)}

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        values = network(observation)
        spec = network.task.action
        if spec.counts:
            action = Branches(spec).best_action(values.q, mask)
            values = values._replace(q=Branches(spec).beside(values.q, action))
        else:
            action = best_action(values.q, mask)
        return Decision(action, values, {"log_prob": tf.zeros_like(values.q[:, 0])})

    def estimate(
        self, network: Network, observation: Any, mask: tf.Tensor, action: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        q = network(observation).q
        spec = network.task.action
        if spec.counts:
            best_value = action_value(q, Branches(spec).best_action(q, mask), spec)
        else:
            best_value = tf.reduce_max(legal_only(q, mask), axis=-1)
        return {"value": best_value, "taken_value": action_value(q, action, spec)}

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        if self.settings.cut_returns:
            is_greedy = columns["taken_value"] >= steps.value
            steps = steps._replace(continues=steps.continues & np.roll(is_greedy, -1, axis=1))
        return {
            "target": returns.q_lambda(steps, self.settings.trace_lambda),
            "advantage": np.zeros(steps.value.shape),
        }

    def loss(self, networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
        q = action_value(networks.online(batch.observation).q, batch.action, networks.online.task.action)
        losses = huber(batch.target - q, self.settings.huber_delta)
        return Loss(losses, losses, {"q_mean": networks.online.as_return(q)})
