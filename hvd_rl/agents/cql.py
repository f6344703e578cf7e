"""Discrete CQL (Kumar et al., 2020)."""

from hvd_rl.agents.dqn import DQN


class CQL(DQN):
    name, defaults = "cql", DQN.plain | {"agent.cql_weight": 1.0}
