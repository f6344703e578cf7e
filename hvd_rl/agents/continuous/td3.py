"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hvd_rl.agents.agent import Loss, Networks, Objective, Problems
from hvd_rl.agents.continuous.actor import ActorWithCritics
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config, OptimizerSettings
from hvd_rl.networks.distributions import as_normal
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_MAX_DEVIATIONS = 2.5  # of the target's noise: the paper's 0.5 for 0.2


class TD3(ActorWithCritics):
    name, defaults = "td3", {**ActorWithCritics.defaults, "agent.target_period_updates": 2}

    def cautions(self, config: Config) -> Problems:
        if not config.online:
            yield (
                "agent.name",
                "offline, td3 favours actions that the log says nothing of. Use td3_bc or iql.",
            )
        yield from super().cautions(config)

    def used_keys(self, config: Config) -> set[str]:
        own = {"agent.action_noise", "agent.target_noise", "agent.actor_period_updates"}
        return super().used_keys(config) | own

    def choose(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None = None) -> tf.Tensor:
        action = network.heads["units"].squash(network.heads["policy"](features, None))
        return action if draws is None else action + self.settings.action_noise * as_normal(draws)

    def objectives(self, network: Network, optimizer: OptimizerSettings) -> list[Objective]:
        actor = network.heads["policy"].weights
        others = [weight for weight in network.trainable_weights if all(weight is not own for own in actor)]
        return [
            Objective(self.loss, others, optimizer),
            Objective(self.actor_loss, actor, optimizer, self.settings.actor_period_updates, "actor"),
        ]

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online, target = networks.online, networks.target
        noise = as_normal(key.uniform_per_sample(online.task.action.count))
        noise = self.settings.target_noise * tf.clip_by_value(noise, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        features = target.features(batch.next_observation)
        action = target.heads["units"].clip(self.choose(target, features) + noise)
        following = self.critics(target).lower(features, action)
        return self.critic_loss(online, online.features(batch.observation), batch, following)

    def actor_loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online = networks.online
        features = online.features(batch.observation)
        action = self.choose(online, features)
        value = self.critics(online)(features, action)[0] * self.within_reach(online, features, batch)
        losses = -self.gain(networks, batch, action, value)
        return Loss(losses, losses, {})

    def gain(self, networks: Networks, batch: Batch, action: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """What the actor ascends, given its action and the first critic's value of it."""
        return value
