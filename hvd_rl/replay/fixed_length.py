"""Finds a large constant in the rewards of episodes that all terminate after the same number of steps.

It changes no decision there, but most of each value is then the constant times the steps that are left. No value
offset takes that out, and without those steps the Q-values cannot have it back. So the user has to state it.
"""

import math
from collections import Counter, defaultdict

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.console import number_text
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Rows

_MAX_CONSTANT = 10  # in deviations of the rewards
_NEGLIGIBLE_DEVIATION = 1e-7  # of the mean
_FEWEST_EPISODES = 10


class FixedLengthCheck:
    """Watches a new run's first episodes. All ranks make every call together."""

    def __init__(self, envs: int, ranks: Ranks) -> None:
        self._ranks = ranks
        # The shortest episodes end first, so each env has to have ended more than one.
        self._episodes_needed = max(_FEWEST_EPISODES, 2 * envs)
        self._steps_so_far: dict[int, int] = defaultdict(int)  # by env
        self._lengths: Counter[int] = Counter()  # of the episodes that terminated
        self._is_done = False

    def problem_after(self, envs: np.ndarray, rows: Rows, rewards: Moments) -> str | None:
        """Takes in a round's rows, and returns what is wrong as soon as enough episodes have terminated.

        `rewards` are those of the whole job so far.
        """
        if self._is_done:
            return None
        lengths = []
        if len(envs):
            for env, kind in zip(envs.tolist(), rows["kind"].tolist(), strict=True):
                self._steps_so_far[env] = 0 if kind == NO_STEP else self._steps_so_far[env] + 1
                if kind == TERMINAL:
                    lengths.append(self._steps_so_far[env])
        for lengths_of_rank in self._ranks.gather(lengths):
            self._lengths.update(lengths_of_rank)
        has_enough = self._lengths.total() >= self._episodes_needed
        is_small = rewards.deviation * _MAX_CONSTANT > 2 * abs(rewards.mean)
        self._is_done = has_enough or len(self._lengths) > 1 or bool(is_small)
        return _problem(set(self._lengths), rewards) if has_enough else None


def problem_in_log(buffer: ReplayBuffer, ranks: Ranks) -> str | None:
    """Returns what is wrong with the dataset that the ranks' buffers hold."""
    kinds = buffer.arrays["kind"]
    first_slots = np.flatnonzero(kinds == NO_STEP)
    terminal_slots = np.flatnonzero(kinds == TERMINAL)
    lengths = terminal_slots - first_slots[first_slots.searchsorted(terminal_slots) - 1]
    reports = ranks.gather([len(lengths), np.unique(lengths)[:2].tolist()])
    rewards = Moments.of(buffer.arrays["reward"][kinds != NO_STEP]).over_ranks(ranks)
    if sum(count for count, _ in reports) < _FEWEST_EPISODES:
        return None
    return _problem({length for _, lengths in reports for length in lengths}, rewards)


def _problem(lengths: set[int], rewards: Moments) -> str | None:
    mean = float(rewards.mean)
    deviation = float(rewards.deviation)
    is_large = _NEGLIGIBLE_DEVIATION * abs(mean) < deviation < abs(mean) / _MAX_CONSTANT
    if len(lengths) > 1 or max(lengths) == 1 or not is_large:
        return None
    constant = f"{round(mean, -math.floor(math.log10(deviation))):.12g}"
    return (
        f"agent.reward_constant: the rewards vary by only {number_text(deviation, 3)} around {constant}, and every "
        f"episode terminates after {max(lengths):,} steps. The agent would learn little but that constant. If no "
        f"action can change an episode's length, set agent.reward_constant={constant}, which Q-values then leave "
        "out. To keep it, set 0."
    )
