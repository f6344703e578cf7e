"""Discrete CQL (Kumar et al., 2020) is DQN with a penalty on the values of actions that were not logged."""

from collections.abc import Iterator

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem


class CQL(DQN):
    name = "cql"
    defaults = NO_EXTRA_TERMS | {"agent.cql_weight": 1.0}

    def cautions(self, config: Config) -> Iterator[Problem]:
        if not self.settings.cql_weight:
            yield Problem(
                "agent.cql_weight", "0 turns the conservative penalty off, so this cql is plain DQN."
            )
        yield from super().cautions(config)
