"""The algorithms, one file each, and what they have in common. Only the names in `__all__` are public."""

from hvd_rl.agents.agent import Agent, Loss, Networks, Objective
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.outputs import Decision, Values
from hvd_rl.networks.random_key import Key

__all__ = ["DQN", "Agent", "Decision", "Key", "Loss", "Networks", "Objective", "Values", "tf"]
