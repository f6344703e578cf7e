"""Munchausen DQN (Vieillard et al., 2020) adds the log-probability of the action to its reward."""

from collections.abc import Iterator

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem


class Munchausen(DQN):
    name = "munchausen"
    defaults = NO_EXTRA_TERMS | {"agent.munchausen_scale": 0.9, "agent.double": False}

    def problems(self, config: Config) -> Iterator[Problem]:
        yield from super().problems(config)
        if not self.settings.munchausen_scale:
            yield Problem("agent.munchausen_scale", "0 turns Munchausen off. Use agent.name=dqn for that.")
