"""Multi-step returns of the replay-free agents. Every array is [env, step]."""

from typing import NamedTuple

import numpy as np


class Sequences(NamedTuple):
    reward: np.ndarray
    discount: np.ndarray  # gamma, or 0 after a terminal step
    # The next step belongs to the same episode and is here too. False at a time limit and at the round's
    # end, where the trace is cut but `next_value` still counts.
    continues: np.ndarray
    value: np.ndarray
    next_value: np.ndarray  # of the true successor, the last observation of an episode included


def _traced(errors: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """x[t] = errors[t] + decay[t] * x[t + 1]"""
    totals = errors.astype(np.float64)
    for step in reversed(range(errors.shape[1] - 1)):
        totals[:, step] += decay[:, step] * totals[:, step + 1]
    return totals


def _errors(steps: Sequences) -> np.ndarray:
    return steps.reward + steps.discount * steps.next_value - steps.value


def gae(steps: Sequences, trace: float) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    return _traced(_errors(steps), trace * steps.discount * steps.continues)


def q_lambda(steps: Sequences, trace: float) -> np.ndarray:
    """Peng's Q(lambda) returns, where `next_value` is the best legal Q-value."""
    onward = trace * steps.continues
    return _traced(steps.reward + steps.discount * (1 - onward) * steps.next_value, steps.discount * onward)


def v_trace(steps: Sequences, ratio: np.ndarray, trace: float) -> tuple[np.ndarray, np.ndarray]:
    """Value targets and policy-gradient advantages, with the importance `ratio` clipped at 1."""
    weight = np.minimum(ratio, 1)
    correction = _traced(weight * _errors(steps), trace * weight * steps.discount * steps.continues)
    ahead = steps.continues * np.pad(correction[:, 1:], [(0, 0), (0, 1)])
    return steps.value + correction, weight * (_errors(steps) + steps.discount * ahead)
