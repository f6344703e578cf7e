"""ReBRAC (Tarasov et al., 2023) is TD3 with two penalties for straying from the log: the actor's and the critics'.

The paper tunes both for each dataset. Here one run learns a *member* for each pair of penalties, and held-out episodes
pick among them. The members share all layers but the last of the actor and of each critic, and each sample trains one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hvd_rl.agents.agent import Candidate, Loss, Networks
from hvd_rl.agents.continuous.td3 import TD3
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative
from hvd_rl.networks.random_key import Key, one_hot_per_sample
from hvd_rl.networks.weights import Weights, with_head_from
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    import keras

    from hvd_rl.networks.heads.dense import Stream
    from hvd_rl.networks.network import Network

_HEAD = "members"
# The first of each is the agent's own, with which it acts until another member is picked.
_ACTOR_PENALTIES = (0.1, 1.0, 0.01, 0.001)
_CRITIC_PENALTIES = (0.1, 0.01)
_CLONE_PENALTY = 1000.0  # stands for infinity, which JSON lacks
# About the slope of Q / mean |Q| in the action. Over it plus its penalty, each member's gradient has a like size.
_TYPICAL_SLOPE = 0.01


class _Penalties(NamedTuple):
    actor: Any
    critic: Any


class ReBRAC(TD3):
    name = "rebrac"
    strength_key = "agent.actor_penalty"

    class Settings(TD3.Settings):
        actor_penalty: NonNegative | None = None
        """Weight of the actor's squared distance from the logged action. Default: 0.1, or what is picked."""
        critic_penalty: NonNegative | None = None
        """The same for the next action in the critics' target, in their unit. Default: 0.1, or what is picked."""

    settings: Settings
    offline_alternatives = None
    needs_next_action = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        actor = _ACTOR_PENALTIES if settings.actor_penalty is None else [settings.actor_penalty]
        critic = _CRITIC_PENALTIES if settings.critic_penalty is None else [settings.critic_penalty]
        self._members = [_Penalties(*pair) for pair in itertools.product(actor, critic)]
        if settings.actor_penalty is None:
            self._members.append(_Penalties(_CLONE_PENALTY, critic[0]))
        if settings.recurrent or settings.loss:
            del self._members[1:]
        self._trained_members = self._members[:1]  # online, nothing picks among the others

    # The network

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Critics
        from hvd_rl.networks.heads.other_outputs import OtherOutputs

        heads = super().heads(widths, action)
        features, *hidden = self.head_widths(widths)
        heads["critics"] = Critics([features + action.count, *hidden, 1], layer_norm=True, norm_last=True)
        streams = _streams(heads)
        for name, stream in streams.items():
            stream.start_near_zero(hidden_bias=0.1, output_bound=1e-3 if name == "policy" else 3e-3)
        if len(self._members) > 1:
            heads[_HEAD] = OtherOutputs(streams, len(self._members) - 1)
        return heads

    def actor_weights(self, network: Network) -> list[keras.Variable]:
        others = network.heads[_HEAD].layers["policy"].weights if _HEAD in network.heads else []
        return [*super().actor_weights(network), *others]

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        super().fit_to_data(networks, buffer, ranks)
        self._trained_members = self._members
        if len(self._members) > 1:
            self.bound_targets(buffer, ranks)

    def warm_start(self, network: Network, weights: Weights, place: str) -> None:
        """All members start as the other run's policy."""
        super().warm_start(network, with_head_from(network.state_dict(), _HEAD, weights), place)
        if _HEAD in network.heads:
            network.heads[_HEAD].copy_streams()

    def candidates(self, network: Network) -> list[Candidate]:
        """Returns weights in which each member's last layers take the place of the agent's own."""
        weights = network.state_dict()
        candidates = []
        for index, (actor, critic) in sorted(
            enumerate(self._members), key=lambda pair: pair[1], reverse=True
        ):
            outputs = network.heads[_HEAD].weights_of(index - 1) if index else {}
            in_place = {f"heads/{name}": array for name, array in outputs.items()}
            settings = {"agent.actor_penalty": actor, "agent.critic_penalty": critic}
            candidates.append(Candidate(weights | in_place, settings=settings))
        return candidates

    # Each sample's member. `chosen` is one-hot, [batch, members].

    def _draw_members(self, key: Key) -> tuple[tf.Tensor, _Penalties]:
        """Returns `chosen`, and each sample's penalties."""
        count = len(self._trained_members)
        chosen = one_hot_per_sample(key.fold(_HEAD), count)
        penalties = tf.reduce_sum(chosen[:, :, None] * np.array(self._trained_members, np.float32), axis=1)
        return chosen, _Penalties(*tf.unstack(penalties, axis=1))

    def _outputs(self, network: Network, stream: str, inputs: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
        if len(self._trained_members) == 1:
            return _streams(network.heads)[stream](inputs, None)
        return tf.reduce_sum(network.heads[_HEAD](stream, inputs) * chosen[:, :, None], axis=1)

    def _action(self, network: Network, features: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
        return network.heads["units"].squash(self._outputs(network, "policy", features, chosen))

    def _q(self, network: Network, features: tf.Tensor, action: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
        """Returns both critics' values, [2, batch]."""
        inputs = tf.concat([features, action], axis=-1)
        critics = ("critics/first", "critics/second")
        return tf.stack([self._outputs(network, critic, inputs, chosen)[:, 0] for critic in critics])

    # The losses

    def loss(self, networks: Networks, batch: Any, key: Key) -> Loss:
        online = networks.online
        target = networks.target
        chosen, penalties = self._draw_members(key)
        next_features = target.features(batch.next_observation)
        next_action = self.with_target_noise(target, self._action(target, next_features, chosen), key)
        next_q = self.bounded(target, tf.reduce_min(self._q(target, next_features, next_action, chosen), 0))
        distance = _squared_distance(next_action, self.in_units(target, batch.next_action))
        next_value = next_q - penalties.critic * tf.where(batch.has_next_action, distance, 0.0)
        q = self._q(online, online.features(batch.observation), self.in_units(online, batch.action), chosen)
        return self.regression_loss(online, q, batch, next_value)

    def actor_loss(self, networks: Networks, batch: Any, key: Key) -> Loss:
        online = networks.online
        chosen, penalties = self._draw_members(key)
        features = online.features(batch.observation)
        action = self._action(online, features, chosen)
        q = tf.reduce_min(self._q(online, features, action, chosen), 0)
        mean_size_of_q = networks.batch_mean(tf.stop_gradient(tf.abs(q)))
        logged_action = self.in_units(online, batch.action)
        relative_q = tf.math.divide_no_nan(q, mean_size_of_q) * self.reaches(online, action, logged_action)
        losses = penalties.actor * _squared_distance(action, logged_action) - relative_q
        if len(self._trained_members) > 1:
            losses /= penalties.actor + _TYPICAL_SLOPE
        return Loss(losses, losses, {})


def _streams(heads: dict[str, Any]) -> dict[str, Stream]:
    """Returns the actor and both critics, under the names that their weights have among the heads."""
    first, second = heads["critics"].streams
    return {"policy": heads["policy"], "critics/first": first, "critics/second": second}


def _squared_distance(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(first - second), axis=-1)
