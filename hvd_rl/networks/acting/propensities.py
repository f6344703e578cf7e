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
    """[batch]. `action` is a uniform legal one with the chance `epsilon`, and otherwise the decision's.

    A `sampled` decision was drawn from its policy head. Either way may lead to the same action, so both count.
    """
    uniform = tf.exp(Categorical(tf.zeros_like(mask, tf.float32), mask, spec).log_prob(action))
    if sampled:
        own = tf.exp(Categorical(decision.values.policy, mask, spec).log_prob(action))
    else:
        same = tf.reshape(action == tf.cast(decision.action, action.dtype), [mask.shape[0], -1])
        own = tf.cast(tf.reduce_all(same, axis=1), tf.float32)
    return epsilon * uniform + (1 - epsilon) * own
