"""A loss of your own: advantage learning (Bellemare et al., 2016), which widens the gaps between actions.

hvd-rl train cartpole agent.loss=scripts/examples/own_loss.py:advantage_learning
"""

from typing import Any

import tensorflow as tf

GAP_WEIGHT = 0.5


def advantage_learning(
    networks: Any, batch: Any, key: Any
) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
    """Returns losses, priorities and metrics, each with one value per sample."""
    chosen = tf.one_hot(batch.action, batch.mask.shape[-1])
    now, later = networks.target(batch.observation).q, networks.target(batch.next_observation).q
    gap = best(now, batch.mask) - tf.reduce_sum(now * chosen, axis=-1)
    target = batch.reward + batch.discount * best(later, batch.next_mask) - GAP_WEIGHT * gap
    error = tf.stop_gradient(target) - tf.reduce_sum(
        networks.online(batch.observation, key).q * chosen, axis=-1
    )
    return 0.5 * tf.square(error), tf.abs(error), {"action_gap": gap}


def best(q: tf.Tensor, legal: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.where(legal, q, -1e9), axis=-1)
