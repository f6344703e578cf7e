"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from hvd_rl.agents.agent import Loss, Networks, Objective
from hvd_rl.agents.continuous.actor import ActorWithCritics
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import Count, NonNegative
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.networks.distributions import as_normal
from hvd_rl.networks.random_key import Key
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import return_bounds, stored_steps
from hvd_rl.specs.rows import Batch

if TYPE_CHECKING:
    import keras

    from hvd_rl.networks.network import Network

_TARGET_NOISE_CLIP = 2.5  # in deviations: the paper clips a noise of 0.2 at 0.5


class TD3(ActorWithCritics):
    name = "td3"

    class Settings(ActorWithCritics.Settings):
        action_noise: NonNegative = 0.1
        """Deviation of the exploration noise, as a share of half the action's range."""
        target_noise: NonNegative = 0.2
        """Deviation of the noise on the target's next action, in the same unit. It is cut at 2.5 deviations."""
        actor_period_updates: Count = 2
        """Updates between steps of the actor."""

    settings: Settings
    defaults = dict(ActorWithCritics.defaults) | {"agent.target_period_updates": 2}
    offline_alternatives: ClassVar[str | None] = "td3_bc or iql"
    _return_bounds: tuple[float, float] | None = None

    def choose(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None = None) -> tf.Tensor:
        action = network.heads["units"].squash(network.heads["policy"](features, None))
        return action if draws is None else action + self.settings.action_noise * as_normal(draws)

    def actor_weights(self, network: Network) -> list[keras.Variable]:
        return network.heads["policy"].weights

    def objectives(self, network: Network, optimizer: OptimizerSettings) -> list[Objective]:
        actor_weights = self.actor_weights(network)
        actor_ids = set(map(id, actor_weights))
        critic_weights = [weight for weight in network.trainable_weights if id(weight) not in actor_ids]
        return [
            Objective(self.loss, critic_weights, optimizer),
            Objective(self.actor_loss, actor_weights, optimizer, self.settings.actor_period_updates, "actor"),
        ]

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online = networks.online
        next_q = self.next_value(networks.target, batch, key)
        return self.critic_loss(online, online.features(batch.observation), batch, next_q)

    def next_value(self, target: Network, batch: Batch, key: Key) -> tf.Tensor:
        """Returns the lower target critic's value of the target actor's action, with noise on that."""
        next_features = target.features(batch.next_observation)
        next_action = self.with_target_noise(target, self.choose(target, next_features), key)
        return self.bounded(target, self.critics(target).lower(next_features, next_action))

    def with_target_noise(self, target: Network, action: tf.Tensor, key: Key) -> tf.Tensor:
        noise = as_normal(key.uniform_per_sample(target.task.action.count))
        noise = self.settings.target_noise * tf.clip_by_value(noise, -_TARGET_NOISE_CLIP, _TARGET_NOISE_CLIP)
        return target.heads["units"].clip(action + noise)

    def bound_targets(self, buffer: ReplayBuffer, ranks: Ranks) -> None:
        """Keeps the next values, from now on, within what this log's rewards can add up to."""
        steps = stored_steps(buffer, self.settings.gamma, self.settings.reward_clip)
        self._return_bounds = return_bounds(steps.rewards, self.settings.gamma, ranks)

    def bounded(self, target: Network, value: tf.Tensor) -> tf.Tensor:
        if self._return_bounds is None:
            return value
        low, high = (bound * self.critics(target).reward_scale for bound in self._return_bounds)
        return tf.clip_by_value(value, low, high)

    def actor_loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        online = networks.online
        features = online.features(batch.observation)
        action = self.choose(online, features)
        q = self.critics(online)(features, action)[0] * self.within_reach(online, features, batch)
        losses = -self.actor_objective(networks, batch, action, q)
        return Loss(losses, losses, {})

    def actor_objective(self, networks: Networks, batch: Batch, action: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
        """Returns what the actor maximises, given its action and the first critic's value of that."""
        return q
