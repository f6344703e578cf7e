"""The multi-step returns and advantages of the on-policy agents. Every array here is [env, step]."""

from typing import NamedTuple

import numpy as np


class Sequences(NamedTuple):
    """One round's steps of each env, with the network's estimates of their values."""

    reward: np.ndarray
    discount: np.ndarray  # gamma, or 0 after a terminal step
    # Whether the next step belongs to the same episode and is here too. It is false at a time limit and at the
    # round's end, where the trace is cut but `next_value` still counts.
    continues: np.ndarray
    value: np.ndarray
    next_value: np.ndarray  # of the true successor, the last observation of an episode included


def gae(steps: Sequences, trace: float) -> np.ndarray:
    """Returns generalised advantage estimates (Schulman et al., 2016). `trace` is the paper's lambda."""
    return _sum_backwards(_td_errors(steps), decay=trace * steps.discount * steps.continues)


def q_lambda(steps: Sequences, trace: float) -> np.ndarray:
    """Returns Peng's Q(lambda) targets, given the best legal Q-value as `next_value`."""
    next_return_share = trace * steps.continues
    bootstrapped = steps.reward + steps.discount * (1 - next_return_share) * steps.next_value
    return _sum_backwards(bootstrapped, decay=steps.discount * next_return_share)


def v_trace(steps: Sequences, ratio: np.ndarray, trace: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns V-trace's value targets and policy-gradient advantages, with the importance `ratio` clipped at 1."""
    clipped_ratio = np.minimum(ratio, 1)
    td_errors = _td_errors(steps)
    decay = trace * clipped_ratio * steps.discount * steps.continues
    correction = _sum_backwards(clipped_ratio * td_errors, decay)
    next_correction = steps.continues * np.pad(correction[:, 1:], [(0, 0), (0, 1)])
    value_targets = steps.value + correction
    advantages = clipped_ratio * (td_errors + steps.discount * next_correction)
    return value_targets, advantages


def _td_errors(steps: Sequences) -> np.ndarray:
    return steps.reward + steps.discount * steps.next_value - steps.value


def _sum_backwards(terms: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Returns the totals for which totals[t] = terms[t] + decay[t] * totals[t + 1]."""
    totals = terms.astype(np.float64)
    for step in reversed(range(terms.shape[1] - 1)):
        totals[:, step] += decay[:, step] * totals[:, step + 1]
    return totals
