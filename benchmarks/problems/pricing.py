"""Clearance pricing. For ten weeks an item with limited stock gets a discount, and then what is left goes cheaply.

Four seasons follow one another. The log has no densities.
"""

import numpy as np
from scipy import stats

from problems.problem import GAMMA, Columns, Outcome, QuantityProblem

_SEASON_WEEKS = 10
_MOST_STOCK = 60
_SHAPE = (_SEASON_WEEKS, 4, 3, _MOST_STOCK + 1)
_week, _category, _store, _stock = np.indices(_SHAPE).reshape(4, -1)
_price = np.array([120.0, 60, 80, 20])[_category]
_is_last = _week == _SEASON_WEEKS - 1
_DISCOUNTS = np.linspace(0, 0.7, 281).round(4)
_SALVAGE = 0.05  # of the price


def _demand(states: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Returns the mean number of buyers in a week."""
    at_full_price = np.array([1.2, 1.4, 2, 3])[_category[states]] * np.array([1.5, 1, 0.7])[_store[states]]
    elasticity = np.array([3.2, 4, 2.2, 1.2])[_category[states]] * np.array([0.8, 1, 1.25])[_store[states]]
    return at_full_price * np.exp(elasticity * discounts - 0.06 * _week[states])


def _after(states: np.ndarray, sold: np.ndarray) -> np.ndarray:
    """Returns the next week's states. The last week has none, and stands in for it."""
    return states - sold + ~_is_last[states] * (len(_week) // _SEASON_WEEKS)


def _chances_of_demand() -> np.ndarray:
    """Returns [shelves, buyers, discounts], where a shelf is a state without its stock."""
    means = _demand(np.flatnonzero(_stock == 0)[:, None, None], _DISCOUNTS)
    chances = stats.poisson.pmf(np.arange(_MOST_STOCK + 1)[:, None], means)
    chances[:, -1] += 1 - chances.sum(1)
    return chances


_CHANCES = _chances_of_demand()


class Pricing(QuantityProblem):
    name = "pricing"
    episodes = 4000
    weeks = 52
    actions = _DISCOUNTS
    start = ((_week == 0) & (_stock >= 15)) / np.sum((_week == 0) & (_stock >= 15))
    _ladder = np.array([1, 1, 1, 2, 2, 3, 3, 4, 5, 5])[_week] + (_stock > 5 * (_SEASON_WEEKS - _week))
    rule = _DISCOUNTS.searchsorted(_ladder / 10)
    noise = (0.08, 0.01, 0.04)
    logs_propensities = False

    def around(self, usual: np.ndarray, noise: float) -> np.ndarray:
        """Returns a Gaussian about the `usual` discounts, which is clipped to their range."""
        below = stats.norm.cdf(_DISCOUNTS[:-1] + self.spacing / 2, _DISCOUNTS[usual, None], noise)
        return np.diff(below, prepend=0, append=1)

    def q_values(self, values: np.ndarray) -> np.ndarray:
        sold = np.minimum(np.arange(_MOST_STOCK + 1), _stock[:, None])
        salvage = _SALVAGE * _price[:, None] * (_stock[:, None] - sold)
        later = np.where(
            _is_last[:, None], salvage, GAMMA * values[_after(np.arange(len(sold))[:, None], sold)]
        )

        def expected(by_buyers: np.ndarray) -> np.ndarray:
            return (by_buyers.reshape(len(_CHANCES), _MOST_STOCK + 1, -1) @ _CHANCES).reshape(len(sold), -1)

        return expected(sold * _price[:, None]) * (1 - _DISCOUNTS) + expected(later)

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Outcome:
        discounts = _DISCOUNTS[actions]
        sold = np.minimum(generator.poisson(_demand(states, discounts)), _stock[states])
        left = _stock[states] - sold
        revenue = _price[states] * (sold * (1 - discounts) + _SALVAGE * left * _is_last[states])
        return Outcome(revenue, _is_last[states] | (left == 0), _after(states, sold))

    def readings(self, states: np.ndarray, generator: np.random.Generator) -> Columns:
        return {
            "weeks_left": _SEASON_WEEKS - _week[states],
            "category": np.array(["coats", "dresses", "shoes", "basics"])[_category[states]],
            "store_tier": np.array(["flagship", "mall", "outlet"])[_store[states]],
            "list_price": _price[states],
            "stock": _stock[states],
        }

    def first_weeks(self, generator: np.random.Generator) -> np.ndarray:
        return 13 * generator.integers(0, 4, self.episodes)
