"""What a dataset reader yields, and what a user reads from a dataset."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.specs.spaces import Leaves


@dataclass(frozen=True)
class Episode:
    """An unbroken run of T steps: step t goes from observation t to observation t + 1.

    A logged episode with a hole in it is several of these under one id. A terminal step whose successor
    was not logged gets any finite filler as the last observation.
    """

    id: int | str
    observations: Leaves  # each [T + 1, *field.shape], in the field's dtype
    actions: np.ndarray  # [T, *shape], the env's own values; indices where the actions are text labels
    rewards: np.ndarray  # [T] float32
    terminated: bool  # the last step ended the task, so nothing is bootstrapped from its successor
    truncated: bool = False  # the last step is known to have met a time limit; never set with `terminated`
    masks: np.ndarray | None = None  # [T + 1, actions] bool: the legal actions at each observation
    # Leading steps that are no transitions: their observations only fill the frame stacks of later ones.
    lead: int = 0

    def __len__(self) -> int:
        """The number of transitions."""
        return len(self.actions) - self.lead


class Transition(NamedTuple):
    episode_id: int | str
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool
