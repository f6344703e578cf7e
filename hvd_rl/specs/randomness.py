"""Stateless randomness: every draw is a function of (seed, purpose, counters), never of what ran before."""

import zlib

import numpy as np
from numpy.typing import ArrayLike


def random_bits(seed: int, purpose: str, *counters: ArrayLike) -> np.ndarray:
    """Returns 64 well-mixed bits for each element of the broadcast counters, in an array of at least one axis."""
    state = _mix(np.array([seed], np.uint64)) ^ np.uint64(zlib.crc32(purpose.encode()))
    for counter in counters:
        state = _mix(state) ^ np.asarray(counter).astype(np.uint64)
    return _mix(state)


def uniform(seed: int, purpose: str, *counters: ArrayLike) -> np.ndarray:
    """Returns floats in [0, 1), made of the 53 bits that a float64 holds."""
    return (random_bits(seed, purpose, *counters) >> np.uint64(11)) * 2.0**-53


def seeds(seed: int, purpose: str, *counters: ArrayLike) -> np.ndarray:
    """Returns seeds of 31 bits, which every simulator and TensorFlow accept."""
    return (random_bits(seed, purpose, *counters) >> np.uint64(33)).astype(np.int64)


def _mix(state: np.ndarray) -> np.ndarray:
    """Returns the result of one step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
