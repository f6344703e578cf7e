"""From estimates to a decision: is a policy better than the one that wrote the log?"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hvd_rl.ope.bootstrap import Refits, refit
from hvd_rl.ope.importance_sampling import Weighted, reweighted
from hvd_rl.ope.logged_steps import LoggedSteps
from hvd_rl.replay.reward_statistics import MAX_HORIZON

FITS = 20
_LEAST_EPISODES = 10
_LEAST_EFFECTIVE = 100  # episodes, for importance weights to have a say
_MOST_UNTRIED, _MOST_CUT = 0.1, 0.05
_MEAN_WEIGHTS = 0.7, 1.4
# What all fits get wrong alike, as a share of the lift: a network smooths over what the log rarely shows.
_SHARED_ERROR = 0.1


class Interval(NamedTuple):
    centre: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        return int(self.low > 0) - int(self.high < 0)


def fitted_interval(values: np.ndarray, allowance: float = 0) -> Interval:
    """95%, from a few bootstrap fits. Each side has its own spread, because values compound and so are skewed."""
    centre, half = float(np.median(values)), len(values) / 2
    spreads = [
        np.sqrt(np.square((side * (values - centre)).clip(0)).sum() / (half - 0.5)) for side in (-1, 1)
    ]
    below, above = np.hypot(special.stdtrit(half, 0.975) * np.array(spreads), allowance).tolist()
    return Interval(centre, centre - below, centre + above)


def percentile_interval(values: np.ndarray) -> Interval:
    return Interval(float(values[0]), *np.quantile(values[1:], [0.025, 0.975]).tolist())


def judge(
    steps: LoggedSteps,
    policies: np.ndarray,
    updates: int,
    threads: int = 1,
    show: Callable[[float], None] = lambda done: None,
    fits: int = FITS,
) -> list[dict[str, Any]]:
    """For each of `policies` [states, policies, width], what `evaluate --dataset --json` prints."""
    refits = refit(steps, policies, fits, updates, threads, show)
    # An estimate counts what would follow the end of the log, so the logger's return has to as well.
    cut = steps.gamma**steps.lengths * ~steps.terminal[steps.lasts]
    returns = np.bincount(steps.episode, steps.reward * steps.gamma**steps.age)
    returns += cut * refits.state_values[steps.state[steps.lasts] + 1, -1]
    return [
        _judged(steps, policies[:, index], refits, index, returns, cut) for index in range(policies.shape[1])
    ]


def _judged(
    steps: LoggedSteps, policy: np.ndarray, refits: Refits, index: int, returns: np.ndarray, cut: np.ndarray
) -> dict[str, Any]:
    logged, untried = float(returns.mean()), float(refits.untried[index])
    # The logger is fitted too, so that an error in both fits drops out of the lift.
    lifts = refits.returns[:, index] - refits.returns[:, -1]
    guesswork = 2 * steps.units.reward * steps.horizon * untried
    allowance = float(np.hypot(_SHARED_ERROR * np.median(lifts), guesswork))
    values = refits.returns[:, index] + logged + np.median(lifts) - np.median(refits.returns[:, index])
    found = {"fitted_q": (fitted_interval(values, allowance), fitted_interval(lifts, allowance))}
    taken, weighted, estimator = policy[steps.state], None, "fitted_q"
    chances = np.sum(taken * steps.action, axis=1, dtype=float)
    if steps.propensity is not None:
        own = refits.action_values[:, index], refits.state_values[:, index]
        weighted = reweighted(steps, chances, *own, returns, np.random.default_rng(0))
        for name, draws in weighted.estimates.items():
            found[name] = percentile_interval(draws), percentile_interval(draws - weighted.logged)
        # Weights need no model to be right, but say nothing of what follows a cut.
        estimator = "doubly_robust" if _reliable(weighted) and cut.mean() <= _MOST_CUT else estimator
    lift, enough = found[estimator][1], len(returns) >= _LEAST_EPISODES

    def facts(name: str) -> dict[str, float | None]:
        value, lift = found[name]
        ends = {"low": value.low, "high": value.high, "lift_low": lift.low, "lift_high": lift.high}
        # A bootstrap cannot draw the heavy weights that the log lacks, so its interval is narrow and wrong.
        sound = enough and (name == "fitted_q" or (weighted and _reliable(weighted)))
        known = ends if sound else dict.fromkeys(ends)
        return {"estimated_return": value.centre, "lift": lift.centre, **known}

    checks = [found["doubly_robust"][1]] if weighted and _reliable(weighted) else []
    verdict, reason = _verdict(steps, lift, checks, untried * (estimator == "fitted_q"))
    return {
        **{name: number for name, number in facts(estimator).items() if name not in ("low", "high")},
        "logged_return": logged,
        "verdict": verdict,
        "reason": reason,
        "estimator": estimator,
        "estimates": {name: facts(name) for name in found},
        "effective_sample_size": weighted and weighted.effective_sample_size,
        "largest_weight": weighted and weighted.largest_weight,
        "action_agreement": float(chances.mean()) if steps.discrete else None,
        "untried_share": untried,
        "gamma": steps.gamma,
        "episodes": len(returns),
    }


def _reliable(weighted: Weighted) -> bool:
    low, high = _MEAN_WEIGHTS
    return weighted.effective_sample_size >= _LEAST_EFFECTIVE and low < weighted.mean_weight < high


def _verdict(steps: LoggedSteps, lift: Interval, checks: list[Interval], untried: float) -> tuple[str, str]:
    if len(steps.firsts) < _LEAST_EPISODES:
        return (
            "unknown",
            f"An interval needs {_LEAST_EPISODES} episodes, and the log has {len(steps.firsts)}.",
        )
    if steps.horizon >= MAX_HORIZON:
        return "unknown", f"With gamma {steps.gamma:g} and hardly a terminal step, returns have no bound."
    if untried > _MOST_UNTRIED:
        return (
            "unknown",
            f"In {untried:.0%} of the logged states, the logger all but never takes the policy's action.",
        )
    if any(check.high < lift.low or check.low > lift.high or check.sign * lift.sign < 0 for check in checks):
        return "unknown", (
            "Fitted Q evaluation and the importance weights contradict each other. The logger may have acted on "
            "something that the log leaves out."
        )
    if not lift.sign:
        return (
            "unknown",
            "The lift's interval includes 0: the log is too small to tell, or there is no difference.",
        )
    word, side = ("better", "above") if lift.sign > 0 else ("worse", "below")
    return word, f"The lift's whole interval lies {side} 0, and the log covers the policy's actions."
