"""Compares a policy with a baseline in its env. Both play the same seeds, so the lift is a mean over pairs."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from hvd_rl.actors.policy_inputs import Decisions, PolicyInputs
from hvd_rl.config.secrets import masked
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.ope.baselines import Baseline, Column, Constant, Function, OtherRun, require_legal
from hvd_rl.ope.estimate import Estimate
from hvd_rl.ope.estimates_file import write_estimate
from hvd_rl.serving.playing import score, score_against, score_rule
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.spaces import TaskSpec

_ESTIMATOR = "paired_episodes"


def compare_in_env(run: SavedRun, baseline: Baseline, console: Console) -> dict[str, Any]:
    """Returns the policy's statistics with the comparison, which it also keeps in the run's folder.

    In self-play, the baseline is the policy's opponent instead.
    """
    if isinstance(baseline, Column):
        raise InputError(f"--baseline {baseline.name}: a column is in a log. Name that with --dataset.")
    if run.config.self_play.snapshots:
        if isinstance(baseline, OtherRun):
            return score_against(run, baseline.run)
        return score_against(run, lambda task: _rule(baseline, task, run.policy.task))
    if run.config.evaluation.episodes < 2:
        raise InputError("--baseline needs at least 2 episodes for an interval. Give more with --episodes.")
    if isinstance(baseline, OtherRun):
        baseline_returns = score(run, player=baseline.run)["returns"]
    else:
        baseline_returns = score_rule(run, lambda task: _rule(baseline, task, run.policy.task))["returns"]
    result = score(run)
    lift = Estimate(np.subtract(result["returns"], baseline_returns)).interval()
    verdict, side = {1: ("better", "lies above"), 0: ("unknown", "includes"), -1: ("worse", "lies below")}[
        lift.sign
    ]
    figures = {
        "estimated_return": result["eval_return"],
        "lift": lift.centre,
        "lift_low": lift.low,
        "lift_high": lift.high,
    }
    comparison = {
        "baseline": baseline.name,
        "baseline_return": float(np.mean(baseline_returns)),
        "verdict": verdict,
        "reason": f"The lift's interval {side} 0, over {len(baseline_returns):,} pairs of episodes.",
    }
    settings = masked(run.config).model_dump_json(include={"seed", "env", "evaluation"})
    stored = (
        comparison | figures | {"estimator": _ESTIMATOR, "estimates": {_ESTIMATOR: figures}, "caveats": []}
    )
    write_estimate(run, run.recipe().name, hashlib.sha256(settings.encode()).hexdigest(), stored, console)
    del figures["estimated_return"]
    return result | comparison | figures | {"baseline_returns": baseline_returns}


def _rule(baseline: Constant | Function, task: TaskSpec, trained: TaskSpec) -> Callable[..., Decisions]:
    """Returns the baseline as an `ActFunction`. It may name actions as the policy's log did."""
    spec = task.observation
    labelled = trained.action if trained.action.labels and trained.action.count == task.action.count else None

    def answer(observation: Any, mask: np.ndarray) -> np.ndarray:
        if isinstance(baseline, Constant):
            return baseline.action(
                labelled if labelled and baseline.label in labelled.labels else task.action
            )
        return baseline.actions([observation], mask[None], task.action, lambda _: "in the env", labelled)[0]

    def act(inputs: PolicyInputs, *_: np.ndarray) -> Decisions:
        actions = np.zeros((len(inputs.mask), *task.action.field.shape), task.action.field.dtype)
        for env in np.flatnonzero(inputs.is_stepping):
            observation = spec.nest([frames[env, -1].copy() for frames in inputs.frames])
            actions[env] = answer(observation, inputs.mask[env])
            require_legal(
                actions[[env]],
                inputs.mask[[env]],
                labelled or task.action,
                lambda _: f"--baseline {baseline.name}",
            )
        return Decisions(actions, {}, inputs.state)

    return act
