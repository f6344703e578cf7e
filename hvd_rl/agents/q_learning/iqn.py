"""IQN (Dabney et al., 2018) learns the quantiles of the return at sampled fractions."""

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS


class IQN(DQN):
    name = "iqn"
    defaults = NO_EXTRA_TERMS | {"agent.head": "implicit"}
    named_for_head = True
