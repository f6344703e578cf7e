"""IMPALA (Espeholt et al., 2018) follows the policy gradient on V-trace, which corrects for the policy's lag."""

from __future__ import annotations

import numpy as np

from hvd_rl.agents.on_policy.actor_critic import ActorCritic
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.replay import returns
from hvd_rl.specs.rows import RolloutBatch, Rows


class IMPALA(ActorCritic):
    name = "impala"
    defaults = dict(ActorCritic.defaults) | {"agent.trace_lambda": 1.0}

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        ratio = np.exp(np.minimum(columns["new_log_prob"] - columns["log_prob"], 0))
        target, advantage = returns.v_trace(steps, ratio, self.settings.trace_lambda)
        return {"target": target, "advantage": advantage}

    def policy_objective(self, log_prob: tf.Tensor, batch: RolloutBatch) -> tf.Tensor:
        return log_prob * batch.advantage  # V-trace's advantage includes the importance weight
