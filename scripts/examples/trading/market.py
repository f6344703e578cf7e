"""The trading env. A simulator keeps the account; this decides what is seen and what is rewarded."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from accounts import ACCOUNTS
from series import generate, observe, split

_DRIFT = 100  # the factor of gain or loss after which the cash moves to a new account


class Market(gym.Env):
    """Action 1 holds the asset until the next bar, and action 0 holds cash. Orders fill at the last close.

    The reward is the change in log net worth, in percent and after fees. A training episode starts at a
    random bar, and a held-out one covers its whole period.
    """

    def __init__(
        self,
        simulator: str,
        fee: float,
        window: int,
        episode_bars: int,
        held_out_fraction: float,
        prices: str = "sine",
        period: str = "training",
    ) -> None:
        self._closes = np.load(prices) if prices.endswith(".npy") else generate(prices)
        periods = split(len(self._closes), window, held_out_fraction)
        for name, value, choices in [("simulator", simulator, [*ACCOUNTS]), ("period", period, [*periods])]:
            if value not in choices:
                raise ValueError(f"{name} is {value!r}, and should be {' or '.join(choices)}")
        if not (isinstance(fee, int | float) and 0 <= fee < 1):
            raise ValueError(f"fee is {fee}, and should be a share of a trade, such as 0.001")
        if not isinstance(episode_bars, int) or episode_bars < 2:
            raise ValueError(f"episode_bars is {episode_bars}, and should be a whole number, at least 2")
        self._open_account, self._fee, self._window = ACCOUNTS[simulator], fee, window
        self._bars = periods[period]
        self._length = min(episode_bars, len(self._bars)) if period == "training" else len(self._bars)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (window + 1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        first = self._bars[self.np_random.integers(len(self._bars) - self._length + 1)]
        self._first, self._bar, self._last = first, first, first + self._length - 1
        self._worth, self._holding, self._trades = 1.0, False, 0
        self._open()
        return observe(self._closes, first, self._window, False), {}

    def step(self, action: int) -> Any:
        before, holding = self._worth, bool(action)
        if not self._holding and not 1 / _DRIFT < before / self._opened_with < _DRIFT:
            self._open()
        self._worth = self._opened_with * self._account.advance(holding)
        self._trades += holding != self._holding
        self._bar, self._holding = self._bar + 1, holding
        info = {
            "net_return": self._worth - 1,
            "buy_and_hold_return": (1 - self._fee) * self._closes[self._bar] / self._closes[self._first] - 1,
            "trades": self._trades,
        }
        observation = observe(self._closes, self._bar, self._window, holding)
        # The market goes on where the data ends, so that is a time limit and never a termination.
        return observation, 100 * math.log(self._worth / before), False, self._bar == self._last, info

    def _open(self) -> None:
        """An account whose prices and worth start from 1, so that a simulator's rounding never matters."""
        closes = self._closes[self._bar : self._last + 1]
        self._account, self._opened_with = self._open_account(closes / closes[0], self._fee), self._worth
