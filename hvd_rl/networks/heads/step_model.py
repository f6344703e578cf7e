"""The head that models a single step of a log."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvd_rl.networks.heads.dense import Stream


class StepPrediction(NamedTuple):
    """Each field is [batch, actions]."""

    behaviour_logits: tf.Tensor
    rewards: tf.Tensor
    continuing_logits: tf.Tensor  # of the chance that the episode goes on
    final_rewards: tf.Tensor  # of a step that ends its episode. `rewards` are then those of the others


class StepModelHead(Stream):
    """Predicts the behaviour policy, and each action's reward and chance of continuing."""

    def __init__(self, widths: list[int], actions: int, *, layer_norm: bool, by_ending: bool) -> None:
        """Without `by_ending`, it predicts one reward for the steps that end an episode and for the others."""
        self._actions = actions
        self._by_ending = by_ending
        final_outputs = 1 + actions if by_ending else 0
        super().__init__([*widths, 2 + 3 * actions + final_outputs], layer_norm=layer_norm)
        # The log's mean reward, and the logit of its mean chance of continuing.
        self.means = keras.Variable(np.zeros(2, np.float32), trainable=False)
        # Sets the probability below which the behaviour policy is taken never to have had an action.
        self.cutoff = keras.Variable(np.zeros((), np.float32))
        self.named_weights |= {"means": self.means, "cutoff": self.cutoff}

    def rescale_values(self, factor: float) -> None:
        self.means.assign(self.means * np.array([factor, 1], np.float32))

    def predict(self, features: tf.Tensor, unit: tf.Tensor) -> StepPrediction:
        """Adds each action's part to the state's. `unit` is the rewards' deviation."""
        outputs = self(features, None)  # the state's reward and logit, and then three blocks by action
        end = 2 + 3 * self._actions
        behaviour_logits, action_rewards, action_logits = tf.split(outputs[:, 2:end], 3, axis=1)
        rewards = (outputs[:, :1] + action_rewards) * unit + self.means[0]
        final_rewards = rewards
        if self._by_ending:
            final_rewards = (outputs[:, end : end + 1] + outputs[:, end + 1 :]) * unit + self.means[0]
        continuing_logits = outputs[:, 1:2] + action_logits + self.means[1]
        return StepPrediction(behaviour_logits, rewards, continuing_logits, final_rewards)
