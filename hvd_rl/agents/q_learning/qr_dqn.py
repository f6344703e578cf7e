"""QR-DQN (Dabney et al., 2018) learns the quantiles of the return."""

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS


class QRDQN(DQN):
    name = "qr_dqn"
    defaults = NO_EXTRA_TERMS | {"agent.head": "quantile"}
    named_for_head = True
