"""C51 (Bellemare et al., 2017): a distribution of returns on fixed atoms."""

from hvd_rl.agents.q_learning.dqn import DQN


class C51(DQN):
    name, named_for_head, defaults = "c51", True, DQN.plain | {"agent.head": "categorical"}
