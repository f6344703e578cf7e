"""IQN (Dabney et al., 2018): quantiles at sampled fractions."""

from hvd_rl.agents.q_learning.dqn import DQN


class IQN(DQN):
    name, named_for_head, defaults = "iqn", True, DQN.plain | {"agent.head": "implicit"}
