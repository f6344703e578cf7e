"""The sizes of a log's rewards and returns, by which agents and estimators learn alike in any unit."""

from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import TERMINAL

MAX_HORIZON = 10_000


class ValueUnits(NamedTuple):
    """The sizes of a log's rewards and values. All are proportional to the rewards' unit."""

    reward: float  # their deviation
    mean_reward: float
    ending: float  # the share of steps that are terminal
    offset: float  # roughly the logger's mean value
    spread: float  # of the logged returns


def returns_to_go(rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """x[t] = rewards[t] + discounts[t] * x[t + 1]"""
    totals, discounts, reach = rewards.astype(np.float64), discounts.astype(np.float64), 1
    while reach < len(totals) and discounts.any():  # each pass doubles the steps that a total holds
        totals[:-reach] += discounts[:-reach] * totals[reach:]
        discounts[:-reach] *= discounts[reach:].copy()
        reach *= 2
    return totals


def horizon(gamma: float, ending: float) -> float:
    """The discounted length of an episode that ends with this chance at each step."""
    return 1 / max(1 - gamma * (1 - ending), 1 / MAX_HORIZON)


def value_units(
    rewards: np.ndarray, terminal: np.ndarray, last: np.ndarray, gamma: float, ranks: Ranks | None = None
) -> ValueUnits:
    """`last` marks each episode's last step. With `ranks` it is a collective, over all their steps."""
    rewards = rewards.astype(np.float64)
    moments = Moments.of(np.stack([rewards, terminal, returns_to_go(rewards, gamma * ~last)], 1))
    moments = moments.over_ranks(ranks) if ranks else moments
    (mean, ending, _), (deviation, _, spread) = moments.mean, moments.deviation
    size = deviation if deviation > 1e-6 * abs(mean) else abs(mean) or 1.0
    return ValueUnits(*map(float, (size, mean, ending, mean * horizon(gamma, ending), max(spread, size))))


def stored_steps(buffer: ReplayBuffer, clip: float | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of a dataset's steps: the rewards, which are terminal, and which are the last of their episode."""
    slots = np.flatnonzero(buffer.arrays["kind"])
    rewards, terminal = buffer.arrays["reward"][slots], buffer.arrays["kind"][slots] == TERMINAL
    return rewards.clip(-clip, clip) if clip else rewards, terminal, np.diff(slots, append=-1) != 1


def buffer_units(buffer: ReplayBuffer, gamma: float, clip: float | None, ranks: Ranks) -> ValueUnits:
    return value_units(*stored_steps(buffer, clip), gamma, ranks)


def return_bounds(rewards: np.ndarray, gamma: float, ranks: Ranks | None = None) -> tuple[float, float]:
    """The least and the most that an episode of such rewards can return. With `ranks` it is a collective."""
    own = [float(rewards.min(initial=0)), float(rewards.max(initial=0))]
    ends = np.array(ranks.gather(own) if ranks else own)
    return (
        (float(ends.min()) / (1 - gamma), float(ends.max()) / (1 - gamma)) if gamma < 1 else (-np.inf, np.inf)
    )


def reward_scale(buffer: ReplayBuffer, ranks: Ranks, clip: float | None) -> float:
    """The longest episode over the range of returns, as IQL's authors scale D4RL. A collective.

    Where episodes earn much the same that would be huge, so it is at most 1 over the rewards' deviation.
    """
    slots = buffer.usable_slots()
    rewards = buffer.arrays["reward"][slots].astype(np.float64)
    rewards = rewards.clip(-clip, clip) if clip else rewards
    starts = _episode_starts(slots)
    returns, lengths = np.add.reduceat(rewards, starts), np.diff(starts, append=len(slots))
    own = [float(returns.min()), float(returns.max()), int(lengths.max())] if len(slots) else None
    lowest, highest, longest = np.transpose([report for report in ranks.gather(own) if report] or [[0, 0, 1]])
    moments = Moments.of(rewards).over_ranks(ranks)
    size = abs(float(moments.mean))
    spread = max((highest.max() - lowest.min()) / longest.max(), float(moments.deviation))
    return float(1 / (spread if spread > 1e-6 * size else size or 1))


def longest_episode(buffer: ReplayBuffer, ranks: Ranks) -> int:
    """In steps. A collective."""
    slots = buffer.usable_slots()
    return max(ranks.gather(int(np.diff(_episode_starts(slots), append=len(slots)).max(initial=1))))


def _episode_starts(slots: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(slots, prepend=-1) > 1)  # a first observation lies between two episodes
