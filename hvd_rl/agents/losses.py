"""The losses. Each is a pure function of networks, a batch and a key, and knows nothing of ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from hvd_rl.config.settings import AgentSettings
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.heads import TD_LOSSES, Target, Values, huber
from hvd_rl.networks.masking import best_action, legal_only, of_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch, RolloutBatch

_BCQ_LOGIT_PENALTY = 0.01
_MUNCHAUSEN_FLOOR = -1.0


class Networks(NamedTuple):
    online: Network
    target: Network
    settings: AgentSettings


class Loss(NamedTuple):
    """Everything is per sample, [batch]. The learner weights and sums."""

    losses: tf.Tensor
    priorities: tf.Tensor
    metrics: dict[str, tf.Tensor]


LossFunction = Callable[[Networks, Any, Key], Loss]


def q_learning(networks: Networks, batch: Batch, key: Key) -> Loss:
    """DQN on any head, with Munchausen's, CQL's and BCQ's terms where the settings ask for them."""
    settings = networks.settings
    values = networks.online(batch.observation, key.fold("online"))
    target = (_munchausen_target if settings.munchausen_scale else _greedy_target)(networks, batch, key)
    losses, priorities = TD_LOSSES[settings.head](values, batch.action, target, settings)
    metrics = {"td_loss": losses, "q_mean": of_action(values.q, batch.action)}
    if settings.cql_weight:
        metrics["cql_penalty"] = _surprise(values.q, batch)
        losses += settings.cql_weight * metrics["cql_penalty"]
    if settings.name == "bcq":
        metrics["imitation_loss"] = _surprise(values.policy, batch)
        size = tf.reduce_mean(tf.square(values.policy), axis=-1)
        losses += metrics["imitation_loss"] + _BCQ_LOGIT_PENALTY * size
    return Loss(losses, priorities, metrics)


def _greedy_target(networks: Networks, batch: Batch, key: Key) -> Target:
    following = chooser = networks.target(batch.next_observation, key.fold("target"))
    if networks.settings.double:
        chooser = networks.online(batch.next_observation, key.fold("chooser"))
    action = best_action(chooser.q, networks.online.considered(chooser, batch.next_mask))
    return Target(batch.reward, batch.discount, following, tf.one_hot(action, following.q.shape[-1]))


def _munchausen_target(networks: Networks, batch: Batch, key: Key) -> Target:
    """Soft Q-learning, with the action's log-probability added to the reward (Vieillard et al., 2020)."""
    temperature = networks.settings.munchausen_temperature

    def soft_policy(values: Values, mask: tf.Tensor) -> Any:
        return distribution(values.q / temperature, mask, networks.online.task.action)

    now = networks.target(batch.observation, key.fold("bonus"))
    bonus = tf.maximum(temperature * soft_policy(now, batch.mask).log_prob(batch.action), _MUNCHAUSEN_FLOOR)
    following = networks.target(batch.next_observation, key.fold("target"))
    entropy = temperature * soft_policy(following, batch.next_mask).entropy()
    reward = batch.reward + networks.settings.munchausen_scale * bonus + batch.discount * entropy
    policy = tf.nn.softmax(legal_only(following.q / temperature, batch.next_mask))
    return Target(reward, batch.discount, following, policy)


def _surprise(scores: tf.Tensor, batch: Batch) -> tf.Tensor:
    """How far the soft maximum of the legal scores exceeds the logged action's.

    On logits this is the cross-entropy; on Q-values it is CQL's penalty (Kumar et al., 2020).
    """
    legal = batch.mask | tf.one_hot(batch.action, scores.shape[-1], True, False)
    return tf.reduce_logsumexp(legal_only(scores, legal), axis=-1) - of_action(scores, batch.action)


def behaviour_cloning(networks: Networks, batch: Batch, key: Key) -> Loss:
    losses = _surprise(networks.online(batch.observation).policy, batch)
    return Loss(losses, losses, {})


def pqn(networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
    """Regression to the round's Q(lambda) returns (Gallici et al., 2025)."""
    q = of_action(networks.online(batch.observation).q, batch.action)
    losses = huber(batch.target - q, networks.settings.huber_delta)
    return Loss(losses, losses, {"q_mean": q})


def ppo(networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
    """The clipped surrogate (Schulman et al., 2017)."""

    def gain(log_prob: tf.Tensor) -> tf.Tensor:
        ratio, reach = tf.exp(log_prob - batch.log_prob), networks.settings.clip_range
        return tf.minimum(
            ratio * batch.advantage, tf.clip_by_value(ratio, 1 - reach, 1 + reach) * batch.advantage
        )

    return _actor_critic(networks, batch, gain)


def impala(networks: Networks, batch: RolloutBatch, key: Key) -> Loss:
    """The policy gradient on V-trace's advantages, which hold the importance weights (Espeholt et al., 2018)."""
    return _actor_critic(networks, batch, lambda log_prob: log_prob * batch.advantage)


def _actor_critic(networks: Networks, batch: RolloutBatch, gain: Callable[[tf.Tensor], tf.Tensor]) -> Loss:
    settings, values = networks.settings, networks.online(batch.observation)
    policy = distribution(values.policy, batch.mask, networks.online.task.action)
    log_prob, entropy = policy.log_prob(batch.action), policy.entropy()
    value_loss = huber(batch.target - values.state_value, None)
    losses = settings.value_weight * value_loss - gain(log_prob) - settings.entropy_weight * entropy
    log_ratio = log_prob - batch.log_prob
    metrics = {"value_loss": value_loss, "entropy": entropy, "kl": tf.math.expm1(log_ratio) - log_ratio}
    return Loss(losses, value_loss, metrics)


def built_in_loss(name: str) -> LossFunction:
    special: dict[str, LossFunction] = {"bc": behaviour_cloning, "pqn": pqn, "ppo": ppo, "impala": impala}
    return special.get(name, q_learning)
