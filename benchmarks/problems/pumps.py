"""The fleet of scripts/pump_log.py, whose episodes all begin together and never end."""

import sys
from pathlib import Path

import numpy as np

from problems.problem import GAMMA, Columns, Outcome, Problem, draw

sys.path.append(str(Path(__file__).parents[2] / "scripts"))
import pump_log


class Pumps(Problem):
    name = "pumps"
    episodes = 1000
    weeks = pump_log.WEEKS
    actions = pump_log.ACTIONS
    start = pump_log.START
    rule = pump_log.logger(epsilon=0).argmax(1)
    noise = (0.15, 0.01, 0.1)

    def q_values(self, values: np.ndarray) -> np.ndarray:
        return pump_log.REWARD + GAMMA * pump_log.MOVE @ values

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Outcome:
        after = pump_log.AFTER[states, actions]
        burst = generator.random(len(states)) < pump_log.RISK[after]
        moves = np.where(burst[:, None], pump_log.RENEWED[after], pump_log.INTACT[after])
        reward = -pump_log.COSTS[states, actions] - pump_log.BURST * burst
        return Outcome(reward, np.zeros(len(states), bool), draw(moves, generator))

    def readings(self, states: np.ndarray, generator: np.random.Generator) -> Columns:
        return pump_log.readings(states, generator)

    def first_weeks(self, generator: np.random.Generator) -> np.ndarray:
        return np.zeros(self.episodes, int)
