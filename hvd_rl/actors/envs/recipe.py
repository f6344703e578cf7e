"""How to make an env, as plain data that can be sent to an actor."""

from dataclasses import dataclass, field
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

    @property
    def name(self) -> str:
        return self.factory or self.id or ""

    @property
    def key(self) -> str:
        """The config key that names the env."""
        return "env.factory" if self.factory else "env.id"

    @property
    def names_code(self) -> bool:
        """Making it imports the user's code. Such a simulator may be slow, or allow one env per process."""
        return ":" in self.name
