"""From estimates to a decision: is a policy better than the one that wrote the log?"""

from collections.abc import Callable
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np

from hvd_rl.ope.bootstrap import (
    BEHAVIOUR_COLUMN,
    BootstrapFits,
    Interval,
    bootstrap_fits,
    fitted_interval,
    percentile_interval,
)
from hvd_rl.ope.importance_sampling import weighted_estimates
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.replay.reward_statistics import MAX_HORIZON

FITS = 20
_MIN_EPISODES = 10
_MAX_UNTRIED_SHARE = 0.1
# Importance weights say nothing of what follows a cut, so they decide only if that counts for at most this much.
_MAX_WEIGHT_AFTER_CUT = 0.05
# What all fits get wrong alike, as a share of the lift: a network smooths over what the log rarely shows.
_SHARED_ERROR = 0.1
# On its own training log, `better` needs held-out episodes to show a lift of this share of their 95% margin.
_CONFIRMING_SHARE = 0.4

Verdict = Literal["better", "unknown", "worse"]


class Lift(TypedDict):
    """A return minus the behaviour policy's, with its 95% interval if there is a sound one."""

    lift: float
    lift_low: float | None
    lift_high: float | None


class EstimatorResult(Lift):
    estimated_return: float
    low: float | None
    high: float | None


class HeldOutResult(Lift):
    episodes: int


class Result(Lift):
    """What `evaluate --dataset --json` prints for one policy."""

    estimated_return: float
    logged_return: float
    verdict: Verdict
    reason: str
    estimator: str  # the one of `estimates` that the return, the lift and the verdict come from
    estimates: dict[str, EstimatorResult]
    effective_sample_size: float | None  # None without propensities, as is the next
    largest_weight: float | None
    action_agreement: float | None  # None for a Box
    untried_share: float
    gamma: float
    episodes: int
    updates: int  # of each fit
    held_out: NotRequired[HeldOutResult]
    # These two are known only for a saved run.
    run: NotRequired[str]
    caveats: NotRequired[list[str]]


class _Estimate(NamedTuple):
    value: Interval
    lift: Interval

    def as_result(self, *, with_intervals: bool) -> EstimatorResult:
        return {
            "estimated_return": self.value.centre,
            "lift": self.lift.centre,
            "low": self.value.low if with_intervals else None,
            "high": self.value.high if with_intervals else None,
            "lift_low": self.lift.low if with_intervals else None,
            "lift_high": self.lift.high if with_intervals else None,
        }


def judge(
    steps: LoggedSteps,
    policies: np.ndarray,
    updates: int,
    threads: int = 1,
    show_progress: Callable[[float], None] = lambda share_done: None,
    fits: int = FITS,
) -> list[Result]:
    """Returns the result of each policy. `policies` has their actions, as [states, policies, width]."""
    fitted = bootstrap_fits(steps, policies, fits, updates, threads, show_progress)
    return [
        _judge_policy(steps, policies[:, column], fitted, column, updates)
        for column in range(policies.shape[1])
    ]


def _judge_policy(
    steps: LoggedSteps, policy: np.ndarray, fitted: BootstrapFits, column: int, updates: int
) -> Result:
    logged_returns = _logged_returns(steps, fitted)
    logged_return = float(logged_returns.mean())
    untried_share = float(fitted.untried_shares[column])
    probabilities = np.sum(policy[steps.state] * steps.action, axis=1, dtype=float)

    estimates = {"fitted_q": _fitted_q_estimate(steps, fitted, column, logged_return)}
    weighted = None
    if steps.propensity is not None:
        weighted = weighted_estimates(
            steps,
            probabilities,
            fitted.action_values[:, column],
            fitted.state_values[:, column],
            logged_returns,
            np.random.default_rng(0),
        )
        for name, returns in weighted.returns.items():
            lifts = returns - weighted.logged_return
            estimates[name] = _Estimate(percentile_interval(returns), percentile_interval(lifts))
    weights_are_reliable = weighted is not None and weighted.reliable

    # Reliable weights need no model to be right, so they are preferred. Otherwise they can still contradict it.
    if weights_are_reliable and _weights_after_cut(steps).mean() <= _MAX_WEIGHT_AFTER_CUT:
        estimator = "doubly_robust"
    else:
        estimator = "fitted_q"
    verdict, reason = decide(
        steps,
        estimates[estimator].lift,
        checks=[estimates["doubly_robust"].lift] if weights_are_reliable else [],
        untried_share=untried_share if estimator == "fitted_q" else 0,
    )

    results = {}
    for name, estimate in estimates.items():
        # A bootstrap cannot draw the heavy weights that the log lacks, so its interval would be narrow and wrong.
        is_sound = steps.episode_count >= _MIN_EPISODES and (name == "fitted_q" or weights_are_reliable)
        results[name] = estimate.as_result(with_intervals=is_sound)
    headline = results[estimator]
    return {
        "estimated_return": headline["estimated_return"],
        "lift": headline["lift"],
        "lift_low": headline["lift_low"],
        "lift_high": headline["lift_high"],
        "logged_return": logged_return,
        "verdict": verdict,
        "reason": reason,
        "estimator": estimator,
        "estimates": results,
        "effective_sample_size": weighted.effective_sample_size if weighted else None,
        "largest_weight": weighted.largest_weight if weighted else None,
        "action_agreement": float(probabilities.mean()) if steps.discrete else None,
        "untried_share": untried_share,
        "gamma": steps.gamma,
        "episodes": steps.episode_count,
        "updates": updates,
    }


def _weights_after_cut(steps: LoggedSteps) -> np.ndarray:
    """Returns the discount of what would follow each episode's last step, which is 0 if it terminated."""
    return steps.gamma**steps.lengths * ~steps.terminal[steps.last_steps]


def _logged_returns(steps: LoggedSteps, fitted: BootstrapFits) -> np.ndarray:
    """Returns each episode's discounted return, completed by the behaviour policy's value where it was cut.

    A policy's estimate counts what would follow the end of the log, so these have to as well.
    """
    earned = np.bincount(steps.episode, steps.reward * steps.gamma**steps.time)
    return earned + _weights_after_cut(steps) * fitted.state_values[steps.final_states, BEHAVIOUR_COLUMN]


def _fitted_q_estimate(
    steps: LoggedSteps, fitted: BootstrapFits, column: int, logged_return: float
) -> _Estimate:
    """Returns FQE's lift, and a value that is centred on the logged return plus that lift."""
    returns = fitted.returns[:, column]
    # The behaviour policy is fitted too, so that an error in both fits drops out of the lift.
    lifts = returns - fitted.returns[:, BEHAVIOUR_COLUMN]
    values = returns + logged_return + np.median(lifts) - np.median(returns)
    # The reward of an untried action is a guess, and may be off by two deviations at every step.
    guesswork = 2 * steps.units.reward * steps.horizon * float(fitted.untried_shares[column])
    allowance = float(np.hypot(_SHARED_ERROR * np.median(lifts), guesswork))
    return _Estimate(fitted_interval(values, allowance), fitted_interval(lifts, allowance))


def decide(
    steps: LoggedSteps, lift: Interval, checks: list[Interval], untried_share: float
) -> tuple[Verdict, str]:
    """Returns the verdict and its reason. `checks` are other estimates of the lift, which must not contradict it."""
    if steps.episode_count < _MIN_EPISODES:
        return (
            "unknown",
            f"An interval needs {_MIN_EPISODES} episodes, and the log has {steps.episode_count}.",
        )
    if steps.horizon >= MAX_HORIZON:
        return "unknown", f"With gamma {steps.gamma:g} and hardly a terminal step, returns have no bound."
    if untried_share > _MAX_UNTRIED_SHARE:
        return "unknown", (
            f"In {untried_share:.0%} of the logged states, the behaviour policy all but never takes "
            "the policy's action."
        )
    if any(check.contradicts(lift) for check in checks):
        return "unknown", (
            "Fitted Q evaluation and the importance weights contradict each other. The behaviour policy may have "
            "acted on something that the log leaves out."
        )
    if lift.sign > 0:
        return "better", "The lift's whole interval lies above 0, and the log covers the policy's actions."
    if lift.sign < 0:
        return "worse", "The lift's whole interval lies below 0, and the log covers the policy's actions."
    return (
        "unknown",
        "The lift's interval includes 0: the log is too small to tell, or there is no difference.",
    )


def confirmed(result: Result, held_out: Result | None) -> Result:
    """Returns a `better` from the policy's training log, turned to `unknown` unless held-out episodes bear it out.

    A policy that has learned a log's noise looks good on that log.
    """
    result = result.copy()
    if held_out is None or held_out["lift_low"] is None:
        result["verdict"] = "unknown"
        result["reason"] = (
            "The policy was trained on this log, and too few episodes were held out. Evaluate it on another."
        )
        return result
    result["held_out"] = {
        "lift": held_out["lift"],
        "lift_low": held_out["lift_low"],
        "lift_high": held_out["lift_high"],
        "episodes": held_out["episodes"],
    }
    margin = held_out["lift"] - held_out["lift_low"]
    if held_out["lift"] > _CONFIRMING_SHARE * margin:
        return result
    result["verdict"] = "unknown"
    result["reason"] = (
        f"The policy was trained on this log, and the {held_out['episodes']:,} held-out episodes do not confirm "
        "its lift. Evaluate it on another."
    )
    return result
