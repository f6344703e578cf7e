"""How to make an env, as plain data that can be sent to an actor."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class EnvRecipe:
    id: str | None = None
    factory: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    action_mask: bool = True
    info_metrics: tuple[str, ...] = ()
    ignore_keys: tuple[str, ...] = ()
    frame_stack_given: bool = False  # by the config, or by a dataset or a policy that it names
    wrappers: list[dict[str, Any]] = field(default_factory=list)  # each has a `callable` and its `kwargs`
    vectorized: bool = False
    # An actor's envs always move together, so they may be one vector env. Evaluation's episodes do not.
    in_lockstep: bool = False

    @property
    def name(self) -> str:
        return self.factory or self.id or ""

    @property
    def key(self) -> str:
        """The config key that names the env."""
        return "env.factory" if self.factory else "env.id"

    @property
    def names_code(self) -> bool:
        """The env's own name refers to code."""
        return ":" in self.name

    @property
    def code(self) -> dict[str, str]:
        """The references to code, by their config keys."""
        wrappers = {f"env.wrappers.{at}": wrapper["callable"] for at, wrapper in enumerate(self.wrappers)}
        return ({self.key: self.name} if self.names_code else {}) | wrappers

    def with_code(self, key: str, reference: str) -> "EnvRecipe":
        if key == self.key:
            return replace(self, factory=reference) if self.factory else replace(self, id=reference)
        wrappers = [dict(wrapper) for wrapper in self.wrappers]
        wrappers[int(key.rpartition(".")[2])]["callable"] = reference
        return replace(self, wrappers=wrappers)
