"""Finds the date from which the behaviour policy has been the one that is now in force.

If it never changed, a logged action's departure from the behaviour model is noise at any date. A change shows as a
step in the departure's mean, in all states or in some. The test is a CUSUM over the dates.
"""

import numpy as np

from hvd_rl.ope.behaviour_model import Behaviour, fit_behaviour
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.ope.state_basis import state_basis

_STATE_FUNCTIONS = 12
_MAX_ACTION_TERMS = 8
_MAX_CUTS = 400
_MAX_STEPS = 100_000  # that the test looks at
_MIN_STEPS = 50  # on each side
_MAX_SEARCHES = 6
_STANDARD_ERRORS = 6
# The least chi-squared divergence between two policies that counts. Halving an epsilon of 0.2 makes about 0.08.
_MIN_DIVERGENCE = 0.03


def present_behaviour(
    steps: LoggedSteps, dates: np.ndarray, max_updates: int
) -> tuple[float | None, Behaviour]:
    """Returns the date of the latest change, if there was one, and a model of the steps from then on."""
    changed = None
    behaviour = fit_behaviour(steps, max_updates)
    for _ in range(_MAX_SEARCHES):
        date = _clearest_change(steps, behaviour, dates)
        if date is None:
            break
        changed = date
        steps = steps.where(dates >= date)
        dates = dates[dates >= date]
        behaviour = fit_behaviour(steps, max_updates)
    return changed, behaviour


def _clearest_change(steps: LoggedSteps, behaviour: Behaviour, dates: np.ndarray) -> float | None:
    sample = np.sort(np.random.default_rng(0).permutation(len(dates))[:_MAX_STEPS])
    dates = dates[sample]
    cuts = np.unique(dates)
    if len(cuts) > _MAX_CUTS:
        cuts = np.unique(np.quantile(dates, np.linspace(0, 1, _MAX_CUTS, endpoint=False), method="lower"))
    period = cuts.searchsorted(dates, side="right") - 1
    before = np.bincount(period).cumsum()[:-1, None]
    after = len(dates) - before
    is_allowed = (np.minimum(before, after) >= _MIN_STEPS)[:, 0]
    if not is_allowed.any():
        return None
    moments = _whitened(_departures(steps, behaviour, sample))
    dimensions = moments.shape[1]
    if not dimensions:
        return None

    def sides(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the means before each cut and after it."""
        sums = np.stack([np.bincount(period, column) for column in values.T], axis=1).cumsum(0)
        return sums[:-1] / before, (sums[-1] - sums[:-1]) / after

    early, late = sides(moments)
    early_squares, late_squares = sides(np.square(moments))
    # The states on one side may be noisier than most, and the steps of one episode may depart together.
    variances = (
        np.maximum(early_squares - early**2, 1) / before + np.maximum(late_squares - late**2, 1) / after
    )
    episode_starts = np.flatnonzero(np.diff(steps.episode[sample], prepend=-1))
    variances *= max(1, np.square(np.add.reduceat(moments, episode_starts)).sum() / moments.size)
    excess = np.sum(np.square(late - early) / variances, axis=1) - dimensions
    divergence = excess * variances.mean(1)
    is_change = (excess > _STANDARD_ERRORS * np.sqrt(2 * dimensions) + 20) & (divergence > _MIN_DIVERGENCE)
    if not (is_change & is_allowed).any():
        return None
    strength = np.sum(np.square(late - early), axis=1) * (before * after)[:, 0]
    return float(cuts[1 + np.argmax(strength * (is_change & is_allowed))])


def _departures(steps: LoggedSteps, behaviour: Behaviour, sample: np.ndarray) -> np.ndarray:
    """Returns [steps, moments]: how the action departs from the model, times functions of the state."""
    mean = behaviour.mean[sample]
    distance = steps.action[sample] - mean
    if behaviour.deviation is None:
        commonest = np.argsort(-mean.sum(0))[:_MAX_ACTION_TERMS]
        terms = np.c_[distance[:, commonest], np.sum(distance * mean, axis=1)]
        mean = mean[:, commonest]
    else:
        z_scores = (distance / behaviour.deviation[sample])[:, :_MAX_ACTION_TERMS].clip(-4, 4)
        terms = np.c_[z_scores, np.abs(z_scores).mean(1) - np.abs(z_scores).mean()]
        mean = mean[:, :_MAX_ACTION_TERMS]
    features = steps.features[steps.state[sample]]
    functions = np.c_[state_basis(features, np.arange(len(sample)), _STATE_FUNCTIONS).values, mean]
    return (terms[:, :, None] * functions[:, None]).reshape(len(sample), -1).astype(np.float32)


def _whitened(moments: np.ndarray) -> np.ndarray:
    """Returns uncorrelated columns of unit variance. Directions that hardly vary show only the model's misfit."""
    moments = moments - moments.mean(0)
    variances, directions = np.linalg.eigh((moments.T @ moments).astype(np.float64) / len(moments))
    kept = variances > max(0.01 * variances[-1], 1e-4)
    return moments @ (directions[:, kept] / np.sqrt(variances[kept])).astype(np.float32)
