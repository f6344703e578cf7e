"""DQN (Mnih et al., 2015) on any head, with Double Q-learning, Munchausen's bonus and CQL's penalty as options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from hvd_rl.agents.agent import Agent, Loss, Networks
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import CutSettings, OffPolicySettings, QHeadSettings, TargetSettings
from hvd_rl.config.section import Fraction, NonNegative, Positive
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
from hvd_rl.networks.branches import Branches, action_value
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.masking import best_action, cross_entropy, legal_only, of_action
from hvd_rl.networks.outputs import ActingKey, Decision, Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import SPARE_BINS, TD_LOSSES, Target, TdLoss, shares_outside_range
from hvd_rl.networks.weights import Weights
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import buffer_units
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

# The defaults of every variant begin with these, so that a preset's terms do not carry over to another name.
NO_EXTRA_TERMS = {"agent.munchausen_scale": 0.0, "agent.cql_weight": 0.0}
_LOWEST_MUNCHAUSEN_BONUS = -1.0


class DQN(Agent):
    name = "dqn"

    class Settings(QHeadSettings, CutSettings, TargetSettings, OffPolicySettings):
        double: bool = False
        """Double Q-learning: the online network chooses the next action, and the target network scores it."""
        munchausen_scale: Fraction = 0.0
        """Weight of the log-policy bonus (alpha); 0 turns Munchausen off."""
        munchausen_temperature: Positive = 0.03
        """Temperature of the Munchausen policy (tau)."""
        cql_weight: NonNegative = 0.0
        """Weight of the conservative penalty; 0 turns it off."""

    settings: Settings
    defaults: ClassVar[Mapping[str, Any]] = NO_EXTRA_TERMS | {"agent.head": "scalar"}
    has_target = True
    named_for_head = False  # if so, another head under its name is a mistake

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.cuts_returns = settings.cut_returns and settings.n_step > 1
        # These three have constants that were chosen for rewards of about 1.
        self.learns_in_return_deviations = not (
            settings.munchausen_scale or settings.cql_weight or settings.value_rescaling
        )

    def problems(self, config: Config) -> Iterator[Problem]:
        settings = self.settings
        if self.named_for_head and settings.head != self.defaults["agent.head"]:
            yield Problem(
                "agent.head",
                f"{settings.name} is DQN with the {self.defaults['agent.head']} head. "
                "Use agent.name=dqn for another.",
            )
        low, high = settings.value_min, settings.value_max
        if settings.has_bins and low is not None and high is not None and low >= high:
            yield Problem("agent.value_max", f"must exceed agent.value_min, which is {low:g}.")
        fewest_atoms = {"categorical": 2, "hl_gauss": 2 + 2 * SPARE_BINS}.get(settings.head, 1)
        if settings.atom_count < fewest_atoms:
            yield Problem("agent.atoms", f"the {settings.head} head needs at least {fewest_atoms} atoms.")
        if settings.munchausen_scale and settings.double:
            yield Problem(
                "agent.double", "Munchausen averages over next actions, so there is no choice to decouple."
            )
        if settings.value_rescaling and settings.scale_rewards:
            yield Problem(
                "agent.value_rescaling",
                "it and agent.scale_rewards each set the unit of errors. Turn one off.",
            )
        yield from super().problems(config)

    def unused_keys(self) -> dict[str, str]:
        head = self.settings.head
        if self.settings.has_bins:
            keys = ["agent.huber_delta", "agent.scale_rewards"]
        else:
            keys = ["agent.value_min", "agent.value_max"]
        if head == "scalar":
            keys.append("agent.atoms")
        unused = dict.fromkeys(keys, f"with the {head} head")
        if not self.settings.munchausen_scale:
            unused["agent.munchausen_temperature"] = "while agent.munchausen_scale is 0"
        return unused

    def takes(self, action: ActionSpec) -> bool:
        return action.box is None

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import QHead

        return {"q": QHead(self.settings, widths, action.count)}

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        if getattr(networks[0].heads.get("q"), "units", None) is not None:
            units = buffer_units(buffer, self.settings.gamma, self.settings.reward_clip, ranks)
            for network in networks:
                network.heads["q"].units.assign([units.reward, units.offset, units.spread])

    def warm_start(self, network: Network, weights: Weights, place: str) -> None:
        """Carries the Q-values over, whether or not either run scales its rewards or learns several policies."""
        from hvd_rl.networks.heads.q_transfer import with_same_q_values

        network.load_state_dict(with_same_q_values(network, weights), place)

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        values = network(observation, key.noise if key else None)
        spec = network.task.action
        action = self._best_action(values, mask, spec)
        if spec.counts:
            values = values._replace(q=Branches(spec).beside(values.q, action))
        return Decision(action, values)

    def _best_action(self, values: Values, mask: tf.Tensor, spec: ActionSpec) -> tf.Tensor:
        return Branches(spec).best_action(values.q, mask) if spec.counts else self.greedy_action(values, mask)

    def greedy_action(self, values: Values, mask: tf.Tensor) -> tf.Tensor:
        return best_action(values.q, mask)

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        return self.loss_of(networks.online(batch.observation, key.fold("online")), networks, batch, key)

    def loss_of(self, values: Values, networks: Networks, batch: Batch, key: Key) -> Loss:
        """Returns the loss, given the online network's `values` at the batch's observations."""
        if self.settings.munchausen_scale:
            target = self._munchausen_target(values, networks, batch, key)
        else:
            target = self._greedy_target(networks, batch, key)
        return self.td_loss(networks, values, batch.action, batch.mask, target)

    def td_loss(
        self, networks: Networks, values: Values, action: tf.Tensor, mask: tf.Tensor, target: Target
    ) -> Loss:
        """Returns the head's temporal-difference loss and the conservative penalty."""
        spec = networks.online.task.action
        if not spec.counts:
            return self._discrete_td_loss(networks, values, action, mask, target)
        branches = Branches(spec)
        folded = branches.folded_loss_inputs(values, action, mask, target, self.settings)
        losses, priorities, metrics = tf.nest.map_structure(
            lambda rows: tf.reduce_mean(branches.by_sample(rows), axis=1),
            self._discrete_td_loss(networks, *folded),
        )
        q_mean = networks.online.as_return(action_value(values.q, action, spec))
        return Loss(losses, priorities, metrics | {"q_mean": q_mean})

    def _discrete_td_loss(
        self, networks: Networks, values: Values, action: tf.Tensor, mask: tf.Tensor, target: Target
    ) -> Loss:
        settings = self.settings
        q_mean = networks.online.as_return(of_action(values.q, action))
        unit = _unit_of_errors(networks)
        if tf.is_tensor(unit):
            values = _divided(values, unit)
            next_values = _divided(target.values, unit)
            target = target._replace(reward=target.reward / unit, values=next_values)
        losses, priorities = self.head_loss(values, action, target)
        metrics = {"td_loss": losses, "q_mean": q_mean}
        if settings.fits_range:
            metrics |= shares_outside_range(values.support, target, settings)
        if settings.cql_weight:
            # How far the soft maximum of Q exceeds Q of the logged action (Kumar et al., 2020).
            metrics["cql_penalty"] = cross_entropy(values.q, action, mask)
            losses += settings.cql_weight * metrics["cql_penalty"]
        return Loss(losses, priorities, metrics)

    def head_loss(self, values: Values, action: tf.Tensor, target: Target) -> TdLoss:
        return TD_LOSSES[self.settings.head](values, action, target, self.settings)

    def bonus_q(self, values: Values, networks: Networks, batch: Batch, key: Key) -> tf.Tensor:
        """Returns the Q-values of the policy whose log-probability is Munchausen's bonus."""
        return networks.target(batch.observation, key.fold("bonus")).q

    def _greedy_target(self, networks: Networks, batch: Batch, key: Key) -> Target:
        next_values = networks.target(batch.next_observation, key.fold("target"))
        choosing_values = next_values
        if self.settings.double:
            choosing_values = networks.online(batch.next_observation, key.fold("chooser"))
        spec = networks.online.task.action
        next_action = self._best_action(choosing_values, batch.next_mask, spec)
        if spec.counts:
            next_policy = Branches(spec).one_hot(next_action)
        else:
            next_policy = tf.one_hot(next_action, next_values.q.shape[-1])
        return Target(batch.reward, batch.discount, next_values, next_policy)

    def _munchausen_target(self, values: Values, networks: Networks, batch: Batch, key: Key) -> Target:
        """Returns the target of soft Q-learning, with the action's log-probability added to the reward."""
        unit = _unit_of_errors(networks)
        temperature = self.settings.munchausen_temperature * unit
        action_spec = networks.online.task.action

        q = self.bonus_q(values, networks, batch, key)
        log_prob = distribution(q / temperature, batch.mask, action_spec).log_prob(batch.action)
        bonus = tf.maximum(temperature * log_prob, _LOWEST_MUNCHAUSEN_BONUS * unit)

        next_values = networks.target(batch.next_observation, key.fold("target"))
        entropy = (
            temperature * distribution(next_values.q / temperature, batch.next_mask, action_spec).entropy()
        )
        reward = batch.reward + self.settings.munchausen_scale * bonus + batch.discount * entropy
        if action_spec.counts:
            next_policy = Branches(action_spec).softmax(next_values.q / temperature, batch.next_mask)
        else:
            next_policy = tf.nn.softmax(legal_only(next_values.q / temperature, batch.next_mask))
        return Target(reward, batch.discount, next_values, next_policy)


def _divided(values: Values, unit: tf.Tensor) -> Values:
    return Values(values.q / unit, values.atoms / unit, values.fractions)


def _unit_of_errors(networks: Networks) -> tf.Tensor | float:
    """Returns the log's reward deviation under `agent.scale_rewards`, and else 1."""
    return getattr(networks.online.heads.get("q"), "reward_deviation", 1.0)
