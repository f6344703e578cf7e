"""Discrete BCQ (Fujimoto et al., 2019) is Q-learning among the actions that the behaviour policy might take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import Fraction
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
from hvd_rl.networks.masking import best_action, cross_entropy, legal_only
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.rows import Batch
from hvd_rl.specs.spaces import ActionSpec

_LOGIT_PENALTY = 0.01


class BCQ(DQN):
    name = "bcq"

    class Settings(DQN.Settings):
        bcq_threshold: Fraction = 0.3
        """BCQ considers actions at least this likely, relative to the likeliest, under the behaviour policy."""

    settings: Settings
    defaults = NO_EXTRA_TERMS | {"agent.double": True}

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        if self.settings.munchausen_scale:
            yield Problem(
                "agent.munchausen_scale", "BCQ and Munchausen each replace the choice of the next action."
            )

    def takes(self, action: ActionSpec) -> bool:
        return action.discrete

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        from hvd_rl.networks.heads.policy_heads import PolicyHead

        heads = super().heads(widths, action)
        heads["policy"] = PolicyHead([*widths, action.count], layer_norm=self.settings.layer_norm)
        return heads

    def greedy_action(self, values: Values, mask: tf.Tensor) -> tf.Tensor:
        if self.settings.bcq_threshold:
            logits = legal_only(values.policy, mask)
            relative_log_prob = logits - tf.reduce_max(logits, axis=-1, keepdims=True)
            mask = relative_log_prob >= math.log(self.settings.bcq_threshold)
        return best_action(values.q, mask)

    def loss_of(self, values: Values, networks: Networks, batch: Batch, key: Key) -> Loss:
        losses, priorities, metrics = super().loss_of(values, networks, batch, key)
        imitation_loss = cross_entropy(values.policy, batch.action, batch.mask)
        losses += imitation_loss + _LOGIT_PENALTY * tf.reduce_mean(tf.square(values.policy), axis=-1)
        return Loss(losses, priorities, metrics | {"imitation_loss": imitation_loss})
