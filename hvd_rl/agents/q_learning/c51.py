"""C51 (Bellemare et al., 2017) learns a distribution of returns on fixed atoms."""

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS


class C51(DQN):
    name = "c51"
    defaults = NO_EXTRA_TERMS | {"agent.head": "categorical"}
    named_for_head = True
