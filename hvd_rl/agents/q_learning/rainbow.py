"""Rainbow (Hessel et al., 2018) combines six improvements of DQN."""

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS


class Rainbow(DQN):
    name = "rainbow"
    defaults = NO_EXTRA_TERMS | {
        "agent.head": "categorical",
        "agent.double": True,
        "agent.dueling": True,
        "agent.noisy": True,
        "agent.n_step": 3,
        "replay.prioritized": True,
        "exploration.initial_epsilon": 0.0,
        "exploration.final_epsilon": 0.0,
    }
