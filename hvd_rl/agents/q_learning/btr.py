"""Beyond The Rainbow (Clark et al., 2025): Munchausen IQN with noisy dueling streams, on a wide residual network."""

from __future__ import annotations

from typing import ClassVar

from hvd_rl.agents.agent import Networks
from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.td_losses import Target, TdLoss, quantile_errors
from hvd_rl.specs.rows import Batch


class BTR(DQN):
    name = "btr"

    class Settings(DQN.Settings):
        image_network: ClassVar[str] = "btr"

    defaults = NO_EXTRA_TERMS | {
        "agent.network": "auto",
        "agent.head": "implicit",
        "agent.atoms": 8,
        "agent.double": False,
        "agent.dueling": True,
        "agent.noisy": True,
        "agent.n_step": 3,
        "agent.munchausen_scale": 0.9,
        "replay.prioritized": True,
        "replay.priority_exponent": 0.2,
        # The authors' code resets beta to 0 at every step, so their results have no importance weights.
        "replay.initial_beta": 0.0,
        "replay.final_beta": 0.0,
    }

    def bonus_q(self, values: Values, networks: Networks, batch: Batch, key: Key) -> tf.Tensor:
        """As in the authors' code, the bonus follows the online network's policy, and not the target's."""
        return tf.stop_gradient(values.q)

    def head_loss(self, values: Values, action: tf.Tensor, target: Target) -> TdLoss:
        """The priority is the size of the TD errors, summed over quantiles and averaged over targets."""
        loss = super().head_loss(values, action, target)
        if values.fractions is None:
            return loss
        errors = tf.abs(quantile_errors(values, action, target, self.settings))
        return loss._replace(priorities=tf.reduce_sum(tf.reduce_mean(errors, axis=2), axis=1))
