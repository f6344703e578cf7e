"""REM (Agarwal et al., 2020) trains an ensemble of Q-values on random mixtures of them."""

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS


class REM(DQN):
    name = "rem"
    defaults = NO_EXTRA_TERMS | {"agent.head": "ensemble"}
    named_for_head = True
