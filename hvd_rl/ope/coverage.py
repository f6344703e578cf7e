"""Whether a log shows the policy's actions in the states that the policy would lead to.

A policy may look covered at the logged states, and yet drift to others, where the log has its action only once or
twice. A regression then extrapolates, with a narrow interval. So states are grouped into cells, and the policy is
followed from cell to cell along the logged steps that took its action.
"""

import warnings

import numpy as np
from scipy.cluster import vq

from hvd_rl.ope.behaviour_model import Behaviour
from hvd_rl.ope.logged_steps import LoggedSteps

_MAX_CELLS = 96
_STEPS_PER_CELL = 100
_SAMPLE_STEPS = 10_000  # from which the cells are found
_MAX_FEATURES = 32
_FIXED_FEATURES_SHARE = 0.25  # of the others' variance. A policy cannot move what is fixed for an episode.
_KERNEL_WIDTH = (
    1.0  # within which a Box's action counts as the policy's, in the behaviour policy's deviations
)
# A cell is thin if the policy spends this many times the log's share of its time there, and each logged step with
# its action would have to stand for this share of all its time.
_MIN_CROWDING = 5
_MAX_SHARE_OF_A_STEP = 0.01


class Coverage:
    """Holds the cells, which do not depend on the policy."""

    def __init__(self, steps: LoggedSteps, behaviour: Behaviour) -> None:
        self._steps = steps
        self._behaviour = behaviour
        self._cell_of_state = _cells(steps)

    def thin_share(self, policy: np.ndarray) -> float:
        """Returns the discounted share of the policy's time in cells of which the log says next to nothing."""
        steps = self._steps
        count = self._cell_of_state.max() + 1
        cells = self._cell_of_state[steps.state]
        agreement = self._agreement(policy)
        agreeing_steps = np.bincount(cells, agreement, count)
        moves = np.zeros((count, count))
        np.add.at(moves, (cells, self._cell_of_state[steps.state + 1]), agreement * ~steps.terminal)
        # One made-up step stays in its cell, so that the policy lingers where the log does not show a way out.
        moves += np.eye(count) * np.mean(~steps.terminal)
        moves /= agreeing_steps[:, None] + 1
        starts = np.bincount(self._cell_of_state[steps.start_states], steps.start_weights, count)
        shares = np.linalg.solve(np.eye(count) - steps.gamma * moves.T, starts)
        shares /= shares.sum()
        is_crowded = shares > _MIN_CROWDING * np.bincount(cells, minlength=count) / len(cells)
        return float(shares @ (is_crowded & (shares > _MAX_SHARE_OF_A_STEP * agreeing_steps)))

    def _agreement(self, policy: np.ndarray) -> np.ndarray:
        """Returns [steps]: 1 where the logged action is the policy's, down to 0."""
        logged = self._steps.action
        if self._behaviour.deviation is None:
            return np.sum(policy * logged, axis=1)
        distances = (logged - policy) / (_KERNEL_WIDTH * self._behaviour.deviation)
        return np.exp(-0.5 * np.mean(np.square(distances), axis=1))


def _cells(steps: LoggedSteps) -> np.ndarray:
    """Returns each state's cell, by k-means on the features that a policy might move."""
    generator = np.random.default_rng(0)
    going_on = np.flatnonzero(~steps.terminal)
    count = min(_MAX_CELLS, len(going_on) // _STEPS_PER_CELL)
    if count < 2:
        return np.zeros(len(steps.features), int)
    sample = generator.permutation(going_on)[:_SAMPLE_STEPS]
    weights = _feature_weights(steps, sample)
    kept = np.argsort(weights)[-_MAX_FEATURES:]
    points = steps.features[:, kept] * weights[kept].astype(np.float32)
    visited = points[steps.state[sample]]
    distinct = np.unique(visited, axis=0)
    if len(distinct) <= count:
        return vq.vq(points, distinct)[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centres, _ = vq.kmeans2(visited, count, iter=4, minit="++", seed=generator)
    return vq.vq(points, centres)[0]


def _feature_weights(steps: LoggedSteps, sample: np.ndarray) -> np.ndarray:
    """Returns the share of each feature's variance that the previous step explains. Mere noise gets about 0."""
    before = steps.features[steps.state[sample]].astype(np.float64)
    after = steps.features[steps.state[sample] + 1].astype(np.float64)
    regressors = np.c_[before, steps.action[sample], np.ones(len(sample))]
    coefficients = np.linalg.lstsq(regressors.T @ regressors, regressors.T @ after)[0]
    variances = after.var(0)
    weights = (regressors @ coefficients).var(0) / np.maximum(variances, 1e-12)
    is_fixed = (before == after).all(0)
    spreads = variances * weights**2
    allowed = _FIXED_FEATURES_SHARE * spreads[~is_fixed].sum()
    weights[is_fixed] *= np.sqrt(min(1, allowed / max(spreads[is_fixed].sum(), 1e-12)))
    return weights
