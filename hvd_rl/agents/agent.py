"""What an algorithm gives the trainer: settings, networks, acting, a way of sampling, and objectives.

An agent's file is read when a config is, so it takes `tf` from `tensorflow_import` and imports heads late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_names import build_agent
from hvd_rl.config.settings import AgentSettings, Config, OptimizerSettings
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.replay.sampler import Sampler
from hvd_rl.replay.sequence_replay import SequenceReplay
from hvd_rl.specs.rows import MEMORY, Batch, Column, SequenceBatch, from_env
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network


Problems = Iterator[tuple[str, str]]  # (key, reason)
_FEW_STEPS = 16


class Networks(NamedTuple):
    online: Network  # in training mode
    target: Network
    settings: AgentSettings

    def batch_mean(self, values: tf.Tensor) -> tf.Tensor:
        """Over the first axis and the job's whole batch, whichever ranks hold it. It has a gradient."""
        assert self.online.training is not None
        return self.online.training.mean(values)


class Loss(NamedTuple):
    """Everything is per sample, [batch]. The learner weights and sums."""

    losses: tf.Tensor
    priorities: tf.Tensor
    metrics: dict[str, tf.Tensor]


LossFunction = Callable[[Networks, Any, Key], Loss]


class Objective(NamedTuple):
    """An update takes its agent's objectives in turn. The first runs every time, and gives the priorities."""

    loss: LossFunction  # pure: it knows nothing of ranks
    weights: Sequence[Any]
    optimizer: OptimizerSettings
    period: int = 1  # in updates
    name: str = ""  # comes before the names of its metrics


class Agent:
    """By default it learns Discrete actions from replay, with one loss for all weights."""

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}  # what `agent.name` sets; other keys keep the preset's values
    sampler: type[Sampler] = ReplaySampler
    has_target = False  # a copy of the network that follows it by `agent.target_*`
    columns: Mapping[str, Column] = {}  # that `act` returns; they are stored, and join the batch
    state_size = 0
    round_metrics: Mapping[str, float] = {}  # of the latest round as a whole, logged as they are

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        if settings.memory != "none" and self.sampler is ReplaySampler:
            self.sampler = SequenceReplay

    def problems(self, config: Config) -> Problems:
        """Settings that make no sense for it."""
        used, least = (
            self.used_keys(config),
            config.actors.envs * ((config.env.frame_stack or 4) + config.agent.n_step + 2),
        )
        if not config.agent.target_network and "agent.target_network" not in used:
            yield (
                "agent.target_network",
                f"only pqn can do without one, and this agent is {config.agent.name}.",
            )
        if config.agent.max_kl and "agent.max_kl" not in used:
            yield "agent.max_kl", f"{config.agent.name} has no action probabilities to measure it on."
        if config.agent.value_rescaling and "agent.value_rescaling" not in used:
            yield (
                "agent.value_rescaling",
                f"is a part of DQN and its variants, and not of {config.agent.name}.",
            )
        if config.agent.memory != "none":
            yield from self._memory_problems(config)
        for name in self.columns:
            if from_env(name) or name in (*Batch._fields, "weight", "state", MEMORY):
                yield "agent.name", f"its column {name} has the name of one of ours."
            if config.dataset.paths and issubclass(self.sampler, ReplaySampler):
                yield (
                    "dataset.path",
                    f"{config.agent.name} learns from its own column {name}, which no dataset has.",
                )
        if config.online and "replay.capacity" in used and config.replay.capacity < least:
            yield (
                "replay.capacity",
                f"{config.replay.capacity:,} is too small for {config.actors.envs} envs to hold one "
                f"transition each. Use at least {least:,}.",
            )

    def _memory_problems(self, config: Config) -> Problems:
        if self.state_size:
            yield "agent.memory", f"{config.agent.name} already keeps a state of its own."
        for name in self.columns.keys() & {*SequenceBatch._fields, "successor"}:
            yield "agent.name", f"its column {name} has the name of one that agent.memory needs."
        if config.train.batch_size % (steps := self.sampler.sample_steps(config)):
            yield (
                "train.batch_size",
                f"counts steps, and a batch is made of whole sequences. So {config.train.batch_size:,} has to be a "
                f"multiple of agent.sequence_steps, which is {steps:,}.",
            )

    def cautions(self, config: Config) -> Problems:
        """Settings that work, but hardly as they were meant."""
        steps = self.sampler.sample_steps(config)
        if self.settings.memory != "none" and not self.settings.sequence_steps and steps < _FEW_STEPS:
            yield (
                "agent.memory",
                f"it learns from sequences of only {steps}, to fit this batch and round, and will hardly recall "
                "more steps than that. Set agent.sequence_steps, and make them multiples of it.",
            )

    def used_keys(self, config: Config) -> set[str]:
        """Those that it reads, of the keys that not every agent does. `group.` stands for a whole group."""
        sampling = {
            "replay.capacity",
            "replay.",
            "train.updates_per_env_step",
            "train.warmup_env_steps",
            "exploration.",
        }
        targets = {"agent.target_period_updates", "agent.target_step"} if self.has_target else set()
        sampling |= {"evaluation.sample"} if type(self).act is Agent.act else set()
        return (
            sampling | targets | {"agent.burn_in_steps", "agent.gamma", "agent.n_step", "agent.reward_clip"}
        )

    @property
    def can_sample(self) -> bool:
        """Whether `act` draws from a policy, so that `evaluation.sample` means something."""
        return type(self).act is Agent.act

    def takes(self, action: ActionSpec) -> bool:
        return action.discrete

    def _action_caution(self, action: ActionSpec) -> str | None:
        """About an env's actions that it takes, but may learn badly."""
        return None

    def network(self, task: TaskSpec, frame_stack: int, seed: int = 0) -> Network:
        from hvd_rl.networks.network import Network

        return Network(self, task, frame_stack, seed)

    def shared_layers(self, torso: str, hidden: int) -> int:
        """How many hidden layers end the torso. Each head has its own of the rest."""
        return max(hidden - 1, 0)

    def heads_apart(self, images: bool) -> Sequence[str]:
        """The heads that share no layer with the others, and so get a second torso."""
        return ()

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        """`widths`: of the features, then of the heads' hidden layers. Q-values come from the head `q`."""
        raise NotImplementedError

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        """Without a key, the best action. By default the policy head's."""
        values = network(observation)
        policy = distribution(values.policy, mask, network.task.action)
        action = policy.sample(key.draws) if key else policy.mode()
        return Decision(action, values, {"log_prob": policy.log_prob(action)} if key else {}, state)

    def epsilon(self, config: Config, steps: np.ndarray) -> np.ndarray:
        """The chance of a random action. It depends on the job's step alone, not on ranks or resuming."""
        settings, envs = config.exploration, config.actors.envs
        since = steps - self.sampler.cadence(config).warmup_steps
        if settings.ladder:
            rates = 0.4 ** (1 + 7 * (steps % envs) / max(envs - 1, 1))
        else:
            done = np.clip(since / settings.decay_env_steps, 0, 1) if settings.decay_env_steps else 1.0
            rates = settings.initial_epsilon + done * (settings.final_epsilon - settings.initial_epsilon)
        # A policy that starts from trained weights has better to offer than a random warm-up.
        return np.where((since < 0) & (config.agent.initial_weights is None), 1.0, rates)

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
        """For a run of `updates`, on the rank that has `envs`. `frames_at` fetches observations by their slots."""
        if target.recurrent:
            return SequenceReplay(buffer, config, updates, ranks, target.recurrent.size)
        return ReplaySampler(buffer, config, updates, ranks)

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        """Before an offline run, on every rank with its shard: sets weights that follow from the data alone."""

    def warm_start(self, network: Network, arrays: list[np.ndarray], place: str) -> None:
        """Loads `agent.initial_weights`."""
        network.load(arrays, place)

    def objectives(self, network: Network, optimizer: OptimizerSettings) -> list[Objective]:
        return [Objective(self.loss, network.trainable_weights, optimizer)]

    def undecayed_weights(self, network: Network) -> list[Any]:
        """Those that learn at the full rate, whatever `optimizer.schedule` says."""
        return []

    def loss(self, networks: Networks, batch: Any, key: Key) -> Loss:
        raise NotImplementedError


def make_agent(settings: AgentSettings) -> Agent:
    return build_agent(settings)
