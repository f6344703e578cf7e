"""What the off-policy agents for Box actions share: an actor in the units of the bounds, and twin critics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hvd_rl.agents.agent import Agent, Loss
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import HuberSettings, OffPolicySettings, TargetSettings
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
from hvd_rl.networks.distributions import Gaussian
from hvd_rl.networks.outputs import ActingKey, Decision, Values
from hvd_rl.networks.td_losses import huber
from hvd_rl.networks.weights import Weights, head_names, head_of
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import reward_scale
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.heads.critics import Critics
    from hvd_rl.networks.network import Network

LOG_DEVIATION_RANGE = (-5.0, 2.0)
_DEFAULT_HEAD_WIDTHS = [256, 256]
_WIDTH_OF_BOUNDS = 2.0  # in `ActionUnits`
_WARM_LOG_DEVIATION = -1.6  # a SAC that starts from an actor without deviations has 0.2 in every state


class Actor(Agent):
    """An agent whose head `policy` acts in the `ActionUnits` of its head `units`.

    They all have these two heads, so each can start from another's weights.
    """

    policy_outputs = 1  # for each element of an action

    @property
    def can_sample(self) -> bool:
        return True

    def takes(self, action: ActionSpec) -> bool:
        return action.continuous

    def shared_layers(self, torso: str, hidden: int) -> int:
        """Shares nothing of an MLP, and all of any other network."""
        return 0 if torso == "mlp" else hidden

    def head_widths(self, widths: list[int]) -> list[int]:
        """Returns widths that include hidden layers, without which a critic would be linear in the action."""
        features, *hidden = widths
        return [features, *(hidden or _DEFAULT_HEAD_WIDTHS)]

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.action_units import ActionUnits
        from hvd_rl.networks.heads.policy_heads import PolicyHead

        heads: dict[str, Any] = {"units": ActionUnits(action)} if action.continuous else {}
        policy_widths = [*self.head_widths(widths), self.policy_outputs * action.count]
        heads["policy"] = PolicyHead(policy_widths, layer_norm=self.settings.layer_norm)
        return heads

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        if "units" not in networks[0].heads:
            return
        actions = buffer.arrays["action"][buffer.usable_slots()]
        shard_extremes = [actions.min(0).tolist(), actions.max(0).tolist()] if len(actions) else []
        extremes = np.array([row for rows in ranks.gather(shard_extremes) for row in rows])
        for network in networks:
            network.heads["units"].fit(extremes.min(0), extremes.max(0))

    def warm_start(self, network: Network, weights: Weights, place: str) -> None:
        """Takes another agent's torso and actor, and its critics if they are of one kind. The rest starts afresh."""
        same_critics = _critic_names(weights) == _critic_names(network.named_weights)
        if "units" in network.heads and not (same_critics and head_names(weights) == list(network.heads)):
            taken_heads = [None, "units", "policy"]  # None stands for the torso
            if same_critics:
                taken_heads.append("critics")
            fresh = network.state_dict()
            taken = {name: array for name, array in weights.items() if head_of(name) in taken_heads}
            for name in network.heads["policy"].output_names:
                name = f"heads/policy/{name}"
                if name in taken:
                    taken[name] = _with_policy_outputs(taken[name], fresh[name].shape[-1])
            weights = {
                name: array for name, array in fresh.items() if head_of(name) not in taken_heads
            } | taken
        network.load_state_dict(weights, place)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        action = self.choose(network, network.features(observation), key.draws if key else None)
        return Decision(network.heads["units"].to_env(action), Values())

    def choose(self, network: Network, features: tf.Tensor, draws: tf.Tensor | None = None) -> tf.Tensor:
        """Returns an action in `ActionUnits`: the best, or one that explores by uniform `draws`."""
        policy = self.gaussian(network, features)
        return policy.mode() if draws is None else policy.sample(draws)

    def gaussian(self, network: Network, features: tf.Tensor) -> Gaussian:
        """Returns the policy. Only its mean is squashed, so a logged action on a bound has a finite density."""
        heads = network.heads
        mean = heads["units"].squash(heads["policy"](features, None))
        log_deviation = tf.clip_by_value(heads["log_deviation"].value, *LOG_DEVIATION_RANGE)
        return Gaussian(tf.concat([mean, tf.zeros_like(mean) + log_deviation], -1))


def _critic_names(names: Iterable[str]) -> set[str]:
    return {name for name in names if head_of(name) == "critics"}


def _with_policy_outputs(array: np.ndarray, outputs: int) -> np.ndarray:
    """Returns an output layer's kernel or bias with SAC's log deviations, which follow the means, cut or added."""
    if array.shape[-1] == 2 * outputs:
        return array[..., :outputs]
    if 2 * array.shape[-1] == outputs:
        is_bias = array.ndim == 1
        return np.concatenate([array, np.full_like(array, _WARM_LOG_DEVIATION if is_bias else 0)], -1)
    return array


class ActorWithCritics(Actor):
    """An actor with twin critics. Only the critics train the torso, whose features an actor's loss would distort."""

    class Settings(HuberSettings, TargetSettings, OffPolicySettings):
        pass

    settings: Settings
    defaults: ClassVar[Mapping[str, Any]] = {
        "agent.huber_delta": None,
        "agent.target_period_updates": 1,
        "agent.target_step": 0.005,
        "exploration.initial_epsilon": 0.0,
        "exploration.final_epsilon": 0.0,
        "optimizer.max_gradient_norm": None,
    }
    has_target = True
    offline_alternatives: ClassVar[str | None] = (
        None  # the agents to suggest, if this one is unfit for a dataset
    )

    def cautions(self, config: Config) -> Iterator[Problem]:
        if self.offline_alternatives and not config.online:
            yield Problem(
                "agent.name",
                f"offline, {self.name} favours actions that the log says nothing of. "
                f"Use {self.offline_alternatives}.",
            )
        yield from super().cautions(config)

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.critics import Critics, DiscreteCritics

        heads = super().heads(widths, action)
        features, *hidden = self.head_widths(widths)
        layer_norm = self.settings.layer_norm
        if action.discrete:
            heads["q"] = DiscreteCritics([features, *hidden, action.count], layer_norm=layer_norm)
        else:
            heads["critics"] = Critics([features + action.count, *hidden, 1], layer_norm=layer_norm)
        return heads

    def critics(self, network: Network) -> Critics:
        return network.heads["q" if network.has_q_values else "critics"]

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        super().fit_to_data(networks, buffer, ranks)
        scale = reward_scale(buffer, ranks, self.settings.gamma, self.settings.reward_clip)
        for network in networks:
            self.critics(network).reward_scale.assign(scale)

    def in_units(self, network: Network, action: tf.Tensor) -> tf.Tensor:
        """Returns a stored action as actors and critics have it."""
        return network.heads["units"].from_env(action) if "units" in network.heads else action

    def within_reach(self, network: Network, features: tf.Tensor, batch: Batch) -> tf.Tensor | float:
        """Returns `reaches` for the actor's best action."""
        return self.reaches(network, self.choose(network, features), self.in_units(network, batch.action))

    def reaches(self, network: Network, action: tf.Tensor, stored_action: tf.Tensor) -> tf.Tensor | float:
        """Returns 1 for each sample, but 0 where the action is further from the stored one than bounds could be.

        Beyond their data critics may rise without end, and an actor that nothing bounds would follow them.
        """
        if not network.task.action.open_sides.any():
            return 1.0
        is_near = tf.abs(action - stored_action) <= _WIDTH_OF_BOUNDS
        return tf.cast(tf.reduce_all(is_near, axis=-1), tf.float32)

    def action_value(self, network: Network, observation: Any, action: tf.Tensor) -> tf.Tensor:
        """Returns the lower critic's value of stored actions, in the rewards' own unit."""
        critics = self.critics(network)
        lower_q = critics.lower(network.features(observation), self.in_units(network, action))
        return network.as_return(lower_q / critics.reward_scale)

    def critic_loss(self, network: Network, features: tf.Tensor, batch: Batch, next_value: tf.Tensor) -> Loss:
        """Returns the loss by which both critics learn reward + discount * next_value."""
        q = tf.stack(self.critics(network)(features, self.in_units(network, batch.action)))
        return self.regression_loss(network, q, batch, next_value)

    def regression_loss(self, network: Network, q: tf.Tensor, batch: Batch, next_value: tf.Tensor) -> Loss:
        """Returns `critic_loss`, given the critics' values of the batch's actions, [2, batch]."""
        critics = self.critics(network)
        target = tf.stop_gradient(critics.reward_scale * batch.reward + batch.discount * next_value)
        losses = tf.reduce_sum(huber(target - q, self.settings.huber_delta), axis=0)
        q_mean = network.as_return(tf.reduce_mean(q, axis=0) / critics.reward_scale)
        metrics = {"td_loss": losses, "q_mean": q_mean}
        return Loss(losses, tf.reduce_mean(tf.abs(target - q), axis=0), metrics)
