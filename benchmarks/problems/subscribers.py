"""Each week a subscriber gets a tip, a gift or nothing, and then pays or leaves. The log cuts long stays short."""

import numpy as np

from problems.problem import GAMMA, Columns, Outcome, Problem, draw

GIFT, NOTHING, TIP = range(3)
_KEENEST = 5
_tier, _interest = np.indices((2, _KEENEST + 1)).reshape(2, -1)
_FEES = np.where(_tier, 60.0, 10.0)
_COSTS = np.array([12.0, 0.0, 0.5])
_LEAVING = 0.03 + 0.3 * np.exp(-0.6 * _interest[:, None]) * [0.5, 1, 1]


def _moves() -> np.ndarray:
    """Returns [state, action, next state]. Tips please the keen, and annoy the others."""
    is_keen = _interest[:, None] >= 3
    up = np.where(is_keen, [0.5, 0.1, 0.3], [0.5, 0.1, 0.05])
    down = np.where(is_keen, [0.05, 0.3, 0.2], [0.05, 0.3, 0.5])
    states = np.arange(len(_tier))
    moves = np.zeros((len(states), 3, len(states)))
    for change, chance in [(1, up), (-1, down), (0, 1 - up - down)]:
        moves[states, :, states - _interest + (_interest + change).clip(0, _KEENEST)] += chance
    return moves


_MOVES = _moves()


class Subscribers(Problem):
    name = "subscribers"
    episodes = 4000
    weeks = 30
    actions = np.array(["gift", "nothing", "tip"])
    start = np.where(_tier, 0.3, 0.7) * np.array([0, 1, 2, 3, 2, 0])[_interest] / 8
    rule = np.select([_interest == 0, _interest <= 2], [GIFT, TIP], NOTHING)
    noise = (0.3, 0.02, 0.1)

    def q_values(self, values: np.ndarray) -> np.ndarray:
        return (1 - _LEAVING) * (_FEES[:, None] + GAMMA * _MOVES @ values) - _COSTS

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Outcome:
        left = generator.random(len(states)) < _LEAVING[states, actions]
        return Outcome(
            ~left * _FEES[states] - _COSTS[actions], left, draw(_MOVES[states, actions], generator)
        )

    def readings(self, states: np.ndarray, generator: np.random.Generator) -> Columns:
        return {
            "tier": np.array(["basic", "premium"])[_tier[states]],
            "hours": (2 * 1.5 ** (_interest[states] + generator.uniform(0, 0.9, len(states)))).round(2),
            "age": generator.integers(18, 80, len(states)),
        }
