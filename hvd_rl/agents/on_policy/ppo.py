"""PPO (Schulman et al., 2017): the clipped surrogate on GAE."""

from __future__ import annotations

from hvd_rl.agents.on_policy.actor_critic import ActorCritic
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import Config
from hvd_rl.replay import returns
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import RolloutBatch, Rows


class PPO(ActorCritic):
    name = "ppo"
    defaults = ActorCritic.plain | {
        "agent.trace_lambda": 0.95,
        "train.overlap_acting": False,
        "train.epochs": 4,
    }

    def used_keys(self, config: Config) -> set[str]:
        return super().used_keys(config) | {"agent.clip_range"}

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        advantage = returns.gae(steps, self.settings.trace_lambda)
        whole = Moments.of(advantage.ravel()).over_ranks(ranks)
        target = steps.value + advantage
        spread = Moments.of(target.ravel()).over_ranks(ranks).spread
        self.round_metrics = {"explained_variance": float(1 - whole.spread / spread)} if spread else {}
        return {
            "target": target,
            "advantage": (advantage - whole.mean) / (whole.deviation + 1e-8),
        }

    def gain(self, log_prob: tf.Tensor, batch: RolloutBatch) -> tf.Tensor:
        ratio, reach = tf.exp(log_prob - batch.log_prob), self.settings.clip_range
        return tf.minimum(
            ratio * batch.advantage, tf.clip_by_value(ratio, 1 - reach, 1 + reach) * batch.advantage
        )

    def ratio_metrics(self, log_ratio: tf.Tensor) -> dict[str, tf.Tensor]:
        clipped = tf.abs(tf.math.expm1(log_ratio)) > self.settings.clip_range
        return super().ratio_metrics(log_ratio) | {"clip_fraction": tf.cast(clipped, tf.float32)}
