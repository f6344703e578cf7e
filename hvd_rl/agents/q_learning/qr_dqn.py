"""QR-DQN (Dabney et al., 2018): a distribution of returns by its quantiles."""

from hvd_rl.agents.q_learning.dqn import DQN


class QRDQN(DQN):
    name, named_for_head, defaults = "qr_dqn", True, DQN.plain | {"agent.head": "quantile"}
