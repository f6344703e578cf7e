"""How to make an env, as plain data that can be sent to an actor."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hvd_rl.specs.spaces import Feature


@dataclass(frozen=True)
class EnvRecipe:
    """The config's `env` section as an actor needs it. It has an `id` or a `factory`, which takes precedence."""

    id: str | None = None
    factory: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    action_mask: bool | str = True
    action_bounds: list[Any] | None = None
    autoreset_mode: str | None = None
    info_metrics: tuple[str, ...] = ()
    ignore_keys: tuple[str, ...] = ()
    wrappers: list[dict[str, Any]] = field(default_factory=list)  # each has a `callable` and its `kwargs`
    vectorized: bool = False
    # Whether an actor's envs all move together, so that they may be one vector env. In evaluation they do not.
    in_lockstep: bool = False
    checks_precision: bool = False  # whether to refuse float64 observations that a float32 space cannot hold
    self_play: bool = False  # it has to be a game of two
    hindsight_goals: int = 0  # that its rows come with
    # A policy's `Feature`s as dicts, if it learned from a table. A Dict observation of those becomes its vector.
    table_features: list[dict[str, Any]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.factory or self.id or ""

    @property
    def key(self) -> str:
        """The config key that names the env."""
        return "env.factory" if self.factory else "env.id"

    @property
    def mask_name(self) -> str | None:
        """The key or method that `env.action_mask` names, if it names one."""
        return self.action_mask if isinstance(self.action_mask, str) else None

    @property
    def names_code(self) -> bool:
        """Whether the env's name refers to the user's code, as `module:callable` and `module:Id` do."""
        return ":" in self.name

    @property
    def code(self) -> dict[str, str]:
        """The recipe's references to the user's code, by their config keys."""
        references = {self.key: self.name} if self.names_code else {}
        for position, wrapper in enumerate(self.wrappers):
            references[f"env.wrappers.{position}"] = wrapper["callable"]
        return references

    def giving(self, features: Sequence[Feature]) -> "EnvRecipe":
        return replace(self, table_features=[asdict(feature) for feature in features])

    def with_code(self, key: str, reference: str) -> "EnvRecipe":
        """Returns a copy in which one of the references in `code` is replaced."""
        if key == self.key:
            return replace(self, factory=reference) if self.factory else replace(self, id=reference)
        position = int(key.removeprefix("env.wrappers."))
        wrappers = [dict(wrapper) for wrapper in self.wrappers]
        wrappers[position]["callable"] = reference
        return replace(self, wrappers=wrappers)
