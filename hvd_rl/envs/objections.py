"""What an actor finds wrong with its envs as it starts them."""

from typing import NamedTuple


class Objection(NamedTuple):
    """A reason to refuse a new run. A run that has learned in this env keeps it, since its weights fit no other."""

    text: str
    only_with_replay: bool = False  # it harms only an agent that learns from the steps of earlier rounds

    @property
    def as_warning(self) -> str:
        return f"A new run in this env would be refused: {self.text}"
