"""`agent.memory`: a recurrent cell between the torso and the heads, which also hears of the last step.

The state of an env is the cells' own, followed by `rows.last_steps`. It is all zeros when an episode starts.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.networks.recurrent.cells import CELLS
from hvd_rl.networks.torsos import network_name, sees_images
from hvd_rl.networks.weights import under
from hvd_rl.specs.rows import STEP, History, Rows, last_step_width
from hvd_rl.specs.spaces import ActionSpec, TaskSpec


def memory_size(agent: Any, task: TaskSpec) -> int:
    """Of the cells' states. Heads that share nothing with the others have a cell of their own."""
    settings = agent.settings
    apart = agent.heads_apart(sees_images(network_name(settings, task.observation), task.observation))
    return (1 + bool(apart)) * CELLS[settings.memory].parts * settings.memory_units


class RecurrentCore:
    def __init__(self, settings: AgentSettings, action: ActionSpec, features: int, cells: int) -> None:
        self._action, self._inputs = action, settings.memory_inputs
        width = features + 1 + action.count * ("action" in self._inputs) + ("reward" in self._inputs)
        self._cells = [CELLS[settings.memory](width, settings.memory_units) for _ in range(cells)]
        self.size = sum(cell.size for cell in self._cells)
        self.state_size = self.size + last_step_width(action)
        # The count, mean, lowest and highest of the rewards that a decision has followed. Nothing learns from them.
        self._rewards = keras.Variable(np.zeros(4, np.float32), trainable=False)
        self.named_weights: dict[str, keras.Variable] = {}
        for index, cell in enumerate(self._cells):
            self.named_weights |= under(f"cell_{index}", cell.named_weights)
        self.named_weights["reward_statistics"] = self._rewards

    def outputs(self, states: tf.Tensor) -> list[tf.Tensor]:
        """Of each cell, for the heads."""
        return [own[:, : self._cells[0].units] for own in tf.split(states, len(self._cells), 1)]

    def step(self, features: Sequence[tf.Tensor], state: tf.Tensor) -> tf.Tensor:
        """The cells' next states, from an env's whole state. `features` are each cell's."""
        own, last = state[:, : self.size], state[:, self.size :]
        parts = zip(self._cells, self.drive(features, last), tf.split(own, len(self._cells), 1), strict=True)
        return tf.concat([cell.step(driven, before) for cell, driven, before in parts], 1)

    def drive(self, features: Sequence[tf.Tensor], last: tf.Tensor) -> list[tf.Tensor]:
        heard = self._heard(last)
        return [
            cell.drive(tf.concat([own, heard], 1)) for cell, own in zip(self._cells, features, strict=True)
        ]

    def unroll(self, driven: Sequence[tf.Tensor], history: History, burn_in: int) -> tf.Tensor:
        """[batch, time - burn_in, size], from each cell's `drive` as [batch, time, ...]."""
        carried, origin = (
            tf.transpose(tf.cast(own, tf.float32))[..., None] for own in (history.carried, history.origin)
        )
        states = [
            cell.unroll(tf.transpose(own, [1, 0, 2]), carried, origin, state, burn_in)
            for cell, own, state in zip(
                self._cells, driven, tf.split(history.state, len(driven), 1), strict=True
            )
        ]
        return tf.transpose(tf.concat(states, 2), [1, 0, 2])

    def state_after(self, states: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """An env's whole state. Until the step's reward is known, the usual one stands in."""
        action, ones = tf.cast(action, tf.float32), tf.ones_like(states[:, :1])
        action = action[:, None] if self._action.discrete else action
        return tf.concat([states[:, : self.size], action, ones, ones * self._rewards[1]], 1)

    def _heard(self, last: tf.Tensor) -> tf.Tensor:
        spec, (action, stepped, reward) = self._action, (last[:, :-2], last[:, -2:-1], last[:, -1:])
        parts = [tf.ones_like(stepped)]
        if "action" in self._inputs and spec.low:
            (low, high), unbounded = spec.finite_bounds, spec.open_sides.any(0)
            scaled = (action - np.float32((low + high) / 2)) / np.float32(np.maximum((high - low) / 2, 1e-30))
            # The env got the action clipped, and the store has it as it was drawn.
            parts.append(tf.where(unbounded, _squashed(scaled), tf.clip_by_value(scaled, -1.0, 1.0)))
        elif "action" in self._inputs:
            for at, count in enumerate(spec.counts or [spec.count]):
                parts.append(
                    tf.cast(action[:, at : at + 1] == np.arange(count, dtype=np.float32), tf.float32)
                )
        if "reward" in self._inputs:
            parts.append(_squashed(reward))
        return tf.concat(parts, 1) * stepped

    def note_rewards(self, rows: Rows, ranks: Ranks) -> None:
        """Takes in new rows, to learn whether whoever serves the policy has to supply rewards. A collective."""
        own = rows["reward"][rows["kind"] == STEP].astype(np.float64) if rows else np.zeros(0)
        summary = [len(own), *map(float, (own.mean(), own.min(), own.max()))] if len(own) else [0] * 4
        parts = np.array([self._rewards.numpy(), *ranks.gather(summary)], np.float64)
        counts, means, lows, highs = parts[parts[:, 0] > 0].T
        if len(counts):
            mean = np.clip(np.average(means, weights=counts), lows.min(), highs.max())
            self._rewards.assign(np.array([counts.sum(), mean, lows.min(), highs.max()], np.float32))

    @property
    def needs_rewards(self) -> bool:
        """False if they are no input, or were the same before every decision of training."""
        *_, lowest, highest = self._rewards.numpy()
        return "reward" in self._inputs and bool(lowest < highest)


def _squashed(values: tf.Tensor) -> tf.Tensor:
    """Small values stay as they are, and large ones do not saturate the gates."""
    return tf.sign(values) * tf.math.log(1 + tf.abs(values))
