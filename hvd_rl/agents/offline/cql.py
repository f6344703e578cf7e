"""Discrete CQL (Kumar et al., 2020)."""

from hvd_rl.agents.agent import Problems
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.config.settings import Config


class CQL(DQN):
    name, defaults = "cql", DQN.plain | {"agent.cql_weight": 1.0}

    def cautions(self, config: Config) -> Problems:
        if not self.settings.cql_weight:
            yield "agent.cql_weight", "0 turns the conservative penalty off, so this cql is plain DQN."
        yield from super().cautions(config)
