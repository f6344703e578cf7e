"""Single bids in first-price auctions. A bid that wins pays itself, and earns what the visit is worth.

The rule of thumb ignores the competition, `hour` has no effect, and the log has densities.
"""

import numpy as np
from scipy import special

from problems.problem import Columns, Outcome, QuantityProblem

_level, _rivals, _device = np.indices((20, 8, 3)).reshape(3, -1)
_worth = (4 + 0.3 * _level) * np.array([1.0, 0.8, 1.2])[_device]
_BIDS = np.linspace(0, 10, 501).round(2)
_WINS = special.expit((_BIDS - (1 + 0.5 * _rivals[:, None])) / 0.5)


class Bidding(QuantityProblem):
    name = "bidding"
    episodes = 20_000
    weeks = 52
    actions = _BIDS
    start = np.full(len(_worth), 1 / len(_worth))
    rule = _BIDS.searchsorted(2 + 0.25 * _worth)
    noise = (1.0, 0.1, 0.4)

    def q_values(self, values: np.ndarray) -> np.ndarray:
        return _WINS * (_worth[:, None] - _BIDS)

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Outcome:
        won = generator.random(len(states)) < _WINS[states, actions]
        return Outcome(won * (_worth[states] - _BIDS[actions]), np.ones(len(states), bool), states)

    def readings(self, states: np.ndarray, generator: np.random.Generator) -> Columns:
        return {
            "visitor_score": _level[states] * 5,
            "rivals": _rivals[states] + 1,
            "device": np.array(["desktop", "phone", "tablet"])[_device[states]],
            "hour": generator.integers(0, 24, len(states)),
        }
