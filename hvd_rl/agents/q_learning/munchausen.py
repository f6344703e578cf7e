"""Munchausen DQN (Vieillard et al., 2020)."""

from hvd_rl.agents.agent import Problems
from hvd_rl.agents.q_learning.dqn import DQN
from hvd_rl.config.settings import Config


class Munchausen(DQN):
    name, defaults = "munchausen", DQN.plain | {"agent.munchausen_scale": 0.9, "agent.double": False}

    def problems(self, config: Config) -> Problems:
        yield from super().problems(config)
        if not self.settings.munchausen_scale:
            yield "agent.munchausen_scale", "0 turns Munchausen off. Use agent.name=dqn for that."
