"""A config's sections, with each key's default, range and meaning. All counts are for the whole job."""

import operator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr, SerializeAsAny, field_validator

from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.env_settings import ActorSettings, EnvSettings
from hvd_rl.config.provenance import Provenance
from hvd_rl.config.reading import ReadingSettings
from hvd_rl.config.section import MAX_COUNT, Count, Fraction, NonNegative, Positive, Section


class ExplorationSettings(Section):
    initial_epsilon: Fraction = 1.0
    """Chance of a random action when the warm-up ends. During the warm-up every action is random."""
    final_epsilon: Fraction = 0.05
    """Chance of a random action after the decay."""
    decay_env_steps: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 10_000
    """Length of a linear decay, or the steps in which an exponential one falls by a factor of e."""
    decay: Literal["linear", "exponential"] = "linear"
    """How the chance falls from the initial to the final one."""
    until_fraction: Fraction = 1.0
    """After this share of the run, no action is random."""
    ladder: bool = False
    """Ape-X's fixed rates in place of the decay: env i of N uses 0.4 ** (1 + 7 i / (N - 1))."""


class OptimizerSettings(Section):
    name: str = "adam"
    """`adam`, `adamw`, `radam`, `rmsprop`, `rmsprop_torch`, a Keras class such as `Lion`, or `file.py:class`."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Further keyword arguments for it, such as `weight_decay` or `beta_1`."""
    decays_biases: bool = True
    """Whether a `weight_decay` among those also applies to biases."""
    learning_rate: Positive = 1e-4
    """Step size at the first update. It is never scaled by the number of ranks."""
    epsilon: Positive = 1e-8
    """Added to the denominator. Both RMSProps are centred; `rmsprop` adds it inside the root, as Dopamine does."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to `final_learning_rate`."""
    final_learning_rate: NonNegative = 0.0
    """Where a schedule ends."""
    decay_updates: Count | None = None
    """Length of a schedule. Default: the whole run, so raising the run's length stretches it."""
    max_gradient_norm: Positive | None = 10.0
    """The summed gradient is clipped to this global norm."""


class ReplaySettings(Section):
    capacity: Count = 100_000
    """Observations kept, shared equally among the envs. An episode of T steps takes T + 1."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where batches are gathered. `auto` mirrors a rank's replay or data on its GPU if that leaves room."""
    prioritized: bool = False
    """Sample in proportion to priority."""
    priority_exponent: Fraction = 0.5
    """Priorities are raised to this power (alpha)."""
    initial_beta: Fraction = 0.4
    """Exponent of the importance weights at the first update."""
    final_beta: Fraction = 1.0
    """The same at the last update."""
    dataset_share: Fraction | None = None
    """Online, this share of each batch comes from `dataset.path`. Default: its steps count like any others."""
    hindsight_goals: Annotated[int, Field(ge=0, le=64)] = 0
    """Samples with a [later goal of their episode](simulators.md#goals), for each one with its real goal."""


class SelfPlaySettings(Section):
    snapshots: Annotated[int, Field(ge=0, le=100)] = 0
    """Earlier copies of the policy that are kept as [opponents](multi-agent.md#self-play); 0 turns self-play off."""
    every_env_steps: Count = 20_000
    """Period at which a snapshot is taken, and the oldest dropped."""
    snapshot_share: Fraction = 0.5
    """Share of the training games in which a snapshot has one seat. In the others, the policy has both."""


class DatasetSettings(ReadingSettings):
    path: str | list[str] | None = None
    """A file, a folder, a glob or a list of them, here or at a URL; see [datasets](datasets.md)."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Use this share of the episodes, spread evenly over the whole log."""
    validation_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """About this share of the episodes is held out by an offline run, for validation."""
    verdict_fraction: Annotated[float, Field(ge=0, le=0.4)] = 0.0
    """This further share is neither trained on nor picked by, so that the same log can give a verdict."""
    hold_out_latest: bool = True
    """Both shares of a log with dates are its latest episodes. Off, they are spread over the whole log."""
    memory_budget_gb: Positive | None = None
    """More data than this is memory-mapped from a cache. Default: a quarter of each host's free memory."""
    cache_folder: str | None = None
    """Where that cache lives. Default: `hvd_rl/datasets` under `XDG_CACHE_HOME` or `~/.cache`."""

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @field_validator("path", mode="before")
    @classmethod
    def _one_message_for_both_types(cls, value: Any) -> Any:
        names = value if isinstance(value, list) else [value]
        if value is not None and not (names and all(isinstance(name, str) and name for name in names)):
            raise ValueError("should be a path or a list of paths")
        return value


class TrainSettings(Section):
    env_steps: Count | None = None
    """Length of an online run."""
    updates: Count | None = None
    """Length of an offline run. Set exactly one of the two lengths."""
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] = 32
    """Transitions in one update, over all ranks."""
    updates_per_env_step: Annotated[float, Field(gt=0, le=1024)] = 0.25
    """The replay ratio, which is kept exactly."""
    warmup_env_steps: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 1000
    """Steps collected before the first update."""
    round_env_steps: Annotated[int, Field(ge=1, le=1 << 20)] = 128
    """Steps in one round of an online run. It is also the policy's lag."""
    overlap_acting: bool = True
    """Collect the next round while this one is learned. Off: no policy lag, and the two take turns."""
    epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    """Passes of a replay-free agent over each round. It has no replay ratio and no warm-up."""
    round_updates: Annotated[int, Field(ge=1, le=1 << 16)] = 100
    """Updates in one round of an offline run."""
    pick_policy: bool = False
    """An offline run's policy is the one that held-out episodes favour, of all its evaluations, not the latest."""
    sync_period_updates: Annotated[int, Field(ge=1, le=1 << 20)] = 1
    """Above 1, ranks learn apart and average their weights this often: [local SGD](scaling.md#local-sgd)."""
    stop_at_return: float | None = None
    """Stop, with a checkpoint, at the first evaluation whose mean return reaches this."""
    max_seconds: Positive | None = None
    """Wall-time budget of one job. When it is spent the job stops with a checkpoint."""
    eager: bool = False
    """Run networks and losses without compiling, so that `print` and `breakpoint` work in them."""


class EvaluationSettings(Section):
    episodes: Annotated[int, Field(ge=0, le=1_000_000)] = 10
    """Episodes in each evaluation, shared among the ranks; 0 turns evaluation in an env off."""
    every_env_steps: Count | None = None
    """Period of evaluation in an online run. There is always one at the end."""
    every_updates: Count | None = None
    """Period of evaluation and validation in an offline run. There is always one at the end."""
    epsilon: Fraction = 0.0
    """Chance of a random action."""
    sample: bool = False
    """Draw a policy's actions from its probabilities, in place of taking the likeliest. Not for Q-learning."""
    max_episode_steps: Count = 27_000
    """Longer episodes are cut here, scored as they stand and counted."""
    env_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Replace entries of `env.kwargs` during evaluation."""


class CheckpointSettings(Section):
    every_seconds: NonNegative = 300
    """Time between checkpoints; 0 takes one every round."""
    keep: Annotated[int, Field(ge=1, le=10_000)] = 2
    """Checkpoints kept. With 1 there is none to fall back on."""
    mirror: str | None = None
    """A [URL](checkpoints.md#object-storage) or a mounted folder that keeps a copy of the run, to resume from."""


class ClusterSettings(Section):
    learners: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Ranks that learn; [the rest only act](clusters.md#acting-ranks). Default: all, unless only some have GPUs."""
    replicas: Annotated[int, Field(ge=1, le=256)] = 1
    """GPUs, TPU cores or logical CPUs that [share each batch in one process](scaling.md#ranks-or-replicas)."""
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Arithmetic threads of each rank. Default: its share of the cores, or fewer where that is faster."""
    direct_sum: bool = True
    """Ranks on CPUs [sum gradients directly](scaling.md#the-direct-sum). Without, Horovod negotiates every sum."""
    deterministic: bool = True
    """On a GPU, use only kernels that repeat their bits. Without, the fastest run, and a seed fixes no weights."""
    timeout_seconds: Annotated[float, Field(ge=1, le=1_000_000)] = 60
    """A rank that sends nothing for this long counts as dead."""
    stall_seconds: Annotated[float, Field(ge=1)] = 300
    """A rank that is alive but makes no progress for this long ends the job."""


class TrackingSettings(Section):
    backend: Literal["none", "mlflow", "wandb"] = "none"
    """Also send the metrics to MLflow or to Weights & Biases."""
    project: str = "hvd_rl"
    """MLflow's experiment, or the W&B project."""
    uri: str | None = None
    """MLflow's server or a local folder; W&B's server, or `offline`. A password belongs in the environment."""


class Config(Section):
    """A whole experiment. Make one with `load_config`."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes every random draw."""
    env: EnvSettings = EnvSettings()
    actors: ActorSettings = ActorSettings()
    agent: SerializeAsAny[AgentSettings] = AgentSettings()  # in fact of the agent's own `Settings` class
    exploration: ExplorationSettings = ExplorationSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    replay: ReplaySettings = ReplaySettings()
    self_play: SelfPlaySettings = SelfPlaySettings()
    dataset: DatasetSettings = DatasetSettings()
    train: TrainSettings = TrainSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    cluster: ClusterSettings = ClusterSettings()
    tracking: TrackingSettings = TrackingSettings()

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.model_dump() == other.model_dump()

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def with_provenance(self, provenance: Provenance) -> Self:
        copy = self.model_copy()
        copy._provenance = provenance
        return copy

    @property
    def online(self) -> bool:
        return self.train.env_steps is not None

    @property
    def length_key(self) -> str:
        """The key that sets how long this run is."""
        return "train.env_steps" if self.online else "train.updates"

    @property
    def wrapper_keys(self) -> tuple[str, ...]:
        """A key for each wrapper, which `value` and `place` take as they take any other."""
        return tuple(f"env.wrappers.{index}" for index in range(len(self.env.wrappers)))

    def value(self, key: str) -> Any:
        if key in self.wrapper_keys:
            reference, _ = self.env.wrapper_calls[self.wrapper_keys.index(key)]
            return reference
        return operator.attrgetter(key)(self)

    def place(self, key: str) -> str:
        """Returns the key and where its value came from, to begin a message with."""
        source = self._provenance.places.get("env.wrappers" if key in self.wrapper_keys else key)
        return f"{source}: {key}" if source else key
