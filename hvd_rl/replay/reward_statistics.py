"""The sizes of a log's rewards and returns, by which agents and estimators learn alike in any unit.

A function here that is given `ranks` is a collective, and describes the steps of all ranks together.
"""

from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.moments import Moments, safe_divisor
from hvd_rl.specs.rows import TERMINAL

MAX_HORIZON = 10_000


class ValueUnits(NamedTuple):
    """The sizes of a log's rewards and values. All but `terminal_share` are proportional to the rewards' unit."""

    reward: float  # the deviation of the rewards
    mean_reward: float
    terminal_share: float  # the share of steps that are terminal
    offset: float  # roughly the behaviour policy's mean value
    spread: float  # the deviation of the logged returns, and at least `reward`


class StoredSteps(NamedTuple):
    """The steps of a dataset in their order. Each array is [steps]."""

    rewards: np.ndarray
    terminal: np.ndarray
    last: np.ndarray  # whether the step is the last of its episode, terminal or not


def returns_to_go(rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Returns the totals for which totals[t] = rewards[t] + discounts[t] * totals[t + 1].

    Each pass doubles the number of steps that a total holds, so a log of millions of steps needs few passes.
    """
    totals = rewards.astype(np.float64)  # totals[t] sums `span` steps from t on,
    span_discounts = discounts.astype(np.float64)  # and this is the product of their discounts
    span = 1
    while span < len(totals) and span_discounts.any():
        totals[:-span] += span_discounts[:-span] * totals[span:]
        span_discounts[:-span] *= span_discounts[span:].copy()
        span *= 2
    return totals


def horizon(gamma: float, terminal_share: float) -> float:
    """Returns the discounted length of an episode that ends with the probability `terminal_share` at each step."""
    return 1 / max(1 - gamma * (1 - terminal_share), 1 / MAX_HORIZON)


def value_units(
    rewards: np.ndarray, terminal: np.ndarray, last: np.ndarray, gamma: float, ranks: Ranks | None = None
) -> ValueUnits:
    """Returns the units of these steps. The arrays are those of `StoredSteps`."""
    rewards = rewards.astype(np.float64)

    def moments_of(*columns: np.ndarray) -> Moments:
        moments = Moments.of(np.stack(columns, axis=1))
        return moments.over_ranks(ranks) if ranks else moments

    of_steps = moments_of(rewards, terminal)
    mean_reward, terminal_share = of_steps.mean
    reward_deviation, _ = of_steps.deviation
    offset = mean_reward * horizon(gamma, terminal_share)
    # Without what would follow a cut, returns would differ by the steps left in the log, as values do not.
    completed = rewards + gamma * offset * (last & ~terminal)
    (return_deviation,) = moments_of(returns_to_go(completed, np.where(last, 0.0, gamma))).deviation
    reward_size = safe_divisor(reward_deviation, mean_reward)
    return ValueUnits(
        reward=float(reward_size),
        mean_reward=float(mean_reward),
        terminal_share=float(terminal_share),
        offset=float(offset),
        spread=float(max(return_deviation, reward_size)),
    )


def stored_steps(buffer: ReplayBuffer, gamma: float, clip: float | None) -> StoredSteps:
    """Returns the steps of a buffer that holds a dataset, with their rewards as a batch has them."""
    slots = np.flatnonzero(buffer.arrays["kind"])
    return StoredSteps(
        rewards=buffer.rewards(slots, gamma, clip),
        terminal=buffer.arrays["kind"][slots] == TERMINAL,
        last=np.diff(slots, append=-1) != 1,
    )


def buffer_units(buffer: ReplayBuffer, gamma: float, clip: float | None, ranks: Ranks) -> ValueUnits:
    """Returns the units of the dataset that the ranks' buffers hold."""
    steps = stored_steps(buffer, gamma, clip)
    return value_units(steps.rewards, steps.terminal, steps.last, gamma, ranks)


def return_bounds(rewards: np.ndarray, gamma: float, ranks: Ranks | None = None) -> tuple[float, float]:
    """Returns the lowest and the highest discounted return that an episode of such rewards can have."""
    extremes_here = [float(rewards.min(initial=0)), float(rewards.max(initial=0))]
    extremes = np.array(ranks.gather(extremes_here) if ranks else extremes_here)
    if gamma >= 1:
        return -np.inf, np.inf
    return float(extremes.min()) / (1 - gamma), float(extremes.max()) / (1 - gamma)


def return_bounds_by_ending(
    rewards: np.ndarray, terminal: np.ndarray, gamma: float, ranks: Ranks | None = None
) -> tuple[float, float]:
    """Returns tighter bounds than `return_bounds`, since an episode has only one terminal step."""
    here = [
        [float(part.min(initial=0)), float(part.max(initial=0))]
        for part in (rewards[terminal], rewards[~terminal])
    ]
    of_last, of_others = np.array(ranks.gather(here) if ranks else [here]).swapaxes(0, 1)
    horizon = 1 / (1 - gamma) if gamma < 1 else np.inf
    ends = [*of_last.ravel(), *(reward * horizon for reward in of_others.ravel() if reward)]
    return float(min(ends)), float(max(ends))


def reward_scale(buffer: ReplayBuffer, ranks: Ranks, gamma: float, clip: float | None) -> float:
    """Returns the length of the longest episode over the range of returns, as IQL's authors scale D4RL.

    Where episodes earn much the same that would be huge, so it is at most 1 over the rewards' deviation.
    """
    slots = buffer.usable_slots()
    rewards = buffer.rewards(slots, gamma, clip).astype(np.float64)
    range_per_step = _return_range_per_step(slots, rewards, ranks)
    moments = Moments.of(rewards).over_ranks(ranks)
    spread = max(range_per_step, float(moments.deviation))
    return 1 / safe_divisor(spread, float(moments.mean))


def longest_episode(buffer: ReplayBuffer, ranks: Ranks) -> int:
    """Returns the number of steps in the dataset's longest episode, which is at least 1."""
    slots = buffer.usable_slots()
    lengths = np.diff(_episode_starts(slots), append=len(slots))
    return max(ranks.gather(int(lengths.max(initial=1))))


def _return_range_per_step(slots: np.ndarray, rewards: np.ndarray, ranks: Ranks) -> float:
    """Returns the range of the episodes' undiscounted returns, over the length of the longest episode."""
    report = None
    if len(slots):
        starts = _episode_starts(slots)
        returns = np.add.reduceat(rewards, starts)
        lengths = np.diff(starts, append=len(slots))
        report = {
            "lowest": float(returns.min()),
            "highest": float(returns.max()),
            "longest": int(lengths.max()),
        }
    shards = [shard for shard in ranks.gather(report) if shard]
    if not shards:
        return 0.0
    return_range = max(shard["highest"] for shard in shards) - min(shard["lowest"] for shard in shards)
    return return_range / max(shard["longest"] for shard in shards)


def _episode_starts(slots: np.ndarray) -> np.ndarray:
    """Returns the indices in `slots` at which episodes start. A first observation's slot lies between any two."""
    return np.flatnonzero(np.diff(slots, prepend=-1) > 1)
