"""What the agents for Box actions share: an actor in the units of the bounds, and twin critics."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hvd_rl.agents.agent import Agent, Loss
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.datasets.spaces.task_matching import describe_actions
from hvd_rl.networks.distributions import Gaussian
from hvd_rl.networks.outputs import ActingKey, Decision, Values
from hvd_rl.networks.td_losses import huber
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import reward_scale
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_HEAD_UNITS = [256, 256]
LOG_DEVIATIONS = -5.0, 2.0
_REACH = 2.0  # from one bound to the other, in `ActionUnits`
_WARM_LOG_DEVIATION = -1.6  # of a SAC that starts from an actor which has none: 0.2 in every state


class Actor(Agent):
    """Its weights begin with the torso's, `units` and `policy`, so that each of its kind can start from another."""

    policy_outputs = 1  # for each element of an action

    @property
    def can_sample(self) -> bool:
        return True

    def takes(self, action: ActionSpec) -> bool:
        return bool(action.low)

    def _action_caution(self, action: ActionSpec) -> str | None:
        if not action.open_sides.any():
            return None
        return (
            f"{self.name} begins with actions of about size 1 where a bound is missing, and learns far larger or "
            f"smaller ones badly. The env has {describe_actions(action)}. Give its action space finite bounds."
        )

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {"evaluation.sample"}

    def shared_layers(self, torso: str, hidden: int) -> int:
        """Nothing of an MLP is shared, and all of any other network."""
        return 0 if torso == "mlp" else hidden

    def head_widths(self, widths: list[int]) -> list[int]:
        """A critic without hidden layers would be linear in the action."""
        return [widths[0], *(widths[1:] or _HEAD_UNITS)]

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.action_units import ActionUnits
        from hvd_rl.networks.heads.q_head import PolicyHead

        widths = [*self.head_widths(widths), self.policy_outputs * action.count]
        units = {"units": ActionUnits(action)} if action.low else {}
        return units | {"policy": PolicyHead(widths, layer_norm=self.settings.layer_norm)}

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        if "units" in networks[0].heads:
            actions = buffer.arrays["action"][buffer.usable_slots()]
            own = [actions.min(0).tolist(), actions.max(0).tolist()] if len(actions) else []
            extremes = np.array([row for rows in ranks.gather(own) for row in rows])
            for network in networks:
                network.heads["units"].fit(extremes.min(0), extremes.max(0))

    def warm_start(self, network: Network, arrays: list[np.ndarray], place: str) -> None:
        """From another agent it takes the actor, and the critics if both have them. The rest starts afresh."""
        own, count = network.arrays(), network.task.action.count

        def fits(pair: tuple[np.ndarray, np.ndarray]) -> bool:
            """SAC's actor has deviations after its means."""
            new, old = (array.shape for array in pair)
            return new == old or (new[:-1] == old[:-1] and {new[-1:], old[-1:]} == {(count,), (2 * count,)})

        shared = list(itertools.takewhile(fits, zip(own, arrays, strict=False)))
        of_actor = list(map(id, network.weights)).index(id(network.heads["policy"].weights[-1]))
        if "units" in network.heads and len(shared) > of_actor:
            for index, (new, old) in enumerate(shared):
                overlap = tuple(map(slice, np.minimum(new.shape, old.shape).astype(int)))
                own[index] = np.full_like(new, _WARM_LOG_DEVIATION if new.ndim == 1 else 0)
                own[index][overlap] = old[overlap]
            arrays = own
        network.load(arrays, place)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        action = self.choose(network, network.features(observation), key.draws if key else None)
        return Decision(network.heads["units"].to_env(action), Values())

    def choose(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None = None) -> tf.Tensor:
        """An action in `ActionUnits`: the best, or one that explores by uniform `draws`."""
        policy = self.gaussian(network, features)
        return policy.mode() if draws is None else policy.sample(draws)

    def gaussian(self, network: Network, features: tf.Tensor) -> Gaussian:
        """Only its mean is squashed, so a logged action on a bound has a finite log-probability."""
        heads = network.heads
        mean = heads["units"].squash(heads["policy"](features, None))
        log_deviation = tf.clip_by_value(heads["log_deviation"].weights[0], *LOG_DEVIATIONS)
        return Gaussian(tf.concat([mean, tf.zeros_like(mean) + log_deviation], -1))


class ActorWithCritics(Actor):
    """Only the critics train the torso, whose features an actor's loss would pull away from them."""

    has_target = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "agent.huber_delta": None,
        "agent.target_period_updates": 1,
        "agent.target_step": 0.005,
        "exploration.initial_epsilon": 0.0,
        "exploration.final_epsilon": 0.0,
        "optimizer.max_gradient_norm": None,
    }

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {"agent.huber_delta"}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Critics, DiscreteCritics

        heads, layer_norm = super().heads(widths, action), self.settings.layer_norm
        inputs, *hidden = self.head_widths(widths)
        if action.discrete:
            return heads | {"q": DiscreteCritics([inputs, *hidden, action.count], layer_norm=layer_norm)}
        return heads | {"critics": Critics([inputs + action.count, *hidden, 1], layer_norm=layer_norm)}

    def critics(self, network: Network) -> Any:
        return network.heads["q" if network.has_q_values else "critics"]

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        super().fit_to_data(networks, buffer, ranks)
        scale = reward_scale(buffer, ranks, self.settings.reward_clip)
        for network in networks:
            self.critics(network).reward_scale.assign(scale)

    def in_units(self, network: Network, action: tf.Tensor) -> tf.Tensor:
        """A stored action, as actors and critics have it."""
        return network.heads["units"].from_env(action) if "units" in network.heads else action

    def within_reach(self, network: Network, features: tf.Tensor, batch: Batch) -> tf.Tensor | float:
        """[batch]: 0 where the actor is further from the stored action than two bounds could be, else 1.

        Beyond their data critics may rise without end, and an actor that nothing bounds would follow them.
        """
        if not network.task.action.open_sides.any():
            return 1.0
        distance = tf.abs(self.choose(network, features) - self.in_units(network, batch.action))
        return tf.cast(tf.reduce_all(distance <= _REACH, axis=-1), tf.float32)

    def action_value(self, network: Network, observation: Any, action: tf.Tensor) -> tf.Tensor:
        """[batch]: the lower critic's, of actions as the store has them, in the rewards' own unit."""
        critics = self.critics(network)
        lower = critics.lower(network.features(observation), self.in_units(network, action))
        return lower / critics.reward_scale

    def critic_loss(self, network: Network, features: tf.Tensor, batch: Batch, following: tf.Tensor) -> Loss:
        """Both critics learn the reward and the discounted value `following` it."""
        critics = self.critics(network)
        target = tf.stop_gradient(critics.reward_scale * batch.reward + batch.discount * following)
        values = tf.stack(critics(features, self.in_units(network, batch.action)))
        losses = tf.reduce_sum(huber(target - values, self.settings.huber_delta), axis=0)
        metrics = {"td_loss": losses, "q_mean": tf.reduce_mean(values, axis=0) / critics.reward_scale}
        return Loss(losses, tf.reduce_mean(tf.abs(target - values), axis=0), metrics)
