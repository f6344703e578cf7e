"""Fitted Q evaluation (Le et al., 2019) of several policies at once, and of the logger, on plain arrays.

A first network learns each step's mean reward and its chance of going on. A second learns the Q-values by
regression on that reward + gamma * that chance * Q(next, policy(next)). With the logged reward and ending in
their place, one lost customer would shake all values that lead to it, and the fit often diverges.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.networks.compiling import compiled
from hvd_rl.networks.td_losses import continuing_weight
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.replay.reward_statistics import return_bounds

_WIDTH, _BATCH, _CHUNK, _BLOCK = 64, 128, 250, 4096
_LEARNING_RATE, _WEIGHT_DECAY = 5e-3, 0.01
_MODEL_SHARE = 0.6  # of the Q-values' updates
_UPDATES_PER_STEP = 50  # of the horizon
_UPDATE_RANGE = (1000, 3500, 10_000)  # for single steps; the least and the most for episodes
_TARGET_STEP = 0.5

Weights = list[tf.Tensor]


class Fit(NamedTuple):
    """In the rewards' unit. The last axis has the policies, and then the logger."""

    state_values: np.ndarray  # [states, policies + 1]
    action_values: np.ndarray  # [steps, policies + 1], of the logged actions
    behaviour: np.ndarray  # [states, width]: logits of the logger's action, or its mean and log deviation


def default_updates(steps: LoggedSteps) -> int:
    single, least, most = _UPDATE_RANGE
    return single if steps.horizon == 1 else int(np.clip(_UPDATES_PER_STEP * steps.horizon, least, most))


def _start(generator: np.random.Generator, inputs: int, outputs: int) -> Weights:
    weights = []
    for fan_in, fan_out in itertools.pairwise([inputs, _WIDTH, _WIDTH, outputs]):
        weights += [
            generator.uniform(-1, 1, shape) / fan_in**0.5 for shape in [(fan_in, fan_out), (fan_out,)]
        ]
    return [tf.constant(weight, tf.float32) for weight in (*weights[:-2], 0 * weights[-2], 0 * weights[-1])]


def _forward(weights: Weights, values: tf.Tensor) -> tf.Tensor:
    """Normalised layers bound the output, also far from the data."""
    for kernel, bias in (weights[:2], weights[2:4]):
        values = values @ kernel + bias
        values = tf.nn.relu(values * tf.math.rsqrt(tf.reduce_mean(values * values, -1, keepdims=True) + 1e-5))
    return values @ weights[4] + weights[5]


def _descent(loss: Callable[[Weights, Weights, Any], tf.Tensor]) -> Callable[..., Any]:
    """AdamW, with a rate that falls to 0 and a trailing target. It is pure, so that fits can run side by side."""

    def chunk(state: Any, batches: Any, done: tf.Tensor, total: tf.Tensor) -> Any:
        def update(index: tf.Tensor, state: Any) -> Any:
            (weights, target, first, second), count = state, done + tf.cast(index, tf.float32) + 1
            with tf.GradientTape() as tape:
                tape.watch(weights)
                value = loss(weights, target, [column[index] for column in batches])
            gradients, rate = tape.gradient(value, weights), _LEARNING_RATE * (1 - count / total)
            first = [old + 0.1 * (new - old) for old, new in zip(first, gradients, strict=True)]
            second = [old + 0.002 * (new * new - old) for old, new in zip(second, gradients, strict=True)]
            size = tf.sqrt(1 - 0.998**count) / (1 - 0.9**count)
            weights = [
                weight - rate * (size * mean / (tf.sqrt(square) + 1e-8) + _WEIGHT_DECAY * weight)
                for weight, mean, square in zip(weights, first, second, strict=True)
            ]
            target = [old + _TARGET_STEP * (new - old) for old, new in zip(target, weights, strict=True)]
            return index + 1, (weights, target, first, second)

        return tf.while_loop(lambda index, _: index < _CHUNK, update, (0, state))[1]

    return compiled(chunk, xla=True)


class FittedQ:
    """Discrete actions are probabilities, and other actions a vector in [-1, 1]."""

    def __init__(self, discrete: bool) -> None:
        self._discrete = discrete
        self._fit_model, self._fit_values = _descent(self._model_loss), _descent(self._value_loss)
        self._model_of, self._values_of = compiled(self._model, xla=False), compiled(self._values, xla=False)

    def __call__(
        self, steps: LoggedSteps, policies: np.ndarray, counts: np.ndarray, updates: int, seed: Any
    ) -> Fit:
        """`policies` [states, policies, width] has their actions. `counts` says how often each episode counts."""
        with tf.device("/CPU:0"):  # the networks are tiny, and an estimate should not depend on the device
            return self._fit(steps, policies, counts, updates, seed)

    def _fit(
        self, steps: LoggedSteps, policies: np.ndarray, counts: np.ndarray, updates: int, seed: Any
    ) -> Fit:
        generator, units = np.random.default_rng(seed), steps.units
        rows = np.repeat(np.arange(len(steps.reward)), counts[steps.episode])
        states, width, count = steps.features, steps.action.shape[1], policies.shape[1] + 1
        inputs = states.shape[1] + width * (not self._discrete)

        def fit(descent: Any, outputs: int, length: float, batches: Callable[[np.ndarray], Any]) -> Weights:
            weights, chunks = _start(generator, inputs, outputs), -(-int(length) // _CHUNK) or 1
            state = weights, weights, *[[tf.zeros_like(weight) for weight in weights]] * 2
            size = chunks * _CHUNK * _BATCH
            passes = generator.permuted(np.tile(rows, (-(-size // len(rows)), 1)), axis=1)
            for index, drawn in enumerate(passes.ravel()[-size:].reshape(chunks, _CHUNK, _BATCH)):
                columns = [tf.constant(np.asarray(column, np.float32)) for column in batches(drawn)]
                state = descent(state, columns, *tf.constant([index, chunks], tf.float32) * _CHUNK)
            return state[0]

        rewards, ending = (steps.reward - units.mean_reward) / units.reward, steps.terminal[rows].mean()
        odds = np.log((1 - ending + 1e-6) / (ending + 1e-6))
        model = fit(
            self._fit_model,
            2 + width * (3 if self._discrete else 2),
            updates * _MODEL_SHARE,
            lambda at: (
                *(states[steps.state[at]], steps.action[at], rewards[at]),
                *(~steps.terminal[at], np.full(at.shape, odds)),
            ),
        )
        taken = np.zeros((len(states), width), np.float32)
        taken[steps.state] = steps.action
        reward, logit, behaviour = _in_blocks(self._model_of, model, states, taken)
        reward, chance = reward[steps.state], tf.sigmoid(logit[steps.state] + odds).numpy()
        # The horizon would multiply any error in the mean.
        mean_reward = (reward + np.mean((rewards - reward)[rows])) * units.reward + units.mean_reward
        discount = steps.gamma * chance
        reward = (mean_reward + (discount - 1) * units.offset) / units.spread
        weight = continuing_weight(steps.terminal.astype(np.float32), chance)
        following = steps.state + ~steps.terminal

        def columns(actions: np.ndarray) -> np.ndarray:
            """The logger's column has no action, so it learns a state's value."""
            actions = np.broadcast_to(actions, (*actions.shape[:-2], count - 1, width))
            return np.concatenate([actions, np.zeros_like(actions[..., :1, :])], -2)

        logged = steps.action[:, None]
        values = fit(
            self._fit_values,
            count * (1 + width * self._discrete),
            updates,
            lambda at: (
                *(states[steps.state[at]], columns(logged[at]), reward[at], discount[at], weight[at]),
                *(states[following[at]], columns(policies[following[at]])),
            ),
        )

        def look(weights: Weights, states: np.ndarray, actions: np.ndarray) -> list[tf.Tensor]:
            return [self._values_of(weights, states, columns(actions)) * units.spread + units.offset]

        (of_states,) = _in_blocks(look, values, states, policies)
        (of_actions,) = _in_blocks(look, values, states, taken[:, None])
        of_actions = of_actions[steps.state]
        # A shift of all values is what backups are slowest at, and it can be solved for.
        errors = mean_reward[:, None] + discount[:, None] * of_states[following] - of_actions
        shift = weight[rows] @ errors[rows] / (weight[rows] @ np.maximum(1 - discount[rows], 1e-4))
        # Where episodes hardly end, a fit can drift to values that no policy has, and would win by them.
        bounds = return_bounds(steps.reward, steps.gamma)
        return Fit((of_states + shift).clip(*bounds), (of_actions + shift).clip(*bounds), behaviour)

    def _model(self, weights: Weights, state: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The reward, the logit of going on, and the logger's policy."""
        if not self._discrete:
            own, blind = (_forward(weights, tf.concat([state, seen], 1)) for seen in (action, 0 * action))
            return own[:, 0], own[:, 1], blind[:, 2:]
        outputs = _forward(weights, state)
        reward, logit, behaviour = tf.split(outputs[:, 2:], 3, 1)
        reward, logit = (tf.reduce_sum(each * action, 1) for each in (reward, logit))
        return outputs[:, 0] + reward, outputs[:, 1] + logit, behaviour

    def _model_loss(self, weights: Weights, target: Weights, batch: Any) -> tf.Tensor:
        state, action, reward, goes_on, odds = batch
        mean, logit, behaviour = self._model(weights, state, action)
        if self._discrete:
            imitation = -tf.reduce_sum(action * tf.nn.log_softmax(behaviour), 1)
        else:
            centre, spread = tf.split(behaviour, 2, 1)
            spread = tf.maximum(spread, -4.0)
            imitation = 0.1 * tf.reduce_mean(spread + 0.5 * tf.square((action - centre) / tf.exp(spread)), 1)
        ending = tf.nn.sigmoid_cross_entropy_with_logits(goes_on, logit + odds)
        return tf.reduce_mean(0.5 * tf.square(mean - reward) + ending + imitation)

    def _values(self, weights: Weights, state: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """[batch, columns], for `actions` [batch, columns, width]."""
        count, width = actions.shape[1:]
        if self._discrete:
            outputs = _forward(weights, state)
            advantages = tf.reshape(outputs[:, count:], [-1, count, width])
            return outputs[:, :count] + tf.reduce_sum(advantages * actions, 2)
        inputs = tf.concat([tf.repeat(state, count, 0), tf.reshape(actions, [-1, width])], 1)
        return tf.reduce_sum(tf.reshape(_forward(weights, inputs), [-1, count, count]) * tf.eye(count), 2)

    def _value_loss(self, weights: Weights, target: Weights, batch: Any) -> tf.Tensor:
        state, actions, reward, discount, weight, next_state, next_actions = batch
        wanted = reward[:, None] + discount[:, None] * self._values(target, next_state, next_actions)
        errors = tf.stop_gradient(wanted) - self._values(weights, state, actions)
        return tf.reduce_mean(weight[:, None] * tf.square(errors))


def _in_blocks(function: Callable[..., Any], weights: Weights, *arrays: np.ndarray) -> list[np.ndarray]:
    count = len(arrays[0])
    blocks = [np.arange(start, start + _BLOCK) % count for start in range(0, count, _BLOCK)]
    parts = [function(weights, *(array[block] for array in arrays)) for block in blocks]
    return [np.concatenate(outputs)[:count] for outputs in zip(*parts, strict=True)]
