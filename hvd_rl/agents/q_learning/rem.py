"""REM (Agarwal et al., 2020): an ensemble that is trained on random mixtures."""

from hvd_rl.agents.q_learning.dqn import DQN


class REM(DQN):
    name, named_for_head, defaults = "rem", True, DQN.plain | {"agent.head": "ensemble"}
