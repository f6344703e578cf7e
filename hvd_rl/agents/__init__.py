"""The algorithms, one file each, and what they have in common. Only the names in `__all__` are public."""

from hvd_rl.agents.agent import Agent, Loss, Objective
from hvd_rl.networks.outputs import Decision

__all__ = ["Agent", "Decision", "Loss", "Objective"]
