"""A series of closing prices, oldest first: generating one, splitting it, and what may be seen of it."""

import math

import numpy as np

SHAPES = ("sine", "random_walk")
_BARS = 3000
_SINE_PERIOD_BARS = 37.3  # not whole, so that held-out bars repeat no training bar


def generate(shape: str) -> np.ndarray:
    """A noisy sine wave has a pattern to find. A random walk has none, and shows what luck looks like."""
    noise = np.random.default_rng(0).normal(size=_BARS)
    if shape == "sine":
        return 100 + 10 * np.sin(2 * np.pi * np.arange(_BARS) / _SINE_PERIOD_BARS) + 0.1 * noise
    if shape == "random_walk":
        return 100 * np.exp(np.cumsum(0.01 * noise))
    raise ValueError(f"prices is {shape!r}, and should be {', '.join(SHAPES)} or a .npy file")


def split(bars: int, window: int, held_out_fraction: float) -> dict[str, range]:
    """The bars that each period trades on. The first `window` bars only fill the first observation."""
    if not (isinstance(held_out_fraction, float) and 0 < held_out_fraction < 1):
        raise ValueError(f"held_out_fraction is {held_out_fraction}, and should lie between 0 and 1")
    if not isinstance(window, int) or window < 1:
        raise ValueError(f"window is {window}, and should be a whole number of bars, at least 1")
    first_held_out = bars - math.floor(bars * held_out_fraction)
    periods = {"training": range(window, first_held_out), "held_out": range(first_held_out, bars)}
    if min(map(len, periods.values())) < 2:
        raise ValueError(
            f"{bars} bars are too few for a window of {window}, two bars to train on and two to hold out"
        )
    return periods


def observe(closes: np.ndarray, bar: int, window: int, holding: bool) -> np.ndarray:
    """The log returns up to this bar's close, in percent, and then the position."""
    returns = 100 * np.diff(np.log(closes[bar - window : bar + 1]))
    return np.append(returns, holding).astype(np.float32)
