"""Discrete BCQ (Fujimoto et al., 2019): Q-learning among the actions that the logging policy might take."""

from __future__ import annotations

import math
from typing import Any

from hvd_rl.agents.agent import Loss, Networks, Problems
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.networks.masking import best_action, cross_entropy, legal_only
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

_LOGIT_PENALTY = 0.01


class BCQ(DQN):
    name, defaults = "bcq", DQN.plain | {"agent.double": True}

    def problems(self, config: Config) -> Problems:
        yield from super().problems(config)
        if self.settings.munchausen_scale:
            yield "agent.munchausen_scale", "BCQ and Munchausen each replace the choice of the next action."

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {"agent.bcq_threshold"}

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.q_head import PolicyHead

        heads = super().heads(widths, action)
        return heads | {"policy": PolicyHead([*widths, action.count], layer_norm=self.settings.layer_norm)}

    def best(self, values: Values, mask: tf.Tensor) -> tf.Tensor:
        if threshold := self.settings.bcq_threshold:
            logits = legal_only(values.policy, mask)
            mask = logits - tf.reduce_max(logits, axis=-1, keepdims=True) >= math.log(threshold)
        return best_action(values.q, mask)

    def loss_of(self, values: Values, networks: Networks, batch: Batch, key: Key) -> Loss:
        losses, priorities, metrics = super().loss_of(values, networks, batch, key)
        imitation = cross_entropy(values.policy, batch.action, batch.mask)
        losses += imitation + _LOGIT_PENALTY * tf.reduce_mean(tf.square(values.policy), axis=-1)
        return Loss(losses, priorities, metrics | {"imitation_loss": imitation})
