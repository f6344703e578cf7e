"""Fitted Q evaluation (Le et al., 2019) on a linear basis, solved exactly, in the form of advantages.

A policy's values and advantages satisfy, in the mean at every state and action:

    reward - advantage(state, action) + gamma * value(next state) - value(state) = 0

Both are linear in their bases, so this is one linear system, that of g-estimation (Robins, 2004). The policy's lift
is minus the discounted sum of its advantages along the logged episodes (Kakade and Langford, 2002). So it is exactly
0 for a policy that does what the log did, and only the actions in which the two differ add noise.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import linalg

from hvd_rl.ope.action_basis import action_terms, policy_terms
from hvd_rl.ope.behaviour_model import Behaviour
from hvd_rl.ope.estimate import Estimate
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.ope.state_basis import state_basis

# The number of functions in each basis: at most this, a share of the steps, and what keeps arrays to `_MAX_CELLS`.
_MAX_FUNCTIONS = 320
_MIN_FUNCTIONS = 16
_STEPS_PER_FUNCTION = 12
_MAX_CELLS = 40_000_000
_VALUE_RIDGE = (
    1e-4  # of the steps' number. It settles the values of states that the log shows only at its cuts.
)
_NOISE_FUNCTIONS = 40
_MIN_NOISE_SHARE = 0.4  # of the mean, so that no step counts for too much
_WIDE_MODIFIERS = 3  # the first ones, whose coefficients have a wide prior
# The others' prior variance is the widest within this much of the best log-likelihood, times this factor. Effects
# vary more under a policy that makes use of them than under the behaviour policy, from which it is found.
_LIKELIHOOD_SLACK = 1.0
_PRIOR_WIDENING = 10
_ERROR_MARGIN = 1.15  # by which errors exceed the linearised ones, on the problems in benchmarks/problems
# The deviation of what the bases cannot express, as a share of the policy's gains and losses.
_BASIS_ERROR = 0.06
# A lift is also found with smoother values if its standard error is this many times the logged return's. That one
# is widened, and then taken if it still has less than this share of the first one's error.
_UNSTABLE = 5
_STIFF_WIDENING = 1.3
_STIFF_GAIN = 0.7
_BLOCK_ROWS = 8192


class PolicyFit(NamedTuple):
    """What the regression finds for one policy."""

    lift: Estimate
    state_values: np.ndarray  # [states]
    advantages: np.ndarray  # [steps], of the logged actions
    td_errors: np.ndarray  # [steps]


class FittedQ:
    """Holds all of the linear system that does not depend on the policy."""

    def __init__(self, steps: LoggedSteps, behaviour: Behaviour, *, stiff: bool = False) -> None:
        """A `stiff` system keeps values smoother."""
        self._steps = steps
        self._is_stiff = stiff
        self._behaviour = behaviour
        count = len(steps.reward)
        size = max(_MIN_FUNCTIONS, min(_MAX_FUNCTIONS, count // _STEPS_PER_FUNCTION, _MAX_CELLS // count))
        basis = state_basis(steps.features, steps.state, size)
        self._basis = basis.values
        self._acted = basis.values[steps.state]
        self._discounts = steps.gamma * ~steps.terminal
        self._differences = (
            self._acted - self._discounts[:, None].astype(np.float32) * basis.values[steps.state + 1]
        )
        ridge = _VALUE_RIDGE * count + _value_prior(steps, stiff) / basis.variances
        ridge[0] = 1e-9 * count
        self._value_system = linalg.lu_factor(_gram(self._acted, self._differences) + np.diag(ridge))

        self.logged_values = self._values_of(steps.reward)
        td_errors = self._td_errors(steps.reward, self.logged_values)
        self._completing_weights = self._weights_that_complete_cuts()
        self._occupancy = self._own_weights() + self._completing_weights
        self.logged_return = Estimate(self._return_scores(steps.reward))

        self._noise = self._noise_by_state(td_errors)
        self._logged_terms = action_terms(steps.action, behaviour)
        smooth = max(0, size // 2 // self._logged_terms.shape[1] - _WIDE_MODIFIERS)
        smooth_functions = self._acted[:, 1 : 1 + smooth] * np.sqrt(
            basis.variances[1 : 1 + smooth], dtype=np.float32
        )
        # An action's effect may be the same everywhere, or grow with the noise or the value, as what is at stake does.
        stakes = self._noise[:, None]
        values = self.logged_values[steps.state, None]
        worth = ((values - values.mean()) / max(values.std(), 1e-3 * steps.units.spread)).astype(np.float32)
        self._modifiers = np.concatenate(
            [np.ones_like(stakes), stakes, worth, stakes * smooth_functions], axis=1
        )
        regressors = _crossed(self._logged_terms, self._modifiers)
        self._instruments = self._as_instruments(regressors)
        self._prior_precisions = self._fit_prior(regressors / stakes, td_errors / self._noise)

    def fit(self, policy: np.ndarray) -> PolicyFit:
        """`policy` has its action at each step, in the form of the logged ones."""
        fit = self._solve(policy)
        error = fit.lift.standard_error
        if (
            self._is_stiff
            or self._steps.horizon == 1
            or error < _UNSTABLE * self.logged_return.standard_error
        ):
            return fit
        # For some policies the system is nearly singular. Smoother values cure that, at the price of some bias.
        stiff_fit = self._stiff_twin.fit(policy)
        lift = stiff_fit.lift.widened(_STIFF_WIDENING)
        return stiff_fit._replace(lift=lift) if lift.standard_error < _STIFF_GAIN * error else fit

    @functools.cached_property
    def _stiff_twin(self) -> "FittedQ":
        return FittedQ(self._steps, self._behaviour, stiff=True)

    def _solve(self, policy: np.ndarray) -> PolicyFit:
        steps = self._steps
        stakes = self._noise[:, None]
        logged_resemblance = policy_terms(steps.action, policy, self._behaviour) * stakes
        resemblance = logged_resemblance - policy_terms(policy, policy, self._behaviour) * stakes
        terms = self._logged_terms - action_terms(policy, self._behaviour)
        regressors = np.concatenate([_crossed(terms, self._modifiers), resemblance], axis=1, dtype=np.float32)
        instruments = np.concatenate([self._instruments, self._as_instruments(logged_resemblance)], axis=1)
        precisions = np.append(self._prior_precisions, [self._prior_precisions[0]] * resemblance.shape[1])

        system = linalg.lu_factor(_gram(instruments, regressors) + np.diag(precisions))
        logged_td_errors = self._td_errors(steps.reward, self.logged_values)
        coefficients = linalg.lu_solve(system, _gram(instruments, logged_td_errors))
        advantages = (regressors @ coefficients.astype(np.float32)).astype(np.float64)
        state_values = self.logged_values + self._values_of(-advantages)
        td_errors = self._td_errors(steps.reward - advantages, state_values)

        # The lift is linear in the rewards, and these are its weights.
        dual = linalg.lu_solve(system, -_gram(regressors, self._occupancy), trans=1)
        reward_weights = instruments @ dual.astype(np.float32)
        influences = steps.episode_sums(reward_weights * td_errors) * steps.episode_count
        influences *= _ERROR_MARGIN / np.sqrt(max(0.5, 1 - self._acted.shape[1] / len(td_errors)))
        scores = self._return_scores(-advantages) + influences - influences.mean()
        # What the log does not pin down keeps the prior's variance.
        doubts = dual * np.sqrt(precisions) * self._noise_unit
        # A policy that makes episodes last adds noise in proportion to its lift, so a low estimate looks too sure.
        gross = np.copysign(
            max(abs(scores.mean()), np.abs(self._occupancy) @ np.abs(advantages)), scores.mean()
        )
        tilts = (
            steps.episode_sums(reward_weights * (td_errors - logged_td_errors))
            * steps.episode_count
            / (gross or 1)
        )
        lift = Estimate(scores, doubts, tilts).with_doubt(_BASIS_ERROR * gross)
        return PolicyFit(lift, state_values, advantages, td_errors)

    def first_order_lift(self, policy: np.ndarray) -> Estimate:
        """Returns the sum of the behaviour policy's advantages of the policy's actions, along the logged episodes.

        It leaves out that the policy would come to other states. Only the actions' resemblance to the policy's is
        regressed on, so it needs far fewer episodes than `fit` to show whether the policy's choices pay.
        """
        steps = self._steps
        terms = policy_terms(steps.action, policy, self._behaviour)
        regressor = terms[:, 0] * self._noise
        at_policy = policy_terms(policy, policy, self._behaviour)[:, 0] * self._noise
        # Steps at which the policy takes the usual action would show that this beats exploring, and no more. So with
        # Discrete actions a step counts as far as the policy's action is unusual there.
        instrument = terms[:, 1 if steps.discrete else 0] / self._noise
        information = instrument @ regressor + self._prior_precisions[0]
        reward_weights = instrument * (self._occupancy @ at_policy) / information
        td_errors = self._td_errors(steps.reward, self.logged_values)
        return Estimate(steps.episode_sums(reward_weights * td_errors) * steps.episode_count)

    def first_order_lifts_of_constants(self) -> np.ndarray:
        """Returns, for each Discrete action, its mean advantage under the behaviour policy where it is allowed."""
        steps = self._steps
        regressors = _crossed(self._logged_terms, self._modifiers)
        system = _gram(self._instruments, regressors) + np.diag(self._prior_precisions)
        coefficients = np.linalg.solve(
            system, _gram(self._instruments, self._td_errors(steps.reward, self.logged_values))
        )
        effects = self._modifiers @ coefficients.reshape(steps.action.shape[1], -1).T.astype(np.float32)
        advantages = effects - np.sum(self._behaviour.mean * effects, axis=1, keepdims=True)
        return self._occupancy @ (advantages if steps.mask is None else advantages * steps.mask)

    def share_reaching(self, states: np.ndarray) -> float:
        """Returns the discounted share of episodes that come to one of the flagged states."""
        return float(self._occupancy @ (self._discounts * states[self._steps.state + 1]))

    # The behaviour policy's values, of any rewards

    def _values_of(self, rewards: np.ndarray) -> np.ndarray:
        """Returns [states], by least-squares temporal differences (Bradtke and Barto, 1996)."""
        values = np.zeros(len(self._basis))
        for _ in range(2):  # The second pass takes out float32's rounding, which a long horizon multiplies.
            correction = linalg.lu_solve(
                self._value_system, _gram(self._acted, self._td_errors(rewards, values))
            )
            values += correction[0] + self._basis[:, 1:] @ correction[1:].astype(np.float32)
        return values

    def _td_errors(self, rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
        state = self._steps.state
        return rewards + self._discounts * values[state + 1] - values[state]

    def _own_weights(self) -> np.ndarray:
        """Returns each step's weight in the mean discounted return, as far as the log goes."""
        steps = self._steps
        return steps.start_weights[steps.episode] * steps.gamma**steps.time

    def _weights_that_complete_cuts(self) -> np.ndarray:
        """Returns each step's weight in the mean of what would have followed the cuts."""
        steps = self._steps
        at_cuts = (steps.start_weights * steps.discounts_after_cut) @ self._basis[steps.final_states]
        return self._acted @ linalg.lu_solve(self._value_system, at_cuts, trans=1)

    def _return_scores(self, rewards: np.ndarray) -> np.ndarray:
        """Returns each episode's score for the behaviour policy's return, if the steps had these rewards."""
        steps = self._steps
        values = self._values_of(rewards)
        returns = steps.episode_sums(rewards * steps.gamma**steps.time)
        returns += steps.discounts_after_cut * values[steps.final_states]
        mean = steps.start_weights @ returns
        influences = steps.start_weights * (returns - mean)
        influences += steps.episode_sums(self._completing_weights * self._td_errors(rewards, values))
        return mean + steps.episode_count * (influences - influences.mean())

    # The regression of advantages

    def _noise_by_state(self, td_errors: np.ndarray) -> np.ndarray:
        """Returns the size of the TD errors in each step's state, whose mean is about 1."""
        sizes = np.abs(td_errors)
        if not sizes.any():
            return np.ones(len(sizes), np.float32)
        functions = self._acted[:, : min(_NOISE_FUNCTIONS, 1 + len(sizes) // 100)]
        coefficients = np.linalg.lstsq(_gram(functions, functions), _gram(functions, sizes / sizes.mean()))[0]
        return (functions @ coefficients).clip(_MIN_NOISE_SHARE).astype(np.float32)

    def _as_instruments(self, regressors: np.ndarray) -> np.ndarray:
        """Returns the regressors weighted by their steps' precision, less what the values take up of them."""
        weighted = (regressors / self._noise[:, None] ** 2).astype(np.float32)
        through_values = linalg.lu_solve(self._value_system, _gram(self._differences, weighted), trans=1)
        return weighted - self._acted @ through_values.astype(np.float32)

    def _fit_prior(self, regressors: np.ndarray, td_errors: np.ndarray) -> np.ndarray:
        """Returns each coefficient's prior precision, in units of the noise's. Both arguments have even noise.

        An action's mean effect may be as large as the returns' deviation. How much it varies between states is
        the most that the behaviour policy's TD errors allow (empirical Bayes).
        """
        spread = self._steps.units.spread
        self._noise_unit = max(float(td_errors.std()), 1e-3 * spread)
        wide_precision = (self._noise_unit / spread) ** 2
        is_mean = np.arange(regressors.shape[1]) % self._modifiers.shape[1] < _WIDE_MODIFIERS
        gram = _gram(regressors, regressors)
        moments = _gram(regressors, td_errors / self._noise_unit)
        # The mean effects are integrated out.
        regression = np.linalg.solve(
            gram[is_mean][:, is_mean] + wide_precision * np.eye(is_mean.sum()), gram[is_mean][:, ~is_mean]
        )
        information, directions = np.linalg.eigh(
            gram[~is_mean][:, ~is_mean] - gram[~is_mean][:, is_mean] @ regression
        )
        evidence = np.square(directions.T @ (moments[~is_mean] - moments[is_mean] @ regression))
        precisions = wide_precision * np.logspace(0, 8, 33)[:, None]
        information = information.clip(0)
        likelihoods = 0.5 * np.sum(
            evidence / (information + precisions) - np.log1p(information / precisions), axis=1
        )
        varying_precision = precisions[np.argmax(likelihoods >= likelihoods.max() - _LIKELIHOOD_SLACK), 0]
        return np.where(is_mean, wide_precision, max(wide_precision, varying_precision / _PRIOR_WIDENING))


def _value_prior(steps: LoggedSteps, stiff: bool) -> float:
    """Returns how many steps the prior of the smoothest value function is worth.

    Where the values of rare states are left to chance, that feeds back into the advantages and multiplies.
    """
    return (10.0 if steps.discrete else 1.0) * (15 if stiff else 1)


def _crossed(terms: np.ndarray, modifiers: np.ndarray) -> np.ndarray:
    """Returns [steps, terms * modifiers]: the product of each with each."""
    return (terms[:, :, None].astype(np.float32) * modifiers[:, None]).reshape(len(terms), -1)


def _gram(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns left.T @ right. Blocks are multiplied in float32, which is twice as fast, and summed in float64."""
    total = np.zeros((left.shape[1], *right.shape[1:]))
    for start in range(0, len(left), _BLOCK_ROWS):
        total += left[start : start + _BLOCK_ROWS].T @ right[start : start + _BLOCK_ROWS]
    return total
