"""What PPO and IMPALA share: a policy, a state's value, and a policy-gradient loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.on_policy.rollout_agent import RolloutAgent
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative, Positive
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import huber
from hvd_rl.replay.value_offset import ANY_CONSTANT
from hvd_rl.specs.rows import RolloutBatch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


class ActorCritic(RolloutAgent):
    class Settings(RolloutAgent.Settings):
        entropy_weight: NonNegative = 0.01
        """Weight of the entropy bonus."""
        value_weight: Positive = 0.5
        """Weight of the value loss, which is half the squared error."""
        max_kl: Positive | None = None
        """A round's updates end once the policy is this far from the one that acted."""
        shared_torso: bool | None = None
        """Whether the actor and the critic share all hidden layers, or none. Default: they do for images."""

    settings: Settings
    refused_keys = RolloutAgent.refused_keys | {"agent.dueling": "{agent} has no Q-values to split."}
    epsilon_greedy = False
    # Where episodes end by a time limit, a critic that is far from its level has TD errors of one sign. Advantages
    # then mostly say how many steps are left, and that noise drowns the actions' effect.
    offset_shrinking = ANY_CONSTANT

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.max_kl = settings.max_kl

    def takes(self, action: ActionSpec) -> bool:
        return True

    def shared_layers(self, torso: str, hidden: int) -> int:
        return hidden

    def heads_apart(self, images: bool) -> Sequence[str]:
        """By default an actor and its critic share all of a CNN and nothing of an MLP, as in their papers."""
        shared = images if self.settings.shared_torso is None else self.settings.shared_torso
        return () if shared else ("state_value",)

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.policy_heads import (
            BoxScale,
            LogDeviation,
            PolicyHead,
            StateValueHead,
            policy_width,
        )

        layer_norm = self.settings.layer_norm
        heads: dict[str, Any] = {
            "policy": PolicyHead([*widths, policy_width(action)], layer_norm=layer_norm, output_gain=0.01),
            "state_value": StateValueHead([*widths, 1], layer_norm=layer_norm, output_gain=1.0),
        }
        if action.box:
            heads["log_deviation"] = LogDeviation(action.box.count)
            if self.settings.fit_units:
                heads["box_scale"] = BoxScale(action.box)
        return heads

    def estimate(
        self, network: Network, observation: Any, mask: tf.Tensor, action: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        values = network(observation)
        log_prob = distribution(values.policy, mask, network.task.action).log_prob(action)
        return {"value": values.state_value, "new_log_prob": log_prob}

    def policy_objective(self, log_prob: tf.Tensor, batch: RolloutBatch) -> tf.Tensor:
        """Returns what the policy maximises, given its log-probability of each stored action."""
        raise NotImplementedError

    def loss(self, networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
        settings = self.settings
        values = networks.online(batch.observation)
        policy = distribution(values.policy, batch.mask, networks.online.task.action)
        log_prob = policy.log_prob(batch.action)
        entropy = policy.entropy()
        value_loss = huber(batch.target - values.state_value, None)
        objective = self.policy_objective(log_prob, batch)
        losses = settings.value_weight * value_loss - objective - settings.entropy_weight * entropy
        metrics = {"policy_loss": -objective, "value_loss": value_loss, "entropy": entropy}
        return Loss(losses, value_loss, metrics | self.ratio_metrics(log_prob - batch.log_prob))

    def ratio_metrics(self, log_ratio: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns how far the policy has moved from the one that acted."""
        return {"kl": tf.math.expm1(log_ratio) - log_ratio}
