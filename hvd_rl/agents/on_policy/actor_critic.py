"""What PPO and IMPALA share: a policy, a state's value, and a policy-gradient loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.agents.agent import Loss, Networks, Problems
from hvd_rl.agents.on_policy.rollout_agent import RolloutAgent
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import huber
from hvd_rl.specs.rows import RolloutBatch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


class ActorCritic(RolloutAgent):
    def problems(self, config: Config) -> Problems:
        if self.settings.dueling:
            yield "agent.dueling", f"{self.settings.name} has no Q-values to split."
        yield from super().problems(config)

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {
            "evaluation.sample",
            "agent.max_kl",
            "agent.shared_torso",
            "agent.entropy_weight",
            "agent.value_weight",
        }

    def takes(self, action: ActionSpec) -> bool:
        return True

    def shared_layers(self, torso: str, hidden: int) -> int:
        return hidden

    def heads_apart(self, images: bool) -> Sequence[str]:
        """By default an actor and its critic share all of a CNN and nothing of an MLP, as in their papers."""
        shared = images if self.settings.shared_torso is None else self.settings.shared_torso
        return () if shared else ("state_value",)

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import LogDeviation, PolicyHead, StateValueHead

        return {
            "policy": PolicyHead(
                [*widths, action.count], layer_norm=self.settings.layer_norm, output_gain=0.01
            ),
            "state_value": StateValueHead([*widths, 1], layer_norm=self.settings.layer_norm, output_gain=1.0),
        } | ({"log_deviation": LogDeviation(action.count)} if action.low else {})

    def epsilon(self, config: Config, steps: np.ndarray) -> np.ndarray:
        return np.zeros(steps.shape)

    def estimate(
        self, network: Network, observation: Any, mask: tf.Tensor, action: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        values = network(observation)
        log_prob = distribution(values.policy, mask, network.task.action).log_prob(action)
        return {"value": values.state_value, "new_log_prob": log_prob}

    def gain(self, log_prob: tf.Tensor, batch: RolloutBatch) -> tf.Tensor:
        """What the policy ascends."""
        raise NotImplementedError

    def loss(self, networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
        settings, values = self.settings, networks.online(batch.observation)
        policy = distribution(values.policy, batch.mask, networks.online.task.action)
        log_prob, entropy = policy.log_prob(batch.action), policy.entropy()
        value_loss = huber(batch.target - values.state_value, None)
        gain = self.gain(log_prob, batch)
        losses = settings.value_weight * value_loss - gain - settings.entropy_weight * entropy
        metrics = {"policy_loss": -gain, "value_loss": value_loss, "entropy": entropy}
        return Loss(losses, value_loss, metrics | self.ratio_metrics(log_prob - batch.log_prob))

    def ratio_metrics(self, log_ratio: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"kl": tf.math.expm1(log_ratio) - log_ratio}
