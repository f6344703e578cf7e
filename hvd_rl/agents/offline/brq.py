"""Behaviour-regularised Q-learning, whose policy maximises Q + weight * log(the behaviour policy's probability).

The penalty is that of Wu et al. (2019), but it stays out of the Q-values, which remain the policy's mean returns.
Policies of several weights are learned side by side, so that held-out episodes can choose among them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from hvd_rl.agents.agent import Agent, Candidate, Loss, Networks
from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import NonNegative, Positive
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
from hvd_rl.networks.masking import best_action, cross_entropy, legal_only, of_action
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import Target, continuing_weight
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import buffer_units, return_bounds, return_bounds_by_ending, stored_steps
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_BEHAVIOUR_WEIGHTS = (0.003, 0.03, 0.1, 0.3, 1.0, 10.0)  # the last all but copies the behaviour policy

# An action is ruled out if the behaviour policy gives it less than a cutoff. That begins as the lower of this
# probability and this share of a uniform policy's.
_CUTOFF_PROBABILITY = 0.01
_CUTOFF_SHARE_OF_UNIFORM = 0.04
# The model gives an action that was never possible a small probability too. So the cutoff learns to rise, by up
# to `agent.cutoff_rise`, until this share of the logged actions lies below it.
_SHARE_BELOW_CUTOFF = 0.004
_CUTOFF_PACE = 4.0  # speeds that up, since a weight moves by only about the learning rate in each update
_RULED_OUT = -1e29


def _initial_log_cutoff(actions: int) -> float:
    return math.log(min(_CUTOFF_PROBABILITY, _CUTOFF_SHARE_OF_UNIFORM / actions))


class BRQ(DQN):
    name = "brq"
    strength_key = "agent.behaviour_weight"

    class Settings(DQN.Settings):
        behaviour_weight: NonNegative | None = None
        """How conservative `brq` is, in reward deviations. Default: it learns several, for `train.pick_policy`."""
        rewards_by_ending: bool = True
        """`brq` learns the rewards of steps that end an episode apart from the others', which takes out noise."""
        td_weight: Positive = 10.0
        """Weight of `brq`'s temporal-difference loss, beside those of its model of a step."""
        cutoff_rise: Annotated[float, Field(ge=1, le=25)] = 1.0
        """By up to this factor `brq` raises the probability below which it rules an action out."""
        feature_penalty: NonNegative = 0.08
        """Weight of a lasso on the gates of `agent.feature_bins`, which is divided by the root of the log's steps."""

    settings: Settings
    defaults = NO_EXTRA_TERMS | {"agent.double": True}
    # Online these stay open, since an env may pay what its log never did.
    _return_bounds = (-math.inf, math.inf)
    _never_terminates = False
    _gate_penalty = 0.0

    @property
    def behaviour_weights(self) -> tuple[float, ...]:
        """The weight of each policy that it learns, from the boldest on."""
        if self.settings.behaviour_weight is not None:
            return (self.settings.behaviour_weight,)
        return (0.0,) if self.settings.loss else _BEHAVIOUR_WEIGHTS

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | {"agent.value_rescaling": ""}

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        if self.settings.value_rescaling:
            reason = Agent.refused_keys["agent.value_rescaling"]
            yield Problem("agent.value_rescaling", reason.format(agent=self.settings.name))
        if self.settings.munchausen_scale:
            yield Problem(
                "agent.munchausen_scale", "brq and Munchausen each replace the choice of the next action."
            )

    def open_questions(self, config: Config) -> Iterator[Problem]:
        if self.settings.recurrent and len(self.behaviour_weights) > 1:
            yield Problem(
                "agent.memory",
                "held-out episodes cannot judge a recurrent policy, so brq cannot pick how far to stray from the "
                f"log. Set agent.behaviour_weight, from {_BEHAVIOUR_WEIGHTS[0]:g}, the boldest, to "
                f"{_BEHAVIOUR_WEIGHTS[-1]:g}, which all but copies the log.",
            )

    def takes(self, action: ActionSpec) -> bool:
        return action.discrete

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import QHead
        from hvd_rl.networks.heads.step_model import StepModelHead

        return {
            "q": QHead(self.settings, widths, action.count, len(self.behaviour_weights)),
            "step": StepModelHead(
                widths,
                action.count,
                layer_norm=self.settings.layer_norm,
                by_ending=self.settings.rewards_by_ending,
            ),
        }

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        super().fit_to_data(networks, buffer, ranks)
        gamma = self.settings.gamma
        units = buffer_units(buffer, gamma, self.settings.reward_clip, ranks)
        rewards, terminal, _ = stored_steps(buffer, gamma, self.settings.reward_clip)
        if self.settings.rewards_by_ending:
            low, high = return_bounds_by_ending(rewards / buffer.reward_scale, terminal, gamma, ranks)
        else:
            low, high = return_bounds(rewards / buffer.reward_scale, gamma, ranks)
        self._return_bounds = (low + buffer.value_offset, high + buffer.value_offset)
        self._never_terminates = self.settings.fit_units and not units.terminal_share
        self._gate_penalty = self.settings.feature_penalty / math.sqrt(sum(ranks.gather(len(buffer))))
        odds_of_continuing = (
            (1.001 - units.terminal_share) / (units.terminal_share + 0.001) if gamma else 0.001
        )
        for network in networks:
            network.heads["step"].means.assign([units.mean_reward, math.log(odds_of_continuing)])

    def candidates(self, network: Network) -> list[Candidate]:
        weights = network.state_dict()
        if len(self.behaviour_weights) == 1:
            return [Candidate(weights, *self.behaviour_weights)]
        return [
            Candidate(weights | {"heads/q/choice": np.array(index, np.float32)}, behaviour_weight)
            for index, behaviour_weight in reversed(list(enumerate(self.behaviour_weights)))
        ]

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        values = network(observation, key.noise if key else None)
        if self.settings.loss:  # the user's loss has trained no model of the behaviour policy
            return Decision(self.greedy_action(values, mask), values)
        weight = network.heads["q"].chosen(tf.constant(self.behaviour_weights)[:, None])
        scores = values.q + self._behaviour_bonus(network, values.features, mask, weight)
        return Decision(best_action(scores, mask), values)

    def _behaviour_bonus(
        self, network: Network, features: tf.Tensor, mask: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        """Returns what is added to Q for the choice of an action.

        Shapes: weights [policies, 1]; returns [batch * policies, actions].
        """
        step_model = network.heads["step"]
        unit = network.heads["q"].reward_deviation
        logits = legal_only(step_model.predict(features, unit).behaviour_logits, mask)
        actions = logits.shape[-1]
        log_prob = tf.nn.log_softmax(logits)
        rise = tf.minimum(tf.nn.relu(_CUTOFF_PACE * step_model.cutoff), math.log(self.settings.cutoff_rise))
        if weights.shape[0] > 1:
            log_prob = log_prob[:, None]
        bonus = tf.where(
            log_prob >= _initial_log_cutoff(actions) + rise, weights * unit * log_prob, _RULED_OUT
        )
        return tf.reshape(bonus, [-1, actions])

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        """Returns the step model's losses plus the mean temporal-difference loss of the policies."""
        online = networks.online
        features = online.features(batch.observation)
        unit = online.heads["q"].reward_deviation
        terminal = tf.cast(batch.discount == 0, tf.float32)

        step_model = online.heads["step"]
        predicted = step_model.predict(features, unit)
        reward = of_action(predicted.rewards, batch.action)
        continuing_logit = of_action(predicted.continuing_logits, batch.action)
        final_reward = of_action(predicted.final_rewards, batch.action)
        by_ending = self.settings.rewards_by_ending
        reward_of_step = tf.where(terminal > 0, final_reward, reward) if by_ending else reward
        model_losses = {
            "imitation_loss": _imitation_loss(predicted.behaviour_logits, step_model.cutoff, batch),
            "reward_loss": 0.5 * tf.square((reward_of_step - batch.reward) / unit),
            "ending_loss": tf.nn.sigmoid_cross_entropy_with_logits(1 - terminal, continuing_logit),
        }

        step_weight = tf.ones_like(terminal)
        if self.settings.head == "scalar":  # a distribution needs the rewards and endings as they came
            continuing = tf.stop_gradient(tf.sigmoid(continuing_logit))
            if self._never_terminates:  # The model's least error would be multiplied by the whole of a value.
                continuing = tf.ones_like(continuing)
            if by_ending:
                reward = continuing * reward + (1 - continuing) * final_reward
            batch = self._in_expectation(batch, reward, continuing)
            step_weight = continuing_weight(terminal, continuing)

        td_losses, errors, metrics = self._td_loss_of_each_policy(networks, features, batch, key)
        metrics = {name: online.heads["q"].chosen(values) for name, values in metrics.items()}
        step_weight *= self.settings.td_weight
        losses = step_weight * self._mean_over_policies(td_losses) + tf.add_n([*model_losses.values()])
        for encoding in online.table_encodings:
            losses += self._gate_penalty * tf.reduce_sum(encoding.gates)
        return Loss(losses, self._mean_over_policies(errors), metrics | model_losses)

    def _td_loss_of_each_policy(
        self, networks: Networks, features: tf.Tensor, batch: Batch, key: Key
    ) -> Loss:
        """Returns tensors of [batch * policies]. Each policy bootstraps from the action that it would take."""
        settings = self.settings
        online = networks.online
        q_head = online.heads["q"]
        for_each_policy = self._for_each_policy

        next_features = online.features(batch.next_observation)
        target_features = networks.target.features(batch.next_observation)
        next_values = networks.target.heads["q"](target_features, key.fold("target"))
        scores = q_head(next_features, key.fold("chooser")).q if settings.double else next_values.q
        weights = tf.constant(self.behaviour_weights)[:, None]
        scores += self._behaviour_bonus(online, next_features, batch.next_mask, weights)
        next_policy = tf.one_hot(best_action(scores, for_each_policy(batch.next_mask)), scores.shape[-1])
        if not settings.has_bins:  # whose support bounds it already
            offset = online.as_return(0.0)
            low, high = ((bound - offset) / online.in_reward_unit(1.0) for bound in self._return_bounds)
            next_values = next_values._replace(atoms=tf.clip_by_value(next_values.atoms, low, high))

        values = q_head(features, key.fold("online"))
        if settings.head == "implicit":
            values = values._replace(fractions=for_each_policy(values.fractions))
        target = Target(
            for_each_policy(batch.reward), for_each_policy(batch.discount), next_values, next_policy
        )
        return self.td_loss(
            networks, values, for_each_policy(batch.action), for_each_policy(batch.mask), target
        )

    def _for_each_policy(self, column: tf.Tensor) -> tf.Tensor:
        return tf.repeat(column, len(self.behaviour_weights), axis=0)

    def _mean_over_policies(self, column: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.reshape(column, [-1, len(self.behaviour_weights)]), axis=1)

    def _in_expectation(self, batch: Batch, reward: tf.Tensor, continuing: tf.Tensor) -> Batch:
        """Returns the steps with their mean reward and their chance of continuing, in place of the logged ones.

        Q-learning would feed on the noise in those. A terminal step has no next state, so its own stands in.
        """
        terminal = batch.discount == 0

        def successor(current: tf.Tensor, next_value: tf.Tensor) -> tf.Tensor:
            return tf.where(tf.reshape(terminal, [-1] + [1] * (current.shape.rank - 1)), current, next_value)

        full_discount = self.settings.gamma**self.settings.n_step
        return batch._replace(
            reward=tf.stop_gradient(reward),
            discount=continuing * tf.where(terminal, full_discount, batch.discount),
            next_observation=tf.nest.map_structure(successor, batch.observation, batch.next_observation),
            next_mask=successor(batch.mask, batch.next_mask),
        )


def _imitation_loss(logits: tf.Tensor, cutoff: tf.Variable, batch: Batch) -> tf.Tensor:
    """Returns the cross-entropy to the logged action, plus the quantile loss that trains the cutoff."""
    surprise = cross_entropy(logits, batch.action, batch.mask)
    log_cutoff = _initial_log_cutoff(logits.shape[-1]) + _CUTOFF_PACE * cutoff
    above_cutoff = -tf.stop_gradient(surprise) - log_cutoff
    return surprise + _SHARE_BELOW_CUTOFF * above_cutoff + tf.nn.relu(-above_cutoff)
