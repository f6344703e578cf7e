"""Corrects a policy's Q-values by what held-out episodes show of its returns.

A maximum of noisy estimates is too high, and the more so where they are highest. So the correction is a line.
"""

import numpy as np

from hvd_rl.ope.fitted_q import PolicyFit
from hvd_rl.ope.logged_steps import LoggedSteps

# A correction within this many standard errors of none is left out, and a greater one is shrunk by as much. The
# held-out episodes are few, and would otherwise add more error than they take out.
_STANDARD_ERRORS = 1.5
_MIN_SLOPE = 0.05  # so that the values keep their order
_MAX_SLOPE = 2.0


def calibration(
    steps: LoggedSteps, q_values: np.ndarray, policy: np.ndarray, fit: PolicyFit, level_error: float
) -> list[float]:
    """Returns the shift and the slope that turn Q-values [steps, actions] into returns.

    The slope is from the logged actions, and the level from the policy's, whose return has the error `level_error`.
    """
    values = fit.state_values[steps.state]
    logged_q = np.sum(q_values * steps.action, axis=1, dtype=float)
    deviations = logged_q - logged_q.mean()
    errors = values + fit.advantages + fit.td_errors - logged_q
    slope = 1.0
    if total_squares := deviations @ deviations:
        change = deviations @ errors / total_squares
        residuals = errors - errors.mean() - change * deviations
        change_error = np.linalg.norm(steps.episode_sums(deviations * residuals)) / total_squares
        # An error in one value passes on to those before it.
        slope += _shrunk(change, change_error * np.sqrt(steps.horizon))
    slope = float(np.clip(slope, _MIN_SLOPE, _MAX_SLOPE))
    mean_q = np.sum(q_values * policy, axis=1, dtype=float).mean()
    return [float(mean_q * (1 - slope) + _shrunk(values.mean() - mean_q, level_error)), slope]


def _shrunk(value: float, standard_error: float) -> float:
    bar = _STANDARD_ERRORS * standard_error
    return value - bar**2 / value if abs(value) > bar else 0.0
