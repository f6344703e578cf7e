"""DQN (Mnih et al., 2015) on any head, with Double Q-learning, Munchausen's and CQL's terms as parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hvd_rl.agents.agent import Agent, Loss, Networks, Problems
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.masking import best_action, cross_entropy, legal_only, of_action
from hvd_rl.networks.outputs import ActingKey, Decision, Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import TD_LOSSES, Target
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import store_units
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


_MUNCHAUSEN_FLOOR = -1.0


class DQN(Agent):
    name, has_target = "dqn", True
    # Every agent that is built on this one begins with these.
    plain: ClassVar[dict[str, Any]] = {"agent.munchausen_scale": 0.0, "agent.cql_weight": 0.0}
    defaults = plain | {"agent.head": "scalar"}
    named_for_head = False  # then another head under its name is a mistake

    def problems(self, config: Config) -> Problems:
        agent = self.settings
        if self.named_for_head and agent.head != (head := self.defaults["agent.head"]):
            yield "agent.head", f"{agent.name} is DQN with the {head} head. Use agent.name=dqn for another."
        if agent.head == "categorical" and agent.value_min >= agent.value_max:
            yield "agent.value_max", f"must exceed agent.value_min, which is {agent.value_min:g}."
        if agent.head == "categorical" and agent.atom_count < 2:
            yield "agent.atoms", "the categorical head needs at least 2 atoms."
        if agent.munchausen_scale and agent.double:
            yield "agent.double", "Munchausen averages over next actions, so there is no choice to decouple."
        if agent.value_rescaling and agent.scale_rewards:
            yield (
                "agent.value_rescaling",
                "it and agent.scale_rewards each set the unit of errors. Turn one off.",
            )
        yield from super().problems(config)

    def used_keys(self, config: Config) -> set[str]:
        agent, parts = self.settings, ["head", "double", "dueling", "noisy", "munchausen_scale", "cql_weight"]
        parts.append("value_rescaling")
        parts += (
            ["value_min", "value_max"] if agent.head == "categorical" else ["huber_delta", "scale_rewards"]
        )
        parts += ["atoms"] * (agent.head != "scalar") + ["munchausen_temperature"] * bool(
            agent.munchausen_scale
        )
        return super().used_keys(config) | {f"agent.{part}" for part in parts}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import QHead

        return {"q": QHead(self.settings, widths, action.count)}

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        if getattr(networks[0].heads.get("q"), "units", None) is not None:
            units = store_units(buffer, self.settings.gamma, self.settings.reward_clip, ranks)
            for network in networks:
                network.heads["q"].units.assign([units.reward, units.offset, units.spread])

    def warm_start(self, network: Network, arrays: list[np.ndarray], place: str) -> None:
        """The Q-values carry over, whether or not either run scales its rewards or learns several policies."""
        from hvd_rl.networks.heads.q_transfer import transferred

        network.load(transferred(network, arrays), place)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        values = network(observation, key.noise if key else None)
        return Decision(self.best(values, mask), values)

    def best(self, values: Values, mask: tf.Tensor) -> tf.Tensor:
        return best_action(values.q, mask)

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        return self.loss_of(networks.online(batch.observation, key.fold("online")), networks, batch, key)

    def loss_of(self, values: Values, networks: Networks, batch: Batch, key: Key) -> Loss:
        settings = self.settings
        target = (self._munchausen_target if settings.munchausen_scale else self._greedy_target)(
            networks, batch, key
        )
        return self.td_loss(values, batch.action, batch.mask, target, _reward_unit(networks))

    def td_loss(self, values: Values, action: tf.Tensor, mask: tf.Tensor, target: Target, unit: Any) -> Loss:
        """Errors and the penalty are measured in `unit`."""
        settings, q_mean = self.settings, of_action(values.q, action)
        if tf.is_tensor(unit):
            values, following = (
                Values(own.q / unit, own.atoms / unit, own.fractions) for own in (values, target.values)
            )
            target = target._replace(reward=target.reward / unit, values=following)
        losses, priorities = TD_LOSSES[settings.head](values, action, target, settings)
        metrics = {"td_loss": losses, "q_mean": q_mean}
        if (
            settings.cql_weight
        ):  # how far the soft maximum of Q exceeds the logged action's (Kumar et al., 2020)
            metrics["cql_penalty"] = cross_entropy(values.q, action, mask)
            losses += settings.cql_weight * metrics["cql_penalty"]
        return Loss(losses, priorities, metrics)

    def _greedy_target(self, networks: Networks, batch: Batch, key: Key) -> Target:
        following = chooser = networks.target(batch.next_observation, key.fold("target"))
        if self.settings.double:
            chooser = networks.online(batch.next_observation, key.fold("chooser"))
        chosen = tf.one_hot(self.best(chooser, batch.next_mask), following.q.shape[-1])
        return Target(batch.reward, batch.discount, following, chosen)

    def _munchausen_target(self, networks: Networks, batch: Batch, key: Key) -> Target:
        """Soft Q-learning, with the action's log-probability added to the reward."""
        unit = _reward_unit(networks)
        temperature = self.settings.munchausen_temperature * unit

        def soft_policy(values: Values, mask: tf.Tensor) -> Any:
            return distribution(values.q / temperature, mask, networks.online.task.action)

        now = networks.target(batch.observation, key.fold("bonus"))
        bonus = tf.maximum(
            temperature * soft_policy(now, batch.mask).log_prob(batch.action), _MUNCHAUSEN_FLOOR * unit
        )
        following = networks.target(batch.next_observation, key.fold("target"))
        entropy = temperature * soft_policy(following, batch.next_mask).entropy()
        reward = batch.reward + self.settings.munchausen_scale * bonus + batch.discount * entropy
        policy = tf.nn.softmax(legal_only(following.q / temperature, batch.next_mask))
        return Target(reward, batch.discount, following, policy)


def _reward_unit(networks: Networks) -> Any:
    return getattr(networks.online.heads.get("q"), "reward_unit", 1.0)
