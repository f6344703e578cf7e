"""The keys under `agent` that every agent has, and the groups of keys that several share.

An agent's `Settings` class, in its own file, derives from the groups that it needs and adds its own keys.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field, FiniteFloat, JsonValue

from hvd_rl.config.section import Count, Fraction, Positive, Section

_Width = Annotated[int, Field(ge=1, le=65_536)]
BINNED_HEADS = ("categorical", "hl_gauss")
_DEFAULT_ATOMS = {"categorical": 51, "hl_gauss": 51, "quantile": 200, "implicit": 64, "ensemble": 200}


class AgentSettings(Section):
    """The keys that every agent has."""

    # The user's loss or agent may read any agent's keys, so it gets the others as extras. The registry, which
    # knows them all, is what refuses an unknown key.
    model_config = ConfigDict(extra="allow", defer_build=True)
    image_network: ClassVar[str] = "nature"  # what `auto` means for a large image

    name: str = "dqn"
    """The algorithm; see [agents](agents.md)."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings of an agent of your own."""
    gamma: Fraction = 0.99
    """Discount per step."""
    reward_clip: Positive | None = None
    """Training clips each reward to plus or minus this. Reported returns are never clipped."""
    reward_constant: FiniteFloat | None = None
    """Training subtracts this from each reward, where all episodes have [one length](agents.md#units)."""
    fit_units: bool = True
    """Learn the same in [any unit](agents.md#units) of observation, reward and action. Off on a preset's own env."""
    normalize_rewards: bool = False
    """Online, rewards are divided by the running deviation of discounted returns, and `reward_clip` comes after."""
    loss: str | None = None
    """`module:callable` or `file.py:callable` that replaces the agent's loss."""
    loss_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for that function or class."""
    network: str = "auto"
    """`auto`, one of the [built-in networks](agents.md#networks), `module:callable` or `file.py:callable`."""
    network_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for a network of your own."""
    hidden_units: Annotated[list[_Width], Field(max_length=32)] | None = None
    """Widths of the dense layers. Default: the network's own."""
    memory: Literal["none", "gru", "lstm"] = "none"
    """A recurrent cell between the torso and the heads; see [recurrent policies](agents.md#recurrent-policies)."""
    memory_units: Annotated[int, Field(ge=1, le=4096)] = 64
    """Width of the recurrent cell."""
    memory_inputs: Annotated[list[Literal["action", "reward"]], Field(max_length=2)] = Field(
        ["action", "reward"]
    )
    """What the cell is told of the last step, beside the observation."""
    sequence_steps: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Consecutive steps that it learns from, and so the reach of a gradient. Default: up to 32, to fit the batch."""
    feature_bins: Annotated[int, Field(ge=0, le=256)] = 0
    """Above 0, an MLP also sees each number of a table in up to this many bins, and has a gate on each feature."""
    layer_norm: bool = False
    """LayerNorm after each hidden dense layer."""
    standardize: bool | None = None
    """Standardise numeric features and images inside the model. Default: numbers, with `fit_units` or a table."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Arithmetic in the network's torso. Weights, heads and losses stay float32."""
    initial_weights: str | None = None
    """A run folder whose policy this run starts from."""
    initial_policy: Literal["final", "best"] = "final"
    """Which of that folder's policies."""

    @property
    def is_plug_in(self) -> bool:
        """Whether the agent itself is the user's code."""
        return ":" in self.name

    @property
    def has_user_loss(self) -> bool:
        return self.is_plug_in or bool(self.loss)

    @property
    def recurrent(self) -> bool:
        return self.memory != "none"


class OffPolicySettings(AgentSettings):
    """The keys of an agent that learns from a replay buffer or a dataset."""

    n_step: Annotated[int, Field(ge=1, le=200)] = 1
    """Rewards summed before bootstrapping."""
    burn_in_steps: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Steps before a replayed sequence that only bring its state up to date. Default: half a sequence."""


class TargetSettings(AgentSettings):
    """The keys of an agent that has a target network."""

    target_period_updates: Count = 1000
    """Updates between moves of the target network."""
    target_step: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How far each move goes: 1 is a copy; a small value with a period of 1 is a soft target."""


class CutSettings(AgentSettings):
    """The key of an agent that learns the greedy policy's values from several steps of an exploring one."""

    cut_returns: bool = True
    """Online, a multi-step return ends before an exploratory action (Watkins, 1989). Off on a preset's own env."""


class HuberSettings(AgentSettings):
    """The key of an agent that regresses Q-values on targets."""

    huber_delta: Positive | None = 1.0
    """Errors beyond this count linearly. `null`: half the squared error, or the plain quantile loss."""


class DuelingSettings(AgentSettings):
    """The key of an agent with one Q-value for each Discrete action."""

    dueling: bool = False
    """Separate streams for the state's value and the actions' advantages."""


class QHeadSettings(DuelingSettings, HuberSettings):
    """The keys that shape a `QHead` and its temporal-difference loss."""

    head: Literal["scalar", "categorical", "hl_gauss", "quantile", "implicit", "ensemble"] = "scalar"
    """How an action's value is represented."""
    atoms: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Atoms or bins (default 51), quantiles (200), sampled fractions (64) or ensemble members (200)."""
    value_min: float | None = None
    """The lowest return that a categorical or HL-Gauss head represents. Default: its range is fitted to the returns."""
    value_max: float | None = None
    """The highest such return. With `fit_units`, a range that is given still grows to hold the returns."""
    noisy: bool = False
    """Factorised Gaussian noise in the head's layers."""
    scale_rewards: bool = False
    """Offline Q-learning measures errors in the log's own reward deviation. Q-values keep the rewards' unit."""
    value_rescaling: bool = False
    """Q-learning learns about the square root of returns, so rewards need no clipping. Q-values keep their unit."""

    @property
    def has_bins(self) -> bool:
        """Whether the head gives logits over a fixed range of returns."""
        return self.head in BINNED_HEADS

    @property
    def fits_range(self) -> bool:
        """Whether that range follows the returns."""
        return self.has_bins and (self.fit_units or None in (self.value_min, self.value_max))

    @property
    def atom_count(self) -> int:
        if self.head == "scalar":
            return 1
        return self.atoms or _DEFAULT_ATOMS[self.head]
