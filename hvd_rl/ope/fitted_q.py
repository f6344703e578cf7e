"""Fitted Q evaluation (Le et al., 2019) of several policies at once, and of the behaviour policy.

A first network, the model, learns each step's mean reward and its probability of continuing. A second learns the
Q-values by regression on that reward + gamma * that probability * Q(next, policy(next)). With the logged reward and
ending in their place, one rare large loss would shake all values that lead to it, and the fit often diverges.

Values have one *column* for each policy, and a last one for the behaviour policy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.networks.compiling import compiled
from hvd_rl.networks.td_losses import continuing_weight
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.ope.small_network import Regression, Weights, forward, initial_weights
from hvd_rl.replay.reward_statistics import return_bounds

MIN_LOG_DEVIATION = -4.0  # of the Gaussian that imitates a behaviour policy's Box actions

_ONE_STEP_UPDATES = 1000
_UPDATES_PER_HORIZON_STEP = 50
_MIN_UPDATES = 3500
_MAX_UPDATES = 10_000
_MODEL_UPDATE_SHARE = 0.6  # of the Q-values' updates
_BLOCK_ROWS = 4096


class Fit(NamedTuple):
    """The result of one fit. Values are in the rewards' unit."""

    state_values: np.ndarray  # [states, columns]
    action_values: np.ndarray  # [steps, columns], of the logged actions
    behaviour: np.ndarray  # for each state, the behaviour policy's logits, or its means and log deviations


class _ModelOutputs(NamedTuple):
    reward: tf.Tensor  # [batch], standardised
    continue_logit: tf.Tensor  # [batch], less that of the whole sample
    behaviour: tf.Tensor  # as in `Fit`


class _ModelBatch(NamedTuple):
    features: tf.Tensor
    action: tf.Tensor
    reward: tf.Tensor
    continues: tf.Tensor
    base_logit: tf.Tensor


class _ValueBatch(NamedTuple):
    features: tf.Tensor
    actions: tf.Tensor  # [batch, columns, width]
    reward: tf.Tensor
    discount: tf.Tensor
    weight: tf.Tensor
    next_features: tf.Tensor
    next_actions: tf.Tensor


class _ModelledSteps(NamedTuple):
    """The log's steps, with what the model expects in place of what happened."""

    reward: np.ndarray  # [steps], in the rewards' unit
    discount: np.ndarray  # [steps]: gamma times the probability of continuing
    weight: np.ndarray  # [steps], in the regression
    next_state: np.ndarray  # [steps]. A terminal step has none, and names its own state.
    behaviour: np.ndarray  # as in `Fit`


def default_updates(steps: LoggedSteps) -> int:
    """Returns the length of a fit. Values travel back one step at a time, so it grows with the horizon."""
    if steps.horizon == 1:
        return _ONE_STEP_UPDATES
    return int(np.clip(_UPDATES_PER_HORIZON_STEP * steps.horizon, _MIN_UPDATES, _MAX_UPDATES))


class FittedQ:
    """Makes fits from scratch. It keeps only compiled functions, so threads can share it.

    A Discrete action is given as probabilities, and any other as a vector in [-1, 1].
    """

    def __init__(self, discrete: bool) -> None:
        self._discrete = discrete
        self._model_regression = Regression(self._model_loss)
        self._value_regression = Regression(self._value_loss)
        self._compiled_model = compiled(self._model, xla=False)
        self._compiled_values = compiled(self._values, xla=False)

    def fit(
        self,
        steps: LoggedSteps,
        policies: np.ndarray,
        episode_counts: np.ndarray,
        updates: int,
        generator: np.random.Generator,
    ) -> Fit:
        """Returns the values of `policies`, whose actions are given as [states, policies, width].

        It learns from a sample that has each episode `episode_counts` times, and gives values for all episodes.
        """
        policy_count = policies.shape[1]
        sample = np.repeat(np.arange(len(steps.reward)), episode_counts[steps.episode])
        # The networks are tiny, and an estimate should not depend on the device.
        with tf.device("/CPU:0"):
            modelled = self._fit_model(steps, sample, int(updates * _MODEL_UPDATE_SHARE), generator)
            weights = self._fit_values(steps, modelled, policies, sample, updates, generator)
            state_values = self._predict_values(weights, steps, policies, policy_count)
            logged_actions = _logged_actions(steps)[:, None]
            action_values = self._predict_values(weights, steps, logged_actions, policy_count)[steps.state]
        shift = _common_shift(modelled, state_values, action_values, sample)
        # Where episodes hardly end, a fit can drift to values that no policy has, and would win by them.
        low, high = return_bounds(steps.reward, steps.gamma)
        return Fit(
            state_values=(state_values + shift).clip(low, high),
            action_values=(action_values + shift).clip(low, high),
            behaviour=modelled.behaviour,
        )

    def _input_size(self, steps: LoggedSteps) -> int:
        """Returns the width of either network's input. Discrete actions have an output each instead."""
        features = steps.features.shape[1]
        return features if self._discrete else features + steps.action.shape[1]

    # The model

    def _fit_model(
        self, steps: LoggedSteps, sample: np.ndarray, updates: int, generator: np.random.Generator
    ) -> _ModelledSteps:
        units = steps.units
        rewards = (steps.reward - units.mean_reward) / units.reward
        terminal_share = steps.terminal[sample].mean()
        base_logit = np.log((1 - terminal_share + 1e-6) / (terminal_share + 1e-6))

        def batches_at(rows: np.ndarray) -> _ModelBatch:
            return _ModelBatch(
                features=steps.features[steps.state[rows]],
                action=steps.action[rows],
                reward=rewards[rows],
                continues=~steps.terminal[rows],
                base_logit=np.full(rows.shape, base_logit),
            )

        outputs = 2 + steps.action.shape[1] * (3 if self._discrete else 2)
        weights = initial_weights(generator, self._input_size(steps), outputs)
        weights = self._model_regression.fit(weights, sample, batches_at, updates, generator)

        predicted = _in_blocks(
            lambda features, action: self._compiled_model(weights, features, action),
            steps.features,
            _logged_actions(steps),
        )
        predicted_rewards = predicted.reward[steps.state]
        # The mean error is taken out, because the horizon would multiply it.
        mean_error = np.mean((rewards - predicted_rewards)[sample])
        continue_probability = tf.sigmoid(predicted.continue_logit[steps.state] + base_logit).numpy()
        if not terminal_share:  # The model's least error would be multiplied by the whole of a value.
            continue_probability = np.ones_like(continue_probability)
        return _ModelledSteps(
            reward=(predicted_rewards + mean_error) * units.reward + units.mean_reward,
            discount=steps.gamma * continue_probability,
            weight=continuing_weight(steps.terminal.astype(np.float32), continue_probability),
            next_state=np.where(steps.terminal, steps.state, steps.state + 1),
            behaviour=predicted.behaviour,
        )

    def _model(self, weights: Weights, features: tf.Tensor, action: tf.Tensor) -> _ModelOutputs:
        """Runs the model, whose first two outputs are the reward and the logit of continuing.

        With Discrete actions, each action adds its own term to both, and has a logit of the behaviour policy.
        With a Box, the other outputs are the behaviour policy's, from a second pass that hides the action.
        """
        if not self._discrete:
            with_action = forward(weights, tf.concat([features, action], 1))
            without_action = forward(weights, tf.concat([features, 0 * action], 1))
            return _ModelOutputs(with_action[:, 0], with_action[:, 1], without_action[:, 2:])
        outputs = forward(weights, features)
        reward_terms, logit_terms, behaviour = tf.split(outputs[:, 2:], 3, 1)
        reward_term = tf.reduce_sum(reward_terms * action, 1)
        logit_term = tf.reduce_sum(logit_terms * action, 1)
        return _ModelOutputs(outputs[:, 0] + reward_term, outputs[:, 1] + logit_term, behaviour)

    def _model_loss(self, weights: Weights, target: Weights, batch: _ModelBatch) -> tf.Tensor:
        predicted = self._model(weights, batch.features, batch.action)
        if self._discrete:
            imitation_loss = -tf.reduce_sum(batch.action * tf.nn.log_softmax(predicted.behaviour), 1)
        else:
            mean, log_deviation = tf.split(predicted.behaviour, 2, 1)
            log_deviation = tf.maximum(log_deviation, MIN_LOG_DEVIATION)
            z_score = (batch.action - mean) / tf.exp(log_deviation)
            imitation_loss = 0.1 * tf.reduce_mean(log_deviation + 0.5 * tf.square(z_score), 1)
        continue_loss = tf.nn.sigmoid_cross_entropy_with_logits(
            batch.continues, predicted.continue_logit + batch.base_logit
        )
        reward_loss = 0.5 * tf.square(predicted.reward - batch.reward)
        return tf.reduce_mean(reward_loss + continue_loss + imitation_loss)

    # The Q-values. The network learns (Q - units.offset) / units.spread.

    def _fit_values(
        self,
        steps: LoggedSteps,
        modelled: _ModelledSteps,
        policies: np.ndarray,
        sample: np.ndarray,
        updates: int,
        generator: np.random.Generator,
    ) -> Weights:
        _, policy_count, width = policies.shape
        rewards = (modelled.reward + (modelled.discount - 1) * steps.units.offset) / steps.units.spread
        logged_actions = steps.action[:, None]

        def batches_at(rows: np.ndarray) -> _ValueBatch:
            next_states = modelled.next_state[rows]
            return _ValueBatch(
                features=steps.features[steps.state[rows]],
                actions=_action_columns(logged_actions[rows], policy_count),
                reward=rewards[rows],
                discount=modelled.discount[rows],
                weight=modelled.weight[rows],
                next_features=steps.features[next_states],
                next_actions=_action_columns(policies[next_states], policy_count),
            )

        outputs_per_column = 1 + width if self._discrete else 1
        weights = initial_weights(generator, self._input_size(steps), (policy_count + 1) * outputs_per_column)
        return self._value_regression.fit(weights, sample, batches_at, updates, generator)

    def _predict_values(
        self, weights: Weights, steps: LoggedSteps, actions: np.ndarray, policy_count: int
    ) -> np.ndarray:
        """Returns [states, columns] in the rewards' unit, for `actions` [states, policies or 1, width]."""

        def predict(features: np.ndarray, actions: np.ndarray) -> tf.Tensor:
            values = self._compiled_values(weights, features, _action_columns(actions, policy_count))
            return values * steps.units.spread + steps.units.offset

        return _in_blocks(predict, steps.features, actions)

    def _values(self, weights: Weights, features: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """Returns [batch, columns], for `actions` [batch, columns, width]."""
        columns, width = actions.shape[1:]
        if self._discrete:
            outputs = forward(weights, features)
            advantages = tf.reshape(outputs[:, columns:], [-1, columns, width])
            return outputs[:, :columns] + tf.reduce_sum(advantages * actions, 2)
        # Each column's action takes a pass of its own, of which only that column's output is kept.
        inputs = tf.concat([tf.repeat(features, columns, 0), tf.reshape(actions, [-1, width])], 1)
        outputs = tf.reshape(forward(weights, inputs), [-1, columns, columns])
        return tf.reduce_sum(outputs * tf.eye(columns), 2)

    def _value_loss(self, weights: Weights, target: Weights, batch: _ValueBatch) -> tf.Tensor:
        next_values = self._values(target, batch.next_features, batch.next_actions)
        td_target = batch.reward[:, None] + batch.discount[:, None] * next_values
        td_errors = tf.stop_gradient(td_target) - self._values(weights, batch.features, batch.actions)
        return tf.reduce_mean(batch.weight[:, None] * tf.square(td_errors))


def _logged_actions(steps: LoggedSteps) -> np.ndarray:
    """Returns [states, width]: the action that was taken in each state, and zeros in an episode's final one."""
    actions = np.zeros((len(steps.features), steps.action.shape[1]), np.float32)
    actions[steps.state] = steps.action
    return actions


def _action_columns(actions: np.ndarray, policy_count: int) -> np.ndarray:
    """Returns [..., columns, width] for `actions` [..., policies or 1, width].

    The behaviour policy's column gets zeros. Having no action, it learns the value of a state.
    """
    actions = np.broadcast_to(actions, (*actions.shape[:-2], policy_count, actions.shape[-1]))
    return np.concatenate([actions, np.zeros_like(actions[..., :1, :])], -2)


def _common_shift(
    modelled: _ModelledSteps, state_values: np.ndarray, action_values: np.ndarray, sample: np.ndarray
) -> np.ndarray:
    """Returns, for each column, what has to be added to all its values to make the mean TD error 0.

    Backups are slowest at such a shift, and it can be solved for.
    """
    td_targets = modelled.reward[:, None] + modelled.discount[:, None] * state_values[modelled.next_state]
    td_errors = td_targets - action_values
    weight = modelled.weight[sample]
    return weight @ td_errors[sample] / (weight @ np.maximum(1 - modelled.discount[sample], 1e-4))


def _in_blocks(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Returns the function's outputs for all rows, as arrays. Blocks have one size, so that it is traced once."""
    count = len(arrays[0])
    outputs = []
    for start in range(0, count, _BLOCK_ROWS):
        rows = np.arange(start, start + _BLOCK_ROWS) % count
        outputs.append(function(*(array[rows] for array in arrays)))
    return tf.nest.map_structure(lambda *blocks: np.concatenate(blocks)[:count], *outputs)
