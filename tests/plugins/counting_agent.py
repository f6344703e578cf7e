"""An agent that uses each of the hooks, so that its weights show when and how they were called."""

import keras
import tensorflow as tf

from hvd_rl.agents import Agent, Decision, Loss


class Counting(Agent):
    has_target = True
    acts_with_target = True

    def heads(self, widths, action):
        # Nothing trains the ledger. It holds the sum of the counts, the run's length and a sum of draws.
        ledger = keras.layers.Dense(3, trainable=False)
        return {"mine": keras.layers.Dense(action.count), "ledger": ledger}

    def q_values(self, network, features, key):
        return network.heads["mine"](features)

    def act(self, network, observation, mask, state, key):
        values = network(observation)
        return Decision(tf.argmax(values.q, 1), values)

    def loss(self, networks, batch, key):
        losses = tf.square(networks.online(batch.observation).q[:, 0] - 1)
        return Loss(losses, losses, {"updates": tf.fill(losses.shape, tf.cast(networks.updates, tf.float32))})

    def after_update(self, networks, key):
        ledger = networks.target.heads["ledger"].bias
        count = tf.cast(networks.updates, tf.float32)
        ledger.assign([ledger[0] + count, networks.total_updates, ledger[2] + key.uniform([])])
        networks.reset_optimizer(networks.online.heads["mine"].weights)
