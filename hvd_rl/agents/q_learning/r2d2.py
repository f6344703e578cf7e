"""R2D2 (Kapturowski et al., 2019) is recurrent Double DQN on prioritised sequences, with rescaled values."""

from hvd_rl.agents.q_learning.dqn import DQN, NO_EXTRA_TERMS


class R2D2(DQN):
    name = "r2d2"
    defaults = NO_EXTRA_TERMS | {
        "agent.head": "scalar",
        "agent.memory": "lstm",
        "agent.value_rescaling": True,
        "agent.huber_delta": None,
        "agent.double": True,
        "agent.dueling": True,
        "agent.n_step": 5,
        "replay.prioritized": True,
        "replay.priority_exponent": 0.9,
        "replay.initial_beta": 0.6,
        "replay.final_beta": 0.6,
    }
