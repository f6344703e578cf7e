"""Soft Actor-Critic with a tuned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.agents.agent import Loss, Networks, Problems
from hvd_rl.agents.continuous.actor import LOG_DEVIATIONS, ActorWithCritics
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.distributions import Gaussian
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_WARM_TEMPERATURE = 0.01
_UNBOUNDED_TEMPERATURE = 0.2  # without bounds, 1 pays for very wide draws, and 0.05 explores too little


class SAC(ActorWithCritics):
    name, policy_outputs = "sac", 2

    def cautions(self, config: Config) -> Problems:
        if not config.online:
            yield (
                "agent.name",
                "offline, sac favours actions that the log says nothing of. Use iql or td3_bc.",
            )
        yield from super().cautions(config)

    def used_keys(self, config: Config) -> set[str]:
        tuned = self.settings.temperature is None
        return super().used_keys(config) | {"agent.temperature", *["agent.target_entropy"] * tuned}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Scalar

        start = math.log(_UNBOUNDED_TEMPERATURE if action.open_sides.any() else 1)
        return super().heads(widths, action) | {"log_temperature": Scalar(start, trainable=True)}

    def warm_start(self, network: Network, arrays: list[np.ndarray], place: str) -> None:
        """Other agents have no temperature to hand on, and one of 1 would undo their trained actor."""
        network.heads["log_temperature"].value.assign(math.log(_WARM_TEMPERATURE))
        super().warm_start(network, arrays, place)

    def choose(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None = None) -> tf.Tensor:
        return self._draw(network, features, draws)[0]

    def _draw(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        """An action and its log-density. Both are in `ActionUnits`, so the env's units change no entropy."""
        mean, log_deviation = tf.split(network.heads["policy"](features, None), 2, axis=-1)
        policy = Gaussian(tf.concat([mean, tf.clip_by_value(log_deviation, *LOG_DEVIATIONS)], -1))
        raw, units = policy.mode() if draws is None else policy.sample(draws), network.heads["units"]
        return units.squash(raw), policy.log_prob(raw) - units.log_slope(raw)

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        """The critics', the actor's and the temperature's in one, so that an update takes one allreduce."""
        online, target, settings = networks.online, networks.target, self.settings
        count, log_temperature = online.task.action.count, online.heads["log_temperature"].value
        tuned = settings.temperature is None
        temperature = tf.stop_gradient(tf.exp(log_temperature)) if tuned else settings.temperature

        draws = key.fold("next").uniform_per_sample(count)
        action, log_prob = self._draw(online, online.features(batch.next_observation), draws)
        following = self.critics(target).lower(target.features(batch.next_observation), action)
        features = online.features(batch.observation)
        losses, errors, metrics = self.critic_loss(
            online, features, batch, following - temperature * log_prob
        )

        features = tf.stop_gradient(features)
        action, log_prob = self._draw(online, features, key.fold("now").uniform_per_sample(count))
        actor = temperature * log_prob - self.critics(online).lower_held_fixed(features, action)
        if tuned:
            wanted = -count if settings.target_entropy is None else settings.target_entropy
            losses += log_temperature * tf.stop_gradient(-log_prob - wanted)
        metrics |= {
            "actor_loss": actor,
            "entropy": -log_prob,
            "temperature": temperature * tf.ones_like(actor),
        }
        return Loss(losses + actor * self.within_reach(online, features, batch), errors, metrics)
