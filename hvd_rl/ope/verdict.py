"""From estimates to a decision: is a policy better than the one that wrote the log, or than a baseline?"""

import functools
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from hvd_rl.ope.behaviour_model import Behaviour
from hvd_rl.ope.coverage import Coverage
from hvd_rl.ope.estimate import Estimate, Interval
from hvd_rl.ope.fitted_q import FittedQ
from hvd_rl.ope.importance_sampling import WeightedEstimates, probabilities_of_logged, weighted_estimates
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.replay.holdout import MIN_VERDICT_EPISODES
from hvd_rl.replay.reward_statistics import MAX_HORIZON

MAX_UNTRIED_SHARE = 0.1
_MAX_THIN_SHARE = 0.25
# Importance weights say nothing of what follows a cut, so they decide only if that counts for at most this much.
_MAX_WEIGHT_AFTER_CUT = 0.05
_MAX_WIDTH = 6  # of an interval about 0 that still says something, in deviations of the logged returns

Verdict = Literal["better", "unknown", "worse"]


class Lift(TypedDict):
    """One return minus another, with its 95% interval. All are None where the log cannot tell."""

    lift: float | None
    lift_low: float | None
    lift_high: float | None


def lift_of(estimate: Estimate | None) -> Lift:
    if estimate is None:
        return {"lift": None, "lift_low": None, "lift_high": None}
    centre, low, high = estimate.interval()
    return {"lift": centre, "lift_low": low, "lift_high": high}


class Appraisal(NamedTuple):
    """What the estimators make of one policy."""

    lifts: dict[
        str, Estimate
    ]  # over the behaviour policy, by each estimator that is sound for it on this log
    weighted: WeightedEstimates | None  # None without propensities
    untried_share: float  # of the logged states, in which its action is all but never taken
    thin_share: float  # of its own time, in states where the log hardly has its action


class Comparison(NamedTuple):
    verdict: Verdict
    reason: str
    estimator: str = "fitted_q"  # the one of `lifts` that the verdict is from
    lifts: dict[str, Estimate] = {}  # empty if no figure would mean anything  # noqa: RUF012

    @property
    def lift(self) -> Estimate | None:
        return self.lifts.get(self.estimator)


class Judge:
    """Estimates and compares policies on one log. `widening` multiplies every standard error."""

    def __init__(self, steps: LoggedSteps, behaviour: Behaviour, widening: float = 1) -> None:
        self.steps = steps
        self._behaviour = behaviour
        self._widening = widening
        self.fitted_q = FittedQ(steps, behaviour)
        self._coverage = Coverage(steps, behaviour)
        self.logged_return = self.fitted_q.logged_return.widened(widening)
        self._weights_may_decide = steps.start_weights @ steps.discounts_after_cut <= _MAX_WEIGHT_AFTER_CUT

    @functools.cached_property
    def share_beyond_the_log(self) -> float:
        """The discounted share of episodes that reach a value of a feature at which the log has no step."""
        features = self.steps.features
        acted = features[self.steps.state]
        is_beyond = ((features < acted.min(0)) | (features > acted.max(0))).any(axis=1)
        return float(np.clip(self.fitted_q.share_reaching(is_beyond), 0, 1))

    def appraise(self, policy: np.ndarray) -> Appraisal:
        """`policy` has its action at each step, in the form of the logged ones."""
        steps = self.steps
        fit = self.fitted_q.fit(policy)
        # What happens beyond the log is a guess, which may be off by as much as the lift that the log shows.
        thin_share = self._coverage.thin_share(policy)
        guessed_share = self.share_beyond_the_log + thin_share
        lifts = {"fitted_q": fit.lift.with_doubt(guessed_share * fit.lift.value / 2)}
        weighted = None
        if steps.propensity is not None:
            probabilities = probabilities_of_logged(steps, policy, self._behaviour)
            weighted = weighted_estimates(steps, probabilities, fit.td_errors, fit.state_values)
            # Otherwise the log lacks the heavy weights that matter, and an estimate is wrong with a narrow interval.
            if weighted.reliable:
                lifts |= {
                    name: value - self.fitted_q.logged_return for name, value in weighted.returns.items()
                }
        lifts = {name: lift.widened(self._widening) for name, lift in lifts.items()}
        return Appraisal(lifts, weighted, self._behaviour.untried_share(policy, steps.action), thin_share)

    def compare(self, policy: Appraisal, baseline: Appraisal | None = None) -> Comparison:
        """Returns the verdict on a policy against a baseline, or by default against the behaviour policy."""
        lifts = policy.lifts
        appraisals = {"policy": policy}
        if baseline:
            lifts = {
                name: lift - baseline.lifts[name] for name, lift in lifts.items() if name in baseline.lifts
            }
            appraisals["baseline"] = baseline
        # Reliable weights need no model to be right, so they are preferred. Otherwise they can still contradict it.
        if "doubly_robust" in lifts and self._weights_may_decide:
            bounded = {name: lift for name, lift in lifts.items() if np.isfinite(lift.interval()).all()}
            return decide(bounded | {"doubly_robust": lifts["doubly_robust"]}, "doubly_robust")
        for whose, appraisal in appraisals.items():
            if reason := _lack_of_coverage(appraisal, whose):
                return Comparison("unknown", reason)
        lift = lifts["fitted_q"].interval()
        if not lift.sign and lift.high - lift.low > _MAX_WIDTH * self.steps.units.spread:
            return Comparison("unknown", "The log says too little of the states that the policy leads to.")
        return decide(lifts, "fitted_q")

    def of_group(self, lift: Estimate, episodes: np.ndarray) -> Estimate | None:
        """Returns the lift from the starts of the flagged episodes, or None if they are too few."""
        is_start = self.steps.start_weights > 0
        if np.sum(episodes & is_start) < MIN_VERDICT_EPISODES:
            return None
        return Estimate(lift.value + (lift.scores - lift.value) * is_start.mean(), lift.doubts).of(
            episodes & is_start
        )


def _lack_of_coverage(appraisal: Appraisal, whose: str) -> str:
    """Returns why a regression on the log cannot speak for a policy, or an empty text."""
    if appraisal.untried_share > MAX_UNTRIED_SHARE:
        return (
            f"In {appraisal.untried_share:.0%} of the logged states, the behaviour policy all but never takes "
            f"the {whose}'s action."
        )
    if appraisal.thin_share > _MAX_THIN_SHARE:
        return (
            f"The {whose} would spend about {appraisal.thin_share:.0%} of its time in states that the log seldom "
            "comes to, and in which it has hardly a step with the same action."
        )
    return ""


def obstacle_to_judging(steps: LoggedSteps) -> str:
    """Returns why no policy can be judged on these steps, or an empty text."""
    if steps.episode_count < MIN_VERDICT_EPISODES:
        return f"A verdict needs {MIN_VERDICT_EPISODES} episodes, and the log has {steps.episode_count}."
    if steps.horizon >= MAX_HORIZON:
        return f"With gamma {steps.gamma:g} and hardly a terminal step, returns have no bound."
    return ""


def decide(lifts: dict[str, Estimate], estimator: str) -> Comparison:
    """Returns the verdict by one estimator, unless doubly robust contradicts it."""
    lift: Interval = lifts[estimator].interval()
    if not np.isfinite(lift).all():
        return Comparison("unknown", "The policy's values have no solution on this log.")
    if "doubly_robust" in lifts and lifts["doubly_robust"].interval().contradicts(lift):
        return Comparison(
            "unknown",
            "Fitted Q evaluation and the importance weights contradict each other. The behaviour policy may have "
            "acted on something that the log leaves out.",
        )
    if not lift.sign:
        reason = "The lift's interval includes 0: the log is too small to tell, or there is no difference."
        return Comparison("unknown", reason, estimator, lifts)
    side = "above" if lift.sign > 0 else "below"
    reason = f"The lift's whole interval lies {side} 0, and the log covers the policy's actions."
    return Comparison("better" if lift.sign > 0 else "worse", reason, estimator, lifts)
