"""What the agents share that learn from each round's steps and then drop them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

from hvd_rl.agents.agent import Agent, Problems
from hvd_rl.agents.offline.bc import BC
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.settings import AgentSettings, Config
from hvd_rl.replay import returns
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.rollout_sampler import RolloutSampler
from hvd_rl.replay.sampler import Sampler
from hvd_rl.replay.sequence_rollouts import SequenceRollouts
from hvd_rl.specs.rows import Column, Rows

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_SUCCESSORS_AN_ENV = 8  # in one call: those of the round's last step, and of its episodes' last


class RolloutAgent(Agent):
    sampler: type[Sampler] = RolloutSampler
    plain: ClassVar[dict[str, Any]] = BC.defaults | {"agent.double": False, "agent.n_step": 1}
    columns = {"log_prob": Column((), "float32")}  # noqa: RUF012

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        if settings.memory != "none":
            self.sampler = SequenceRollouts

    def problems(self, config: Config) -> Problems:
        name, train = self.settings.name, config.train
        yield from super().problems(config)
        if not config.online or config.dataset.paths:
            key = "dataset.path" if config.online else "agent.name"
            yield key, f"{name} learns only from the steps that it has just taken, not from a dataset."
        for key, plain in self.plain.items():
            if key != "agent.dueling" and config.value(key) != plain:
                yield key, f"is a part of the agents that learn from replay, and {name} has no replay."
        for key in ("actors.envs", "train.batch_size"):
            if train.round_env_steps % config.value(key):
                yield (
                    "train.round_env_steps",
                    f"{name} splits each round evenly, so {train.round_env_steps:,} has to be a multiple "
                    f"of {key}, which is {config.value(key):,}.",
                )
        each = train.round_env_steps // config.actors.envs
        if each % (steps := self.sampler.sample_steps(config)):
            yield (
                "agent.sequence_steps",
                f"{name} cuts each env's {each:,} steps of a round into whole sequences, which {steps:,} does not.",
            )

    def used_keys(self, config: Config) -> set[str]:
        return {"agent.gamma", "agent.reward_clip", "agent.trace_lambda", "train.epochs"}

    def make_sampler(
        self,
        buffer: ReplayBuffer,
        config: Config,
        ranks: Ranks,
        updates: int,
        envs: range,
        target: Network,
        frames_at: Any,
    ) -> Sampler:
        from hvd_rl.networks.inference import BatchedInference
        from hvd_rl.networks.recurrent.unrolling import along_sequences

        estimate = functools.partial(self.estimate, target)
        batched = functools.partial(
            BatchedInference, target, frames_at=frames_at, eager=config.train.eager, often=True
        )
        if not target.recurrent:
            return RolloutSampler(buffer, config, envs, ranks, batched(estimate), self.targets)

        @functools.cache
        def unrolling(steps: int) -> BatchedInference:
            most = len(envs) * config.train.round_env_steps // config.actors.envs
            most = most if steps > 1 else min(most, _SUCCESSORS_AN_ENV * len(envs))
            return batched(along_sequences(target, estimate, steps), most=most, multiple=steps)

        return SequenceRollouts(buffer, config, envs, ranks, unrolling, self.targets)

    def estimate(
        self, network: Network, observation: Any, mask: tf.Tensor, action: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """The `value` that is bootstrapped from, and whatever else `targets` needs of today's network."""
        raise NotImplementedError

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        """The batch's `target` and `advantage`. All is [env, step], and `columns` are those stored and estimated."""
        raise NotImplementedError
