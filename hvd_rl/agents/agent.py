"""What an algorithm gives the trainer: its settings, its heads, how it acts and samples, and its losses.

An agent's file is read with every config that names it. So that a mistyped key is refused at once, and actors can
start while TensorFlow loads, such a file takes `tf` from `tensorflow_import` and imports its heads inside `heads`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.agent_settings import AgentSettings, OffPolicySettings, TargetSettings
from hvd_rl.config.settings import Config, OptimizerSettings
from hvd_rl.config.validation import Problem
from hvd_rl.networks.distributions import distribution
from hvd_rl.networks.outputs import ActingKey, Decision, Values
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.weights import Weights, head_names, with_head_renamed
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.hindsight import HindsightSampler
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.replay.sampler import Sampler
from hvd_rl.replay.sequence_replay import SequenceReplay
from hvd_rl.replay.value_offset import LARGE_CONSTANT
from hvd_rl.specs.rows import GREEDY, RECURRENT_STATE, Batch, Column, SequenceBatch, is_env_column
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

if TYPE_CHECKING:
    import keras

    from hvd_rl.networks.network import Network

_SHORT_SEQUENCE_STEPS = 16
_ATARI_FRAME_STACK = 4


def _no_optimizer_here(weights: Sequence[keras.Variable]) -> None:
    raise RuntimeError("networks.reset_optimizer is for after_update, and not for a loss")


@dataclass(frozen=True)
class Networks:
    """The first argument of a loss, and of `Agent.after_update`."""

    online: Network  # in training mode, for a loss
    target: Network
    settings: AgentSettings
    # For `agent.loss`: the agent's own loss, as a function of the batch and the key.
    agent_loss: Callable[[Any, Key], Loss] | None = None
    # For a recurrent agent: the weight of each step of the batch in its sequence, and 0 for padding.
    step_weights: tf.Tensor | None = None
    updates: tf.Tensor = field(default_factory=lambda: tf.zeros((), tf.int64))  # that the job has finished
    total_updates: int = 1  # of the whole run
    # For `Agent.after_update`: sets the optimizers' moments of these weights back to their first values.
    reset_optimizer: Callable[[Sequence[keras.Variable]], None] = _no_optimizer_here

    def batch_mean(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the mean over the first axis and the job's whole batch, whichever ranks hold it.

        It has a gradient.
        """
        assert self.online.training is not None
        mean = self.online.training.mean
        if self.step_weights is None:
            return mean(values)
        weights = tf.reshape(self.step_weights, [-1] + [1] * (values.shape.rank - 1))
        weighted = tf.where(weights > 0, weights * tf.cast(values, tf.float32), 0.0)
        return tf.math.divide_no_nan(mean(weighted), mean(self.step_weights))


class Loss(NamedTuple):
    """What a loss returns. Every tensor has one value per sample, and the learner weights and sums them."""

    losses: tf.Tensor
    priorities: tf.Tensor
    metrics: dict[str, tf.Tensor]


LossFunction = Callable[[Networks, Any, Key], Loss]


class Objective(NamedTuple):
    """A loss, with the weights that it trains and their optimizer.

    An update takes its agent's objectives in turn. The first runs every time, and gives the priorities.
    """

    loss: LossFunction  # pure: it knows nothing of ranks
    weights: Sequence[keras.Variable]
    optimizer: OptimizerSettings
    period: int = 1  # in updates
    name: str = ""  # comes before the names of its metrics


class Candidate(NamedTuple):
    """One of the policies that a network holds, among which an offline run picks."""

    weights: Weights  # under which the network acts by it
    behaviour_weight: float | None = None  # how near it stays to the log, if the agent has such a scale
    settings: Mapping[str, float] = {}  # that would give this policy, if it has no such scale


class ReplayAgentSettings(OffPolicySettings, TargetSettings):
    """The keys of an agent that declares no `Settings` of its own."""


class Agent:
    """The base of every agent. By default it learns Discrete actions from replay, with one loss for all weights."""

    name: ClassVar[str]
    Settings: ClassVar[type[AgentSettings]] = ReplayAgentSettings  # its keys under `agent`
    # What naming this agent sets, over the preset's values.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # Other agents' keys are ignored with a warning. These would turn on something that it lacks, and are refused.
    refused_keys: ClassVar[Mapping[str, str]] = {
        "agent.target_network": "only pqn can do without one, and this agent is {agent}.",
        "agent.max_kl": "{agent} has no action probabilities to measure it on.",
        "agent.value_rescaling": "is a part of DQN and its variants, and not of {agent}.",
    }

    sampler: type[Sampler] = ReplaySampler
    has_target = False  # whether a copy of the network follows it, by its `TargetSettings`
    epsilon_greedy = True  # whether the `exploration` keys apply
    # Its reward unit online is the deviation of returns, so that values are about 1. Otherwise rewards are about 1.
    learns_in_return_deviations = False
    offset_shrinking = LARGE_CONSTANT  # says when, online, a constant is taken out of its rewards
    cuts_returns = False  # whether its n-step returns end before an exploratory action
    imitates_without_rewards = False  # whether it copies a log in which every reward is 0
    strength_key = ""  # the setting that says how far it strays from a log, if there is one
    max_kl: float | None = None  # a round's updates end once the metric `kl` exceeds this
    columns: Mapping[str, Column] = {}  # that `act` returns; they are stored, and join the batch
    state_size = 0  # of the state that `act` carries through an episode
    acts_with_target = False  # whether, online, the target network acts and is the run's policy
    future_steps = 0  # that each sample of a batch looks ahead; see `replay/lookahead.py`
    needs_next_action = False  # whether a batch has `next_action` and `has_next_action`
    round_metrics: Mapping[str, float] = {}  # of the latest round as a whole, logged as they are

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        if settings.recurrent and self.sampler is ReplaySampler:
            self.sampler = SequenceReplay

    def defines(self, method: str) -> bool:
        """Returns whether it overrides one of the methods that nothing calls otherwise."""
        return getattr(type(self), method) is not getattr(Agent, method)

    # Settings

    def problems(self, config: Config) -> Iterator[Problem]:
        """Yields the settings that it cannot run with."""
        if self.settings.recurrent:
            yield from self._recurrence_problems(config)
        if config.replay.hindsight_goals and (reason := self._why_no_hindsight(config)):
            yield Problem("replay.hindsight_goals", reason)
        for column in self.columns:
            if is_env_column(column) or column in (
                *Batch._fields,
                "weight",
                "state",
                RECURRENT_STATE,
                GREEDY,
            ):
                yield Problem("agent.name", f"its column {column} has the name of one of ours.")
            if config.dataset.paths and not self.sampler.on_policy:
                yield Problem(
                    "dataset.path",
                    f"{self.settings.name} learns from its own column {column}, which no dataset has.",
                )
        if config.online and isinstance(self.settings, OffPolicySettings):
            frames = config.env.frame_stack or _ATARI_FRAME_STACK
            least = config.actors.envs * (frames + self.settings.n_step + 2)
            if config.replay.capacity < least:
                yield Problem(
                    "replay.capacity",
                    f"{config.replay.capacity:,} is too small for {config.actors.envs} envs to hold one "
                    f"transition each. Use at least {least:,}.",
                )

    def _why_no_hindsight(self, config: Config) -> str | None:
        if self.sampler.on_policy:
            return f"{self.settings.name} has no replay to relabel. Use dqn, sac or td3."
        if not config.online:
            return "only an env that is being played can say what another goal would have paid. Train online."
        if self.settings.recurrent:
            return "the states that agent.memory stores have seen the real goal. Use env.frame_stack."
        return None

    def _recurrence_problems(self, config: Config) -> Iterator[Problem]:
        if self.state_size:
            yield Problem("agent.memory", f"{self.settings.name} already keeps a state of its own.")
        if self.future_steps or self.defines("return_schedule") or self.defines("q_values"):
            yield Problem("agent.memory", f"{self.settings.name} has no recurrent form. Use env.frame_stack.")
        for column in self.columns.keys() & {*SequenceBatch._fields, "successor"}:
            yield Problem("agent.name", f"its column {column} has the name of one that agent.memory needs.")
        steps = self.sampler.sample_steps(config)
        if config.train.batch_size % steps:
            yield Problem(
                "train.batch_size",
                f"counts steps, and a batch is made of whole sequences. So {config.train.batch_size:,} has to be a "
                f"multiple of agent.sequence_steps, which is {steps:,}.",
            )

    def open_questions(self, config: Config) -> Iterator[Problem]:
        """Yields the settings that a new run has to state. A stored run that left them open goes on as it began."""
        yield from ()

    def cautions(self, config: Config) -> Iterator[Problem]:
        """Yields the settings that work, but hardly as they were meant."""
        steps = self.sampler.sample_steps(config)
        if self.settings.recurrent and not self.settings.sequence_steps and steps < _SHORT_SEQUENCE_STEPS:
            yield Problem(
                "agent.memory",
                f"it learns from sequences of only {steps}, to fit this batch and round, and will hardly recall "
                "more steps than that. Set agent.sequence_steps, and make them multiples of it.",
            )

    def unused_keys(self) -> dict[str, str]:
        """Returns those of its own keys that its other settings leave without effect, each with the condition."""
        return {}

    def takes(self, action: ActionSpec) -> bool:
        """Returns whether it can learn this action space."""
        return action.discrete

    # The network

    def network(self, task: TaskSpec, frame_stack: int, seed: int = 0) -> Network:
        from hvd_rl.networks.network import Network

        return Network(self, task, frame_stack, seed)

    def shared_layers(self, torso: str, hidden: int) -> int:
        """Returns how many of the `hidden` layers end the torso. Each head has its own of the rest."""
        return max(hidden - 1, 0)

    def heads_apart(self, images: bool) -> Sequence[str]:
        """Returns the heads that share no layer with the others, and so get a second torso."""
        return ()

    def heads(self, widths: list[int], action: ActionSpec) -> dict[str, Any]:
        """Returns its heads by name. Q-values come from the one named `q`.

        `widths` has the width of the features, followed by those of the heads' hidden layers.
        """
        raise NotImplementedError

    def grid_heads(self, grid: tuple[int, int, int], widths: list[int], action: ActionSpec) -> dict[str, Any]:
        """Returns `heads`, for an agent that has to know which height, width and channels the features had."""
        return self.heads(widths, action)

    def q_values(self, network: Network, features: tf.Tensor, key: Key | None) -> tf.Tensor | Values:
        """Returns the Q-values, for an agent in which they are not just what the head `q` makes of the features."""
        raise NotImplementedError

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None:
        """Sets the weights that follow from a dataset alone. Before an offline run, every rank calls it."""

    def rescale_values(self, network: Network, factor: float) -> None:
        """Multiplies the values that the network has learned, because its reward unit changes.

        A head of the user's learns them anew.
        """
        for head in network.heads.values():
            if hasattr(head, "rescale_values"):
                head.rescale_values(factor)

    def warm_start(self, network: Network, weights: Weights, place: str) -> None:
        """Loads the weights of another run's policy. `place` begins the message if they do not fit."""
        source_heads = head_names(weights)
        if len(source_heads) == len(network.heads) == 1:  # logits and Q-values rank actions alike
            weights = with_head_renamed(weights, source_heads[0], *network.heads)
        network.load_state_dict(weights, place)

    def candidates(self, network: Network) -> list[Candidate]:
        """Returns the policies that the network holds at present. The first is the most cautious."""
        return [Candidate(network.state_dict())]

    # Acting

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision:
        """Returns the best action or, with a key, one that explores. By default it follows the `policy` head."""
        values = network(observation)
        policy = distribution(values.policy, mask, network.task.action)
        if key is None:
            return Decision(policy.mode(), values, {}, state)
        action = policy.sample(key.draws)
        return Decision(action, values, {"log_prob": policy.log_prob(action)}, state)

    @property
    def can_sample(self) -> bool:
        """Whether `act` draws from a policy, so that `evaluation.sample` means something."""
        return type(self).act is Agent.act

    def epsilon(self, config: Config, steps: np.ndarray) -> np.ndarray:
        """Returns the chance of a random action at each of the job's steps. Ranks and resuming do not change it."""
        if not self.epsilon_greedy:
            return np.zeros(steps.shape)
        exploration = config.exploration
        since_warmup = steps - self.sampler.cadence(config).warmup_steps
        if exploration.ladder:
            envs = config.actors.envs
            rates = 0.4 ** (1 + 7 * (steps % envs) / max(envs - 1, 1))
        elif exploration.decay_env_steps:
            elapsed = np.maximum(since_warmup / exploration.decay_env_steps, 0)
            decayed = np.minimum(elapsed, 1) if exploration.decay == "linear" else -np.expm1(-elapsed)
            rates = exploration.initial_epsilon + decayed * (
                exploration.final_epsilon - exploration.initial_epsilon
            )
        else:
            rates = np.full(steps.shape, exploration.final_epsilon)
        if exploration.until_fraction < 1:
            rates = np.where(steps < exploration.until_fraction * (config.train.env_steps or 0), rates, 0.0)
        if self.settings.initial_weights is not None:
            return rates  # a trained policy has better to offer than a random warm-up
        return np.where(since_warmup < 0, 1.0, rates)

    # Learning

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
        """Returns the sampler for a run of `updates`, on the rank that has `envs`.

        `frames_at` fetches observations by their slots in the buffer.
        """
        buffer.gives_next_action = self.needs_next_action
        if target.recurrent:
            return SequenceReplay(buffer, config, updates, ranks, target.recurrent.size)
        schedule = self.return_schedule if self.defines("return_schedule") else None
        kind = HindsightSampler if config.replay.hindsight_goals else ReplaySampler
        return kind(buffer, config, updates, ranks, schedule, self.future_steps)

    def return_schedule(self, update: int, total_updates: int) -> tuple[float, int]:
        """Returns the discount and the n of an update's n-step returns, for an agent in which they change."""
        raise NotImplementedError

    def objectives(self, network: Network, optimizer: OptimizerSettings) -> list[Objective]:
        return [Objective(self.loss, network.trainable_weights, optimizer)]

    def undecayed_weights(self, network: Network) -> list[keras.Variable]:
        """Returns the weights that learn at the full rate, whatever `optimizer.schedule` says."""
        return []

    def loss(self, networks: Networks, batch: Any, key: Key) -> Loss:
        raise NotImplementedError

    def after_update(self, networks: Networks, key: Key) -> None:
        """May assign to the weights of both networks. It is compiled, and its key is the same on all ranks."""
