"""Behaviour-regularised Q-learning: the policy maximises Q + weight * log(the logger's probability).

The penalty is that of Wu et al. (2019), but stays out of the Q-values, which remain the policy's mean returns.
Policies of several weights are learned side by side, so that held-out episodes can choose among them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.agent import Loss, Networks, Problems
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.masking import best_action, cross_entropy, legal_only, of_action
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import Target, continuing_weight
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import return_bounds, store_units, stored_steps
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_WEIGHTS = (0.003, 0.03, 0.1, 0.3, 1.0, 10.0)  # the last all but copies the logger
# An action is ruled out below this chance under the logger, or below this share of a uniform policy's.
_LEAST_CHANCE, _LEAST_SHARE = 0.01, 0.04
# The model gives an action that was never possible a small chance too. So the cutoff rises, by up to this
# factor, until this share of the logged actions lies below it.
_MOST_RISE, _SHARE_BELOW = 5.0, 0.004
_CUTOFF_PACE = 4.0  # a weight moves by about the learning rate in each update


def _log_least(actions: int) -> float:
    return math.log(min(_LEAST_CHANCE, _LEAST_SHARE / actions))


class BRQ(DQN):
    name, defaults = "brq", DQN.plain | {"agent.double": True}
    _bounds = (-math.inf, math.inf)  # of any return; an env may pay what its log never did

    @property
    def behaviour_weights(self) -> tuple[float, ...]:
        if self.settings.behaviour_weight is not None:
            return (self.settings.behaviour_weight,)
        return (0.0,) if self.settings.loss else _WEIGHTS

    def problems(self, config: Config) -> Problems:
        yield from super().problems(config)
        if self.settings.munchausen_scale:
            yield "agent.munchausen_scale", "brq and Munchausen each replace the choice of the next action."

    def cautions(self, config: Config) -> Problems:
        if self.settings.memory != "none" and len(self.behaviour_weights) > 1:
            yield (
                "agent.memory",
                "held-out episodes cannot judge a policy with memory, so brq takes its boldest, which may stray far "
                f"from what the log shows. Set agent.behaviour_weight, from {_WEIGHTS[0]:g} to {_WEIGHTS[-1]:g}.",
            )
        yield from super().cautions(config)

    def used_keys(self, config: Config) -> set[str]:
        return (super().used_keys(config) - {"agent.value_rescaling"}) | {"agent.behaviour_weight"}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import QHead, StepModelHead

        return {
            "q": QHead(self.settings, widths, action.count, len(self.behaviour_weights)),
            "step": StepModelHead(widths, action.count, layer_norm=self.settings.layer_norm),
        }

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        super().fit_to_data(networks, buffer, ranks)
        units = store_units(buffer, self.settings.gamma, self.settings.reward_clip, ranks)
        self._bounds = return_bounds(
            stored_steps(buffer, self.settings.reward_clip)[0], self.settings.gamma, ranks
        )
        odds = (1.001 - units.ending) / (units.ending + 0.001) if self.settings.gamma else 0.001
        for network in networks:
            network.heads["step"].means.assign([units.mean_reward, math.log(odds)])

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        values: Any = network(observation, key.noise if key else None)
        if self.settings.loss:  # which has trained no model of the logger
            return Decision(self.best(values, mask), values)
        head = network.heads["q"]
        weight = head.chosen(tf.constant(self.behaviour_weights)[:, None])
        return Decision(
            best_action(values.q + self._bonus(network, values.features, mask, weight), mask), values
        )

    def _bonus(self, network: Network, features: tf.Tensor, mask: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        """What is added to Q for the choice of an action."""
        unit = network.heads["q"].reward_unit
        logits = legal_only(network.heads["step"].predict(features, unit)[0], mask)
        log_chance, least = tf.nn.log_softmax(logits), _log_least(logits.shape[-1])
        rise = tf.minimum(tf.nn.relu(_CUTOFF_PACE * network.heads["step"].cutoff), math.log(_MOST_RISE))
        if weight.shape[0] > 1:
            log_chance = log_chance[:, None]
        bonus = tf.where(log_chance >= least + rise, weight * unit * log_chance, -1e29)
        return tf.reshape(bonus, [-1, logits.shape[-1]])

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        settings, online, policies = self.settings, networks.online, len(self.behaviour_weights)
        head, features = online.heads["q"], online.features(batch.observation)
        unit, terminal = head.reward_unit, tf.cast(batch.discount == 0, tf.float32)
        logits, rewards, goes_on = online.heads["step"].predict(features, unit)
        reward, goes_on = of_action(rewards, batch.action), of_action(goes_on, batch.action)
        surprise = cross_entropy(logits, batch.action, batch.mask)
        cutoff = _log_least(logits.shape[-1]) + _CUTOFF_PACE * online.heads["step"].cutoff
        above = -tf.stop_gradient(surprise) - cutoff
        model = {
            "imitation_loss": surprise + _SHARE_BELOW * above + tf.nn.relu(-above),  # with a quantile's loss
            "reward_loss": 0.5 * tf.square((reward - batch.reward) / unit),
            "ending_loss": tf.nn.sigmoid_cross_entropy_with_logits(1 - terminal, goes_on),
        }
        weight = tf.ones_like(terminal)
        if settings.head == "scalar":  # a distribution needs the rewards and endings as they came
            chance = tf.stop_gradient(tf.sigmoid(goes_on))
            batch, weight = self._in_expectation(batch, reward, chance), continuing_weight(terminal, chance)

        def each(column: tf.Tensor) -> tf.Tensor:
            return tf.repeat(column, policies, axis=0)

        def mean(column: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.reshape(column, [-1, policies]), axis=1)

        later = online.features(batch.next_observation)
        following = networks.target.heads["q"](
            networks.target.features(batch.next_observation), key.fold("target")
        )
        scores = head(later, key.fold("chooser")).q if settings.double else following.q
        scores += self._bonus(online, later, batch.next_mask, tf.constant(self.behaviour_weights)[:, None])
        chosen = tf.one_hot(best_action(scores, each(batch.next_mask)), scores.shape[-1])
        if settings.head != "categorical":  # whose support bounds it
            following = following._replace(atoms=tf.clip_by_value(following.atoms, *self._bounds))
        values = head(features, key.fold("online"))
        if settings.head == "implicit":
            values = values._replace(fractions=each(values.fractions))
        target = Target(each(batch.reward), each(batch.discount), following, chosen)
        losses, errors, metrics = self.td_loss(values, each(batch.action), each(batch.mask), target, unit)
        metrics = {name: head.chosen(value) for name, value in metrics.items()}
        return Loss(weight * mean(losses) + tf.add_n([*model.values()]), mean(errors), metrics | model)

    def _in_expectation(self, batch: Batch, reward: tf.Tensor, chance: tf.Tensor) -> Batch:
        """The step with its mean reward and its chance of going on, whose noise Q-learning would feed on."""
        terminal = batch.discount == 0

        def onward(own: tf.Tensor, following: tf.Tensor) -> tf.Tensor:
            return tf.where(tf.reshape(terminal, [-1] + [1] * (own.shape.rank - 1)), own, following)

        return batch._replace(
            reward=tf.stop_gradient(reward),
            discount=chance * tf.where(terminal, self.settings.gamma**self.settings.n_step, batch.discount),
            next_observation=tf.nest.map_structure(onward, batch.observation, batch.next_observation),
            next_mask=onward(batch.mask, batch.next_mask),
        )
