"""PPO (Schulman et al., 2017) maximises a clipped surrogate of generalised advantage estimates."""

from __future__ import annotations

from hvd_rl.agents.on_policy.actor_critic import ActorCritic
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.section import Positive
from hvd_rl.replay import returns
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import RolloutBatch, Rows


class PPO(ActorCritic):
    name = "ppo"

    class Settings(ActorCritic.Settings):
        clip_range: Positive = 0.2
        """The probability ratio is clipped to 1 plus or minus this."""

    settings: Settings
    defaults = dict(ActorCritic.defaults) | {
        "agent.trace_lambda": 0.95,
        "train.overlap_acting": False,
        "train.epochs": 4,
    }

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        """Returns value targets, and advantages that are normalised over the whole job's round."""
        advantage = returns.gae(steps, self.settings.trace_lambda)
        advantage_moments = Moments.of(advantage.ravel()).over_ranks(ranks)
        target = steps.value + advantage
        target_moments = Moments.of(target.ravel()).over_ranks(ranks)
        self.round_metrics = {}
        if target_moments.spread:
            self.round_metrics = {
                "explained_variance": float(1 - advantage_moments.spread / target_moments.spread)
            }
        normalized = (advantage - advantage_moments.mean) / (advantage_moments.deviation + 1e-8)
        return {"target": target, "advantage": normalized}

    def policy_objective(self, log_prob: tf.Tensor, batch: RolloutBatch) -> tf.Tensor:
        clip_range = self.settings.clip_range
        ratio = tf.exp(log_prob - batch.log_prob)
        surrogate = ratio * batch.advantage
        clipped_surrogate = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range) * batch.advantage
        return tf.minimum(surrogate, clipped_surrogate)

    def ratio_metrics(self, log_ratio: tf.Tensor) -> dict[str, tf.Tensor]:
        is_clipped = tf.abs(tf.math.expm1(log_ratio)) > self.settings.clip_range
        return super().ratio_metrics(log_ratio) | {"clip_fraction": tf.cast(is_clipped, tf.float32)}
