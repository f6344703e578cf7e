"""What the agents share that learn from each round's steps and then drop them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hvd_rl.agents.agent import Agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.section import Fraction
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem
from hvd_rl.replay import returns
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.rollout_sampler import RolloutSampler
from hvd_rl.replay.sampler import Sampler
from hvd_rl.replay.sequence_rollouts import SequenceRollouts
from hvd_rl.specs.rows import Column, Rows

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_NEEDS_REPLAY = "is a part of the agents that learn from replay, and {agent} has no replay."
# One call estimates this many successors for each env: that of the round's last step, and of its episodes' last.
_SUCCESSORS_PER_ENV = 8


class RolloutAgent(Agent):
    class Settings(AgentSettings):
        trace_lambda: Fraction = 0.95
        """Decay of the traces in Q(lambda), GAE and V-trace."""

    settings: Settings
    defaults: ClassVar[Mapping[str, Any]] = {"replay.prioritized": False}
    refused_keys = dict(Agent.refused_keys) | dict.fromkeys(
        [
            "agent.head",
            "agent.noisy",
            "agent.double",
            "agent.n_step",
            "agent.munchausen_scale",
            "agent.cql_weight",
        ],
        _NEEDS_REPLAY,
    )
    sampler: type[Sampler] = RolloutSampler
    learns_in_return_deviations = True
    columns = {"log_prob": Column((), "float32")}  # noqa: RUF012

    def __init__(self, settings: AgentSettings) -> None:
        super().__init__(settings)
        if settings.recurrent:
            self.sampler = SequenceRollouts

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        name = self.settings.name
        if not config.online or config.dataset.paths:
            key = "dataset.path" if config.online else "agent.name"
            yield Problem(
                key, f"{name} learns only from the steps that it has just taken, not from a dataset."
            )
        if config.replay.prioritized:
            yield Problem("replay.prioritized", _NEEDS_REPLAY.format(agent=name))
        round_steps = config.train.round_env_steps
        for key in ("actors.envs", "train.batch_size"):
            if round_steps % config.value(key):
                yield Problem(
                    "train.round_env_steps",
                    f"{name} splits each round evenly, so {round_steps:,} has to be a multiple "
                    f"of {key}, which is {config.value(key):,}.",
                )
        steps_per_env = round_steps // config.actors.envs
        sequence_steps = self.sampler.sample_steps(config)
        if steps_per_env % sequence_steps:
            yield Problem(
                "agent.sequence_steps",
                f"{name} cuts each env's {steps_per_env:,} steps of a round into whole sequences, which "
                f"{sequence_steps:,} does not.",
            )

    def make_sampler(
        self,
        buffer: ReplayBuffer,
        config: Config,
        ranks: Ranks,
        updates: int,
        envs: range,
        target: Network,
        frames_at: Callable[[np.ndarray], Any],
    ) -> Sampler:
        from hvd_rl.networks.inference import BatchedInference
        from hvd_rl.networks.recurrent.unrolling import along_sequences

        estimate = functools.partial(self.estimate, target)
        in_batches = functools.partial(
            BatchedInference, target, frames_at=frames_at, eager=config.train.eager, runs_often=True
        )
        if not target.recurrent:
            return RolloutSampler(buffer, config, envs, ranks, in_batches(estimate), self.targets)

        @functools.cache
        def estimate_along(sequence_steps: int) -> BatchedInference:
            rows = len(envs) * config.train.round_env_steps // config.actors.envs
            if sequence_steps == 1:
                rows = min(rows, _SUCCESSORS_PER_ENV * len(envs))
            return in_batches(
                along_sequences(target, estimate, sequence_steps), max_rows=rows, multiple=sequence_steps
            )

        return SequenceRollouts(buffer, config, envs, ranks, estimate_along, self.targets)

    def estimate(
        self, network: Network, observation: Any, mask: tf.Tensor, action: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Returns the `value` to bootstrap from, and whatever else `targets` needs of the present network."""
        raise NotImplementedError

    def targets(self, steps: returns.Sequences, columns: Rows, ranks: Ranks) -> Rows:
        """Returns the round's `target` and `advantage`. All arrays are [env, step].

        `columns` has what was stored with the steps, and what `estimate` returned for them.
        """
        raise NotImplementedError
