"""The probability with which an acting policy takes an action, for logs that are to be evaluated."""

import tensorflow as tf

from hvd_rl.networks.distributions import Categorical
from hvd_rl.networks.outputs import Decision
from hvd_rl.specs.spaces import ActionSpec


def propensity(
    action: tf.Tensor,
    decision: Decision,
    mask: tf.Tensor,
    epsilon: tf.Tensor,
    spec: ActionSpec,
    *,
    sampled: bool,
) -> tf.Tensor:
    """Returns the probability of `action`, [batch], under an epsilon-greedy form of the agent's policy.

    A `sampled` decision was drawn from the policy head. Exploring may lead to the same action, so both ways count.
    """
    by_exploring = tf.exp(Categorical(tf.zeros_like(mask, tf.float32), mask, spec).log_prob(action))
    if sampled:
        by_agent = tf.exp(Categorical(decision.values.policy, mask, spec).log_prob(action))
    else:
        same = tf.reshape(action == tf.cast(decision.action, action.dtype), [mask.shape[0], -1])
        by_agent = tf.cast(tf.reduce_all(same, axis=1), tf.float32)
    return epsilon * by_exploring + (1 - epsilon) * by_agent
