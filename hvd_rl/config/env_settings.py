"""The sections `env` and `actors`: which simulator a job uses, and the processes that step it."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from hvd_rl.config.section import Count, Positive, Section

_Bound = Annotated[float, Field(gt=-1e30, lt=1e30)]


class EnvSettings(Section):
    id: str | None = None
    """A Gymnasium id; `module:Id` imports the module first. `ALE/Pong-v5` and `MinAtar/Breakout-v0` work."""
    factory: str | None = None
    """`module:callable` or `file.py:callable` that returns a Gymnasium or PettingZoo env. It replaces `env.id`."""
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the env or the factory."""
    vectorized: bool = False
    """Take the id's own vector version, which steps all of an actor's envs in one call."""
    wrappers: Annotated[list[str | dict[str, dict[str, JsonValue] | None]], Field(max_length=64)] = Field(
        default_factory=list
    )
    """Applied in order. Each is `module:callable` or `file.py:callable`, or maps that to its keyword arguments."""
    frame_stack: Annotated[int, Field(ge=1, le=64)] | None = None
    """Observations that the policy sees at once. Default: 4 for Atari, what a dataset states, else 1."""
    max_episode_steps: Count | None = None
    """A time limit, in place of the env's own."""
    action_mask: bool | Annotated[str, Field(min_length=1)] = True
    """Obey `info["action_mask"]`, an `action_mask` key or `action_masks()`; or the key or method that this names."""
    action_bounds: Annotated[list[_Bound | list[_Bound]], Field(min_length=2, max_length=2)] | None = None
    """`[low, high]` of Box actions, within the env's own. Each is a number, or a list with one for each element."""
    autoreset_mode: Literal["NextStep", "SameStep", "Disabled"] | None = None
    """When a vector env resets an env that has ended, if it does not state that itself."""
    ignore_keys: Annotated[list[str], Field(max_length=1024)] = Field(default_factory=list)
    """Keys of a Dict observation that the policy does not see, such as `mission` or `arm/camera`."""
    info_metrics: Annotated[list[str], Field(max_length=64)] = Field(default_factory=list)
    """Keys of `info` whose values at the end of an episode are logged."""

    @property
    def wrapper_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each wrapper's reference, with its keyword arguments."""
        items = [{item: None} if isinstance(item, str) else item for item in self.wrappers]
        return [(name, kwargs or {}) for item in items for name, kwargs in item.items()]

    @property
    def given(self) -> bool:
        """Whether the config names an env. An offline run needs none."""
        return self.id is not None or self.factory is not None


class ActorSettings(Section):
    envs: Annotated[int, Field(ge=1, le=65_536)] = 8
    """Envs stepped side by side. At least the number of ranks."""
    processes: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """Actor processes. Default: one per spare core for bundled and vector envs, else [one per env](simulators.md)."""
    python: str | None = None
    """The interpreter of another virtualenv, with NumPy, Gymnasium and your simulator, to run actors in."""
    policy_device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where actions are computed. `auto` takes the rank's GPU for images, and the CPU otherwise."""
    timeout_seconds: Positive = 120
    """An actor counts as hung when one env step takes longer. Starting up may take five times this."""
    max_restarts: Annotated[int, Field(ge=0)] = 10
    """Actor restarts that each rank allows in one job."""
