"""Soft Actor-Critic with a tuned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.continuous.actor import LOG_DEVIATION_RANGE, ActorWithCritics
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative
from hvd_rl.networks.distributions import Gaussian
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.weights import Weights
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_WARM_TEMPERATURE = 0.01
_UNBOUNDED_TEMPERATURE = 0.2  # without bounds, 1 pays for very wide draws, and 0.05 explores too little


class SAC(ActorWithCritics):
    name = "sac"

    class Settings(ActorWithCritics.Settings):
        temperature: NonNegative | None = None
        """Weight of the entropy, in the rewards' own unit. Default: it is tuned to reach `target_entropy`."""
        target_entropy: float | None = None
        """Entropy of the actions, rescaled to [-1, 1]. Default: -1 for each element of an action."""

    settings: Settings
    policy_outputs = 2  # a mean and a log deviation
    offline_alternatives = "iql or td3_bc"

    def unused_keys(self) -> dict[str, str]:
        if self.settings.temperature is None:
            return {}
        return {"agent.target_entropy": "with a fixed agent.temperature"}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Scalar

        temperature = _UNBOUNDED_TEMPERATURE if action.open_sides.any() else 1
        return super().heads(widths, action) | {
            "log_temperature": Scalar(math.log(temperature), trainable=True)
        }

    def warm_start(self, network: Network, weights: Weights, place: str) -> None:
        """Begins with a low temperature where the other agent has none, since 1 would undo its trained actor."""
        network.heads["log_temperature"].value.assign(math.log(_WARM_TEMPERATURE))
        super().warm_start(network, weights, place)

    def rescale_values(self, network: Network, factor: float) -> None:
        super().rescale_values(network, factor)
        log_temperature = network.heads["log_temperature"].value
        log_temperature.assign(log_temperature + math.log(factor))

    def choose(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None = None) -> tf.Tensor:
        action, _ = self._sample(network, features, draws)
        return action

    def _sample(
        self, network: Network, features: tf.Tensor, draws: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns an action and its log-density. Both are in `ActionUnits`, so the env's units change no entropy."""
        mean, log_deviation = tf.split(network.heads["policy"](features, None), 2, axis=-1)
        policy = Gaussian(tf.concat([mean, tf.clip_by_value(log_deviation, *LOG_DEVIATION_RANGE)], -1))
        unsquashed = policy.mode() if draws is None else policy.sample(draws)
        units = network.heads["units"]
        return units.squash(unsquashed), policy.log_prob(unsquashed) - units.log_slope(unsquashed)

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        """Returns the critics', the actor's and the temperature's losses as one, so an update needs one allreduce."""
        online = networks.online
        target = networks.target
        settings = self.settings
        elements = online.task.action.count
        log_temperature = online.heads["log_temperature"].value
        is_tuned = settings.temperature is None
        if is_tuned:
            temperature = tf.stop_gradient(tf.exp(log_temperature))
        else:
            temperature = settings.temperature / online.in_reward_unit(1.0)

        draws = key.fold("next").uniform_per_sample(elements)
        next_action, next_log_prob = self._sample(online, online.features(batch.next_observation), draws)
        next_q = self.critics(target).lower(target.features(batch.next_observation), next_action)
        features = online.features(batch.observation)
        losses, errors, metrics = self.critic_loss(
            online, features, batch, next_q - temperature * next_log_prob
        )

        features = tf.stop_gradient(features)
        action, log_prob = self._sample(online, features, key.fold("now").uniform_per_sample(elements))
        actor_loss = temperature * log_prob - self.critics(online).lower_held_fixed(features, action)

        if is_tuned:
            target_entropy = -elements if settings.target_entropy is None else settings.target_entropy
            losses += log_temperature * tf.stop_gradient(-log_prob - target_entropy)
        metrics |= {
            "actor_loss": actor_loss,
            "entropy": -log_prob,
            "temperature": online.in_reward_unit(temperature) * tf.ones_like(actor_loss),
        }
        return Loss(losses + actor_loss * self.within_reach(online, features, batch), errors, metrics)
