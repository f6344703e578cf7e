"""Judges the policies of saved runs on a log, as `hvd-rl evaluate --dataset` does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.networks.network import Network
from hvd_rl.networks.torsos import sees_images
from hvd_rl.ope.baselines import Baseline, OtherRun
from hvd_rl.ope.behaviour_model import MAX_UPDATES
from hvd_rl.ope.estimate import Estimate
from hvd_rl.ope.estimates_file import write_estimate
from hvd_rl.ope.judged_log import JudgedLog
from hvd_rl.ope.periods import date_text, period_names
from hvd_rl.ope.verdict import (
    MAX_UNTRIED_SHARE,
    Appraisal,
    Comparison,
    Judge,
    Lift,
    Verdict,
    lift_of,
    obstacle_to_judging,
)
from hvd_rl.replay.holdout import MIN_VERDICT_EPISODES
from hvd_rl.serving.saved_run import SavedRun

_BEST_FIRST = ("better", "unknown", "worse")
_CONSTANTS_TRIED = 3  # those that a first-order estimate favours
_NOTABLE_SHARE = 0.05


class EstimatorResult(Lift):
    estimated_return: float
    low: float
    high: float


class ConstantResult(Lift):
    """The lift is the policy's over this constant action."""

    action: str
    estimated_return: float | None


class PeriodResult(Lift):
    period: str
    episodes: int


class Result(Lift):
    """What `evaluate --dataset --json` prints for one policy. docs/off-policy-evaluation.md explains the fields."""

    run: str
    verdict: Verdict
    reason: str
    caveats: list[str]
    estimated_return: float | None
    logged_return: float | None
    baseline: str | None
    baseline_return: float | None
    best_constant: ConstantResult | None
    periods: list[PeriodResult]
    estimator: str
    estimates: dict[str, EstimatorResult]
    effective_sample_size: float | None
    largest_weight: float | None
    action_agreement: float | None
    untried_share: float
    gamma: float
    episodes: int
    seen_episodes: int
    since: str | None
    logger_changed: str | None
    updates: int


class Judgement(NamedTuple):
    """A result, and what it was found from."""

    result: Result
    run: SavedRun
    network: Network
    log: JudgedLog
    judge: Judge | None  # None if the log can judge no policy
    lift: Estimate | None
    policy: np.ndarray  # at the steps of `log.in_force`, as is the next
    baseline_policy: np.ndarray | None


def evaluate_on_log(
    runs: Sequence[SavedRun],
    baseline: Baseline | None,
    since: float | None,
    updates: int | None,
    console: Console,
) -> list[Judgement]:
    """Judges each run on the log that its config names, keeps the result in its folder, and returns the best first.

    `updates` limits the fit of the behaviour policy.
    """
    _require_comparable(runs)
    if isinstance(baseline, OtherRun):
        _require_judgeable(baseline.run)
    judgements = []
    for group in _groups(runs):
        log = JudgedLog(group, baseline, since, updates or MAX_UPDATES, console)
        panel = _Panel(log, baseline, since, updates or MAX_UPDATES)
        judgements += [panel.judgement(run, network) for run, network in group]
    for judgement in judgements:
        run = judgement.run
        dataset = judgement.log.data.dataset
        write_estimate(run, dataset.name, dataset.fingerprint, judgement.result, console)

    def rank(judgement: Judgement) -> tuple[int, float]:
        lift = judgement.result["lift"]
        return _BEST_FIRST.index(judgement.result["verdict"]), np.inf if lift is None else -lift

    return sorted(judgements, key=rank)


def _require_comparable(runs: Sequence[SavedRun]) -> None:
    """Raises unless a log can judge every run, and all have one discount."""
    first = runs[0]
    for run in runs:
        _require_judgeable(run)
        if run.config.agent.gamma != first.config.agent.gamma:
            raise InputError(
                f"{run.path} has agent.gamma {run.config.agent.gamma:g}, and {first.path} has "
                f"{first.config.agent.gamma:g}, so their returns do not compare. Evaluate them one at a time."
            )


def _require_judgeable(run: SavedRun) -> None:
    if run.policy.task.action.counts:
        raise InputError(f"{run.path}: --dataset needs Discrete or Box actions.")
    evaluation = run.config.evaluation
    if run.policy.task.action.continuous and (evaluation.epsilon or evaluation.sample):
        setting = "evaluation.epsilon=0" if evaluation.epsilon else "evaluation.sample=false"
        raise InputError(
            f"{run.path}: with Box actions, a log judges only the policy's best one. Add {setting}."
        )
    if run.config.agent.recurrent:
        raise InputError(
            f"{run.path}: its policy has memory, and --dataset judges only policies that act on single "
            "observations. Evaluate it in an env, such as with env.id=NAME."
        )


def _groups(runs: Sequence[SavedRun]) -> list[list[tuple[SavedRun, Network]]]:
    """Groups the runs that read the log alike. They are judged on the same episodes, and so by the same chance."""
    groups: dict[str, list[tuple[SavedRun, Network]]] = {}
    for run in runs:
        network = run.network()
        task = run.policy.task
        reading = run.config.dataset.model_dump(
            exclude={"validation_fraction", "verdict_fraction", "hold_out_latest"}
        )
        # The features of an image are those of the run's own network.
        features_from = run.path if sees_images(network.name, task.observation) else None
        groups.setdefault(repr((task, network.frame_stack, reading, features_from)), []).append(
            (run, network)
        )
    return list(groups.values())


class _Panel:
    """What the policies on one log are compared with."""

    def __init__(self, log: JudgedLog, baseline: Baseline | None, since: float | None, updates: int) -> None:
        self._log = log
        self._baseline_name = baseline.name if baseline else None
        self._since = since
        self._updates = updates
        self._baseline_policy = log.baseline_policy(baseline) if baseline else None
        self._obstacle = self._find_obstacle()
        self._judge = self._baseline = self._constant = None
        if log.steps and not self._obstacle:
            self._judge = Judge(log.steps, log.behaviour.at(log.is_unseen), log.widening)
            if self._baseline_policy is not None:
                self._baseline = self._judge.appraise(self._baseline_policy[log.is_unseen])
            if log.action.discrete:
                self._constant = self._best_constant(self._judge)

    def judgement(self, run: SavedRun, network: Network) -> Judgement:
        log = self._log
        judge = self._judge
        policy = log.policy_of(run, network)
        agreement = np.sum(policy * log.in_force.action, axis=1).mean()
        result: Result = {
            "run": str(run.path),
            "verdict": "unknown",
            "reason": self._obstacle,
            "caveats": [],
            "estimated_return": None,
            "logged_return": None,
            "baseline": self._baseline_name,
            "baseline_return": None,
            "lift": None,
            "lift_low": None,
            "lift_high": None,
            "best_constant": None,
            "periods": [],
            "estimator": "fitted_q",
            "estimates": {},
            "effective_sample_size": None,
            "largest_weight": None,
            "action_agreement": float(agreement) if log.action.discrete else None,
            "untried_share": log.behaviour.untried_share(policy, log.in_force.action),
            "gamma": log.in_force.gamma,
            "episodes": log.steps.episode_count if log.steps else 0,
            "seen_episodes": log.seen_episodes,
            "since": None if self._since is None else date_text(self._since),
            "logger_changed": None if log.logger_changed is None else date_text(log.logger_changed),
            "updates": self._updates,
        }
        lift = None
        if judge:
            appraisal = judge.appraise(policy[log.is_unseen])
            comparison = self._unless_untraced(judge.compare(appraisal, self._baseline))
            lift = comparison.lift
            self._add_figures(result, judge, appraisal, comparison)
        result["caveats"] = list(self._caveats())
        return Judgement(result, run, network, log, judge, lift, policy, self._baseline_policy)

    def _add_figures(
        self, result: Result, judge: Judge, appraisal: Appraisal, comparison: Comparison
    ) -> None:
        logged = judge.logged_return
        result["verdict"] = comparison.verdict
        result["reason"] = comparison.reason
        result["estimator"] = comparison.estimator
        result["logged_return"] = logged.value
        if appraisal.weighted:
            result["effective_sample_size"] = appraisal.weighted.effective_sample_size
            result["largest_weight"] = appraisal.weighted.largest_weight
        if self._constant:
            action, constant = self._constant
            own_lift = judge.compare(constant).lift if constant else None
            result["best_constant"] = {
                "action": self._log.action.names[action],
                "estimated_return": (logged + own_lift).value if own_lift else None,
                **lift_of(judge.compare(appraisal, constant).lift if constant else None),
            }
        if comparison.lift is None:
            return
        for name, lift in comparison.lifts.items():
            own_return = logged + appraisal.lifts[name]
            value, low, high = Estimate(own_return.scores, own_return.doubts).interval()
            result["estimates"][name] = {"estimated_return": value, "low": low, "high": high, **lift_of(lift)}
        headline = result["estimates"][comparison.estimator]
        result["estimated_return"] = headline["estimated_return"]
        result["lift"], result["lift_low"], result["lift_high"] = comparison.lift.interval()
        if self._baseline:
            result["baseline_return"] = headline["estimated_return"] - comparison.lift.value
        result["periods"] = self._periods(judge, comparison.lift)

    def _find_obstacle(self) -> str:
        log = self._log
        episodes = log.steps.episode_count if log.steps else 0
        if (
            episodes < MIN_VERDICT_EPISODES
            and log.logger_changed is not None
            and log.unseen_episodes > episodes
        ):
            return (
                f"A verdict needs {MIN_VERDICT_EPISODES} episodes that the policy has not seen, and the present "
                f"behaviour policy has written {episodes}. Evaluate again when the log has grown."
            )
        if episodes < MIN_VERDICT_EPISODES and log.seen_episodes:
            return (
                f"A verdict needs {MIN_VERDICT_EPISODES} episodes that the policy has not seen, and the log has "
                f"{episodes}. Evaluate on a later log, or train with a higher dataset.verdict_fraction."
            )
        assert log.steps is not None
        return obstacle_to_judging(log.steps)

    def _unless_untraced(self, comparison: Comparison) -> Comparison:
        """A run that may have learned this log's noise would look good on it."""
        if not self._log.untraced_runs or self._since is not None:
            return comparison
        return Comparison(
            "unknown",
            f"{self._log.untraced_runs[0].path} does not record which episodes it has learned from, and its log is "
            "gone or has changed. Put that log back, train again, or give --since with a date after its end.",
        )

    def _best_constant(self, judge: Judge) -> tuple[int, Appraisal | None]:
        """Returns the best of the actions that the log has tried everywhere, or with None the most promising."""
        log = self._log
        promising = np.argsort(-judge.fitted_q.first_order_lifts_of_constants()).tolist()
        appraisals: dict[int, Appraisal] = {}
        for action in promising:
            policy = log.constant_policy(action)
            if log.behaviour.untried_share(policy, log.in_force.action) <= MAX_UNTRIED_SHARE:
                appraisals[action] = judge.appraise(policy[log.is_unseen])
            if len(appraisals) == _CONSTANTS_TRIED:
                break
        lifts = {action: lift for action, each in appraisals.items() if (lift := judge.compare(each).lift)}
        if not lifts:
            return promising[0], None
        # A wild estimate, with an interval to match, should not win.
        best = max(lifts, key=lambda action: lifts[action].value - lifts[action].standard_error)
        return best, appraisals[best]

    def _periods(self, judge: Judge, lift: Estimate) -> list[PeriodResult]:
        """Returns the lift by when episodes began, if that was in more than one period."""
        dates = self._log.data.dates
        if dates is None:
            return []
        names = period_names(dates[self._log.start_slots])
        periods: list[PeriodResult] = []
        for name in np.unique(names).tolist():
            if part := judge.of_group(lift, names == name):
                periods.append({"period": name, "episodes": len(part.scores), **lift_of(part)})
        return periods if len(periods) > 1 else []

    def _caveats(self) -> Iterator[str]:
        log = self._log
        table = log.data.dataset.table
        if log.logger_changed is not None:
            yield (
                f"The behaviour policy changed on {date_text(log.logger_changed)}, so only the steps from then on "
                "are used."
            )
        if table and table.why_undated:
            yield f"{table.why_undated} Without dates, a change of the behaviour policy cannot be seen."
        if not self._judge:
            return
        if log.in_force.propensity is None:
            yield (
                "The log has no propensities (each action's probability from 0 to 1, or its density), so nothing "
                "checks that it holds all that the behaviour policy acted on."
            )
        if self._judge.share_beyond_the_log > _NOTABLE_SHARE:
            yield (
                f"{self._judge.share_beyond_the_log:.0%} of the episodes go on to states in which the log has no step, "
                "as when it is shorter than they are. The interval is wider for that."
            )
        if log.widening > 1:
            yield (
                "The rows are too alike to tell which of them the policy has seen, and the interval is wider for "
                "that. A column of ids or dates would tell."
            )
        if log.is_thinned:
            yield f"Only a share of the {log.unseen_episodes:,} episodes is used, to limit the memory."
