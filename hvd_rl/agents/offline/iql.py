"""Implicit Q-learning (Kostrikov et al., 2022), which never asks the value of an action that was not logged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.agent import Agent, Loss, Networks
from hvd_rl.agents.continuous.actor import ActorWithCritics
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.masking import cross_entropy
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import longest_episode
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_MAX_WEIGHT = 100
_PAPERS_EPISODE_STEPS = 1000


class IQL(ActorWithCritics):
    name, defaults = "iql", {**ActorWithCritics.defaults, "agent.target_step": 0.02}

    def takes(self, action: ActionSpec) -> bool:
        return action.discrete or bool(action.low)

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {"agent.expectile", "agent.advantage_weight"}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Scalar
        from hvd_rl.networks.heads.q_head import LogDeviation, StateValueHead

        heads = super().heads(widths, action) | (
            {"log_deviation": LogDeviation(action.count)} if action.low else {}
        )
        value = StateValueHead([*self.head_widths(widths), 1], layer_norm=self.settings.layer_norm)
        return heads | {"state_value": value, "advantage_scale": Scalar(1, trainable=False)}

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        """In short episodes an action has few rewards to change, and the paper's weights would hardly differ."""
        super().fit_to_data(networks, buffer, ranks)
        scale = math.sqrt(max(1, _PAPERS_EPISODE_STEPS / longest_episode(buffer, ranks)))
        for network in networks:
            network.heads["advantage_scale"].value.assign(scale * self.critics(network).reward_scale)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        act = Agent.act if network.task.action.discrete else ActorWithCritics.act
        return act(self, network, observation, mask, state, key)

    def undecayed_weights(self, network: Network) -> list[Any]:
        """As in the paper. Once the critics stand still, the actor copies the few actions that their errors favour."""
        return [*self.critics(network).weights, *network.heads["state_value"].weights]

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        """The critics', the state value's and the actor's in one, so that each network runs once on a state."""
        online, target, settings = networks.online, networks.target, self.settings
        features, action = online.features(batch.observation), self.in_units(online, batch.action)
        following = online.heads["state_value"](online.features(batch.next_observation), None)[:, 0]
        losses, errors, metrics = self.critic_loss(online, features, batch, following)

        logged = self.critics(target).lower(target.features(batch.observation), action)
        advantage = tf.stop_gradient(logged) - online.heads["state_value"](features, None)[:, 0]
        value = tf.where(advantage > 0, settings.expectile, 1 - settings.expectile) * tf.square(advantage)

        # From the rewards' own unit, since critics that began in another run have that run's scale.
        scaled = advantage / self.critics(online).reward_scale * online.heads["advantage_scale"].value
        log_weight = tf.minimum(settings.advantage_weight * scaled, math.log(_MAX_WEIGHT))
        features = tf.stop_gradient(features)
        if online.task.action.discrete:
            imitation = cross_entropy(online.heads["policy"](features, None), action, batch.mask)
        else:
            imitation = -self.gaussian(online, features).log_prob(action)
        actor = tf.stop_gradient(tf.exp(log_weight)) * imitation
        return Loss(losses + value + actor, errors, metrics | {"value_loss": value, "actor_loss": actor})
