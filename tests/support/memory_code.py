"""A user's network and losses, for recurrent agents."""

import keras
import tensorflow as tf


def torso(observation):
    return keras.layers.Dropout(0.3)(keras.layers.BatchNormalization()(keras.layers.Dense(8)(observation)))


class WithReward(keras.layers.Layer):
    """Also predicts how far a reward lies from the mean, from the features that follow it."""

    def __init__(self):
        super().__init__()
        self.model = keras.layers.Dense(1)

    def call(self, networks, batch, key):
        losses, priorities, metrics = networks.agent_loss(batch, key)
        predicted = self.model(networks.online(batch.next_observation).features)[:, 0]
        return (
            losses + 0.01 * tf.square(predicted - batch.reward + networks.batch_mean(batch.reward)),
            priorities,
            metrics,
        )


def peeking(networks, batch, key):
    return networks.agent_loss(batch, key).losses * batch.observation[0][:, 0]
