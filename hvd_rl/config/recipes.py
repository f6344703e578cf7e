"""What each `agent.name` stands for. Keys that a recipe leaves out keep the preset's values."""

from typing import Any

_PLAIN = {"agent.munchausen_scale": 0.0, "agent.cql_weight": 0.0}
_SCALAR = _PLAIN | {
    "agent.head": "scalar",
    "agent.dueling": False,
    "agent.noisy": False,
    "replay.prioritized": False,
}
_REPLAY_FREE = _SCALAR | {"agent.double": False, "agent.n_step": 1}

RECIPES: dict[str, dict[str, Any]] = {
    "dqn": _PLAIN | {"agent.head": "scalar"},
    "c51": _PLAIN | {"agent.head": "categorical"},
    "qr_dqn": _PLAIN | {"agent.head": "quantile"},
    "iqn": _PLAIN | {"agent.head": "implicit"},
    "rem": _PLAIN | {"agent.head": "ensemble"},
    "munchausen": _PLAIN | {"agent.munchausen_scale": 0.9, "agent.double": False},
    "rainbow": _PLAIN
    | {
        "agent.head": "categorical",
        "agent.double": True,
        "agent.dueling": True,
        "agent.noisy": True,
        "agent.n_step": 3,
        "replay.prioritized": True,
        "exploration.initial_epsilon": 0.0,
        "exploration.final_epsilon": 0.0,
    },
    "cql": _PLAIN | {"agent.cql_weight": 1.0},
    "bcq": _PLAIN | {"agent.double": True},
    "bc": _SCALAR,
    "pqn": _REPLAY_FREE
    | {
        "agent.layer_norm": True,
        "agent.target_network": False,
        "agent.trace_lambda": 0.65,
        "agent.huber_delta": None,
    },
    "ppo": _REPLAY_FREE | {"agent.trace_lambda": 0.95, "train.overlap_acting": False, "train.epochs": 4},
    "impala": _REPLAY_FREE | {"agent.trace_lambda": 1.0},
}
# These names are the names of their heads, so another head under them is a mistake.
NAMED_FOR_HEAD = ("c51", "qr_dqn", "iqn", "rem")
REPLAY_PARTS = tuple(key for key in _REPLAY_FREE if key != "agent.dueling")
