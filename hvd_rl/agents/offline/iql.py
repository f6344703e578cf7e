"""Implicit Q-learning (Kostrikov et al., 2022) never asks for the value of an action that was not logged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hvd_rl.agents.agent import Agent, Loss, Networks
from hvd_rl.agents.continuous.actor import ActorWithCritics
from hvd_rl.agents.offline.candidate_actors import WithCandidateActors
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative
from hvd_rl.networks.masking import cross_entropy
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import longest_episode
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    import keras

    from hvd_rl.networks.network import Network

_MAX_IMITATION_WEIGHT = 100
_PAPERS_EPISODE_STEPS = 1000
_PAPERS_ADVANTAGE_WEIGHT = 3.0


class IQL(WithCandidateActors):
    name = "iql"
    strength_key = "agent.advantage_weight"
    imitates_without_rewards = True

    class Settings(ActorWithCritics.Settings):
        expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
        """A state is valued at this expectile of the logged actions' values: 0.5 is their mean, near 1 the best."""
        advantage_weight: NonNegative | None = None
        """A logged action is copied with the weight exp(this * advantage) (beta). Default: 3, and a Box's is picked."""

    settings: Settings
    defaults = dict(ActorWithCritics.defaults) | {"agent.target_step": 0.02}

    @property
    def leaves_strength_open(self) -> bool:
        return self.settings.advantage_weight is None

    def takes(self, action: ActionSpec) -> bool:
        return action.discrete or action.continuous

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Scalar
        from hvd_rl.networks.heads.policy_heads import LogDeviation, StateValueHead

        heads = super().heads(widths, action)
        if action.continuous:
            heads["log_deviation"] = LogDeviation(action.count)
        heads["state_value"] = StateValueHead(
            [*self.head_widths(widths), 1], layer_norm=self.settings.layer_norm
        )
        heads["advantage_scale"] = Scalar(1, trainable=False)
        return heads

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        """Also scales advantages up for short episodes.

        There an action has few rewards to change, and the paper's imitation weights would hardly differ.
        """
        super().fit_to_data(networks, buffer, ranks)
        scale = math.sqrt(max(1, _PAPERS_EPISODE_STEPS / longest_episode(buffer, ranks)))
        for network in networks:
            network.heads["advantage_scale"].value.assign(scale * self.critics(network).reward_scale)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        if network.task.action.discrete:
            return Agent.act(self, network, observation, mask, state, key)
        return super().act(network, observation, mask, state, key)

    def undecayed_weights(self, network: Network) -> list[keras.Variable]:
        """Returns the critics' weights, which keep their rate as in the paper.

        Once the critics stand still, the actor copies the few actions that their errors favour.
        """
        return [*self.critics(network).weights, *network.heads["state_value"].weights]

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        """Returns the critics', the state value's and the actor's losses as one, so each network runs only once."""
        online = networks.online
        target = networks.target
        features = online.features(batch.observation)
        action = self.in_units(online, batch.action)
        next_value = online.heads["state_value"](online.features(batch.next_observation), None)[:, 0]
        critic_loss, errors, metrics = self.critic_loss(online, features, batch, next_value)

        logged_q = self.critics(target).lower(target.features(batch.observation), action)
        advantage = tf.stop_gradient(logged_q) - online.heads["state_value"](features, None)[:, 0]
        expectile = self.settings.expectile
        value_loss = tf.where(advantage > 0, expectile, 1 - expectile) * tf.square(advantage)

        # This goes by way of the rewards' own unit, since critics that began in another run have that run's scale.
        scaled_advantage = (
            advantage / self.critics(online).reward_scale * online.heads["advantage_scale"].value
        )
        given_weight = self.settings.advantage_weight
        advantage_weight = _PAPERS_ADVANTAGE_WEIGHT if given_weight is None else given_weight
        log_weight = tf.minimum(advantage_weight * scaled_advantage, math.log(_MAX_IMITATION_WEIGHT))
        features = tf.stop_gradient(features)
        if online.task.action.discrete:
            imitation_loss = cross_entropy(online.heads["policy"](features, None), action, batch.mask)
        else:
            imitation_loss = -self.gaussian(online, features).log_prob(action)
        actor_loss = tf.stop_gradient(tf.exp(log_weight)) * imitation_loss

        metrics |= {"value_loss": value_loss, "actor_loss": actor_loss}
        loss = Loss(critic_loss + value_loss + actor_loss, errors, metrics)
        return self.with_candidates_loss(loss, online, features, batch, key)
