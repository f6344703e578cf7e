"""Rainbow (Hessel et al., 2018)."""

from hvd_rl.agents.q_learning.dqn import DQN


class Rainbow(DQN):
    name = "rainbow"
    defaults = DQN.plain | {
        **{"agent.head": "categorical", "agent.double": True, "agent.dueling": True, "agent.noisy": True},
        **{"agent.n_step": 3, "replay.prioritized": True},
        **{"exploration.initial_epsilon": 0.0, "exploration.final_epsilon": 0.0},
    }
