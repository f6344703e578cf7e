"""The recurrent core: a cell between the torso and the heads, which is also told the last action and reward.

The state of an env is that of the cells, followed by `rows.last_steps`. It is all zeros when an episode starts.
"""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.networks.agent_protocol import NetworkAgent
from hvd_rl.networks.recurrent.cells import CELLS
from hvd_rl.networks.torsos import network_name, sees_images
from hvd_rl.networks.weights import under
from hvd_rl.specs.rows import STEP, History, Rows, last_step_width
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

_COUNT, _MEAN, _LOWEST, _HIGHEST = range(4)  # the places in the statistics of rewards
# At 1, rewards that tell nothing slow learning by their noise. At 0.1, a cue in the reward is not learned.
_LARGEST_REWARD_INPUT = 0.3


def recurrent_state_size(agent: NetworkAgent, task: TaskSpec) -> int:
    """Returns the size of the cells' states, without building a network."""
    settings = agent.settings
    heads_apart = agent.heads_apart(sees_images(network_name(settings, task.observation), task.observation))
    cell_count = 2 if heads_apart else 1
    return cell_count * CELLS[settings.memory].parts * settings.memory_units


class RecurrentCore:
    """One cell, or two if some heads share nothing with the others. Lists of tensors have one for each cell."""

    def __init__(
        self, settings: AgentSettings, action: ActionSpec, feature_width: int, cell_count: int
    ) -> None:
        self._action = action
        self._takes_action = "action" in settings.memory_inputs
        self._fits_units = settings.fit_units
        self._takes_reward = "reward" in settings.memory_inputs
        input_width = feature_width + 1  # a flag says whether there has been a last step
        if self._takes_action:
            input_width += sum(action.choice_counts) + (action.box.count if action.box else 0)
        if self._takes_reward:
            input_width += 1
        self._cells = [CELLS[settings.memory](input_width, settings.memory_units) for _ in range(cell_count)]
        if self._takes_reward and self._fits_units:
            for cell in self._cells:
                _mute_last_input(cell.named_weights["kernel"])
        self.size = sum(cell.size for cell in self._cells)
        self.state_size = self.size + last_step_width(action)
        # Of the rewards that a decision has followed. They scale that input, and say if serving needs it.
        self._reward_statistics = keras.Variable(np.zeros(4, np.float32), trainable=False)
        self.named_weights: dict[str, keras.Variable] = {}
        for index, cell in enumerate(self._cells):
            self.named_weights |= under(f"cell_{index}", cell.named_weights)
        self.named_weights["reward_statistics"] = self._reward_statistics

    def outputs(self, states: tf.Tensor) -> list[tf.Tensor]:
        """Returns what each cell hands to its heads."""
        return [state[:, : self._cells[0].units] for state in self._by_cell(states)]

    def step(self, features: Sequence[tf.Tensor], env_state: tf.Tensor) -> tf.Tensor:
        """Returns the cells' next states, [batch, size]."""
        states, last_step = env_state[:, : self.size], env_state[:, self.size :]
        by_cell = zip(self._cells, self.drive(features, last_step), self._by_cell(states), strict=True)
        return tf.concat([cell.step(driven, state) for cell, driven, state in by_cell], 1)

    def drive(self, features: Sequence[tf.Tensor], last_step: tf.Tensor) -> list[tf.Tensor]:
        """Returns each cell's `Cell.drive` for its features and the last step."""
        encoded = self._encode_last_step(last_step)
        return [
            cell.drive(tf.concat([cell_features, encoded], 1))
            for cell, cell_features in zip(self._cells, features, strict=True)
        ]

    def unroll(self, driven: Sequence[tf.Tensor], history: History, burn_in: int) -> tf.Tensor:
        """Returns the states [batch, time - burn_in, size], given the result of `drive` as [batch, time, ...]."""
        carried = _time_major_factors(history.carried)
        origin = _time_major_factors(history.origin)
        by_cell = zip(self._cells, driven, self._by_cell(history.state), strict=True)
        states = [
            cell.unroll(tf.transpose(cell_driven, [1, 0, 2]), carried, origin, stored, burn_in)
            for cell, cell_driven, stored in by_cell
        ]
        return tf.transpose(tf.concat(states, 2), [1, 0, 2])

    def state_after(self, states: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns an env's state after this action. Until the step's reward is known, the mean reward stands in."""
        action = tf.cast(action, tf.float32)
        ones = tf.ones_like(states[:, :1])
        if self._action.discrete:
            action = action[:, None]
        return tf.concat([states[:, : self.size], action, ones, ones * self._reward_statistics[_MEAN]], 1)

    def _by_cell(self, states: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(states, len(self._cells), 1)

    def _encode_last_step(self, last_step: tf.Tensor) -> tf.Tensor:
        """Returns the cells' inputs beside the features. They are all 0 at an episode's first step."""
        action, has_stepped, reward = last_step[:, :-2], last_step[:, -2:-1], last_step[:, -1:]
        parts = [tf.ones_like(has_stepped)]
        if self._takes_action:
            parts += self._one_hot_action(action)
            if box := self._action.box:
                parts.append(_scaled_action(action[:, -box.count :], box))
        if self._takes_reward:
            parts.append(_squashed(self._scaled_reward(reward)))
        return tf.concat(parts, 1) * has_stepped

    def _scaled_reward(self, reward: tf.Tensor) -> tf.Tensor:
        """With `agent.fit_units`, returns the reward in proportion to the largest so far, and 0 before the first."""
        if not self._fits_units:
            return reward
        largest = tf.maximum(-self._reward_statistics[_LOWEST], self._reward_statistics[_HIGHEST])
        return tf.where(largest > 0, _LARGEST_REWARD_INPUT * reward / tf.maximum(largest, 1e-30), 0.0)

    def _one_hot_action(self, action: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.cast(action[:, element : element + 1] == np.arange(count, dtype=np.float32), tf.float32)
            for element, count in enumerate(self._action.choice_counts)
        ]

    def note_rewards(self, rows: Rows, ranks: Ranks) -> None:
        """Adds new rows to the statistics that `needs_rewards` reads. All ranks call this together."""
        rewards = rows["reward"][rows["kind"] == STEP].astype(np.float64) if rows else np.zeros(0)
        summary = [0.0] * 4
        if len(rewards):
            summary = [len(rewards), float(rewards.mean()), float(rewards.min()), float(rewards.max())]
        summaries = np.array([self._reward_statistics.numpy(), *ranks.gather(summary)], np.float64)
        counts, means, lows, highs = summaries[summaries[:, _COUNT] > 0].T
        if len(counts):
            mean = np.clip(np.average(means, weights=counts), lows.min(), highs.max())
            self._reward_statistics.assign(
                np.array([counts.sum(), mean, lows.min(), highs.max()], np.float32)
            )

    @property
    def needs_rewards(self) -> bool:
        """Whether whoever serves the policy has to supply rewards: they are an input, and varied in training."""
        statistics = self._reward_statistics.numpy()
        return self._takes_reward and bool(statistics[_LOWEST] < statistics[_HIGHEST])


def _time_major_factors(flags: tf.Tensor) -> tf.Tensor:
    """Returns flags [batch, time] as floats [time, batch, 1]."""
    return tf.transpose(tf.cast(flags, tf.float32))[..., None]


def _scaled_action(action: tf.Tensor, box: ActionSpec) -> tf.Tensor:
    low, high = box.finite_bounds
    is_unbounded = box.open_sides.any(0)
    scaled = (action - np.float32((low + high) / 2)) / np.float32(np.maximum((high - low) / 2, 1e-30))
    # The env got the action clipped, and the replay buffer has it as it was drawn.
    return tf.where(is_unbounded, _squashed(scaled), tf.clip_by_value(scaled, -1.0, 1.0))


def _squashed(values: tf.Tensor) -> tf.Tensor:
    """Returns sign(x) log(1 + |x|), so that small values stay as they are and large ones saturate no gate."""
    return tf.sign(values) * tf.math.log(1 + tf.abs(values))


def _mute_last_input(kernel: keras.Variable) -> None:
    """Starts the weights of the reward at 0. Where it tells nothing, its noise would slow learning."""
    kernel.assign(np.concatenate([kernel.numpy()[:-1], np.zeros_like(kernel.numpy()[-1:])]))
