"""Fills in `explanation.html`. Its figures are plain HTML, so that the page needs no script and no image."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hvd_rl import __version__
from hvd_rl.agents.unused_settings import unused_keys
from hvd_rl.config.comparing import changed_values, job_settings
from hvd_rl.config.secrets import masked
from hvd_rl.experiments.explanation.decisions import SAME_QUANTITY, differences, is_changed
from hvd_rl.experiments.explanation.features import importances, segments
from hvd_rl.experiments.report.figures import REPORT_MARK
from hvd_rl.experiments.templates import template
from hvd_rl.ope.baselines import Baseline, OtherRun
from hvd_rl.ope.estimates_file import ESTIMATORS
from hvd_rl.ope.log_evaluation import Judgement
from hvd_rl.ope.verdict import Lift
from hvd_rl.ope.verdict_text import signed
from hvd_rl.runs.config_file import read_config
from hvd_rl.serving.saved_run import SavedRun

_MAX_FEATURES = 15


class Axis(NamedTuple):
    """The range of a figure of lifts, which always takes in 0."""

    low: float
    high: float

    @classmethod
    def of(cls, lifts: Iterable[Lift]) -> "Axis":
        ends = [
            0.0,
            *(end for lift in lifts for end in (lift["lift_low"], lift["lift_high"]) if end is not None),
        ]
        margin = 0.04 * (max(ends) - min(ends)) or 1
        return cls(min(ends) - margin, max(ends) + margin)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def explanation_page(judgement: Judgement, baseline: Baseline | None) -> bytes:
    log = judgement.log
    result = judgement.result
    steps = log.in_force
    elements = [f"action[{index}]" for index in range(steps.action.shape[1])]
    names = list(judgement.run.policy.log_columns.get("action") or elements)
    drivers = importances(judgement)
    by_segment = segments(judgement, [feature for feature, _ in drivers])
    against_baseline = None
    if judgement.baseline_policy is not None:
        against_baseline = {
            "changed": np.mean(
                is_changed(judgement.baseline_policy, judgement.policy, discrete=steps.discrete)
            ),
            "differences": differences(log, judgement.baseline_policy, judgement.policy, names),
        }
    text = template(__package__, "explanation.html").render(
        mark=REPORT_MARK,
        version=__version__,
        run=judgement.run.path.absolute().name,
        log=log.data.dataset.name.rpartition("/")[2],
        result=result,
        estimator=ESTIMATORS[result["estimator"]],
        steps=len(steps.reward),
        discrete=steps.discrete,
        same_quantity=SAME_QUANTITY,
        changed=np.mean(is_changed(steps.action, judgement.policy, discrete=steps.discrete)),
        differences=differences(log, steps.action, judgement.policy, names),
        against_baseline=against_baseline,
        novelties=_novelties(judgement.run, baseline.run) if isinstance(baseline, OtherRun) else None,
        drivers=drivers[:_MAX_FEATURES],
        further_drivers=len(drivers[_MAX_FEATURES:]),
        segments=by_segment,
        segment_axis=Axis.of(row.lift for rows in by_segment.values() for row in rows),
        axis_of=Axis.of,
        signed=signed,
    )
    return text.encode(errors="backslashreplace")


def _novelties(run: SavedRun, earlier: SavedRun) -> list[str]:
    """Returns what the run has that the earlier one had not: actions, features, categories and settings."""
    task = run.policy.task
    earlier_task = earlier.policy.task
    lines = []
    if task.action.discrete:
        lines += [
            f"New action: {name}" for name in task.action.names if name not in earlier_task.action.names
        ]
    known = {feature.name: feature.categories for feature in earlier_task.observation.features}
    for feature in task.observation.features:
        if feature.name not in known:
            lines.append(f"New feature: {feature.name}")
            continue
        lines += [
            f"New in {feature.name}: {name}" for name in feature.categories if name not in known[feature.name]
        ]
    used = {feature.name for feature in task.observation.features}
    lines += [f"No longer used: {name}" for name in known if name not in used]
    configs = [read_config(each.path) for each in (earlier, run)]
    then, now = (job_settings(masked(config)) for config in configs)
    unused = set() if configs[1].agent.is_plug_in else unused_keys(configs[1])  # which would run its code
    keys = [key for key in changed_values(then, now) if key not in unused]
    return lines + [f"{key}: from {then.get(key)} to {now.get(key)}" for key in keys]
