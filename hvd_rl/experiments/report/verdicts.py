"""A report's section on `evaluate`'s verdicts: each policy's lift over the behaviour policy or a baseline."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from hvd_rl.datasets.command_line import printable
from hvd_rl.experiments.report.figures import draw_estimate, labelled_rows
from hvd_rl.ope.estimates_file import StoredEstimate, read_estimates

_VERDICT_COLOURS = {"better": "#009e73", "worse": "#d55e00"}
_UNDECIDED_COLOUR = "#555555"

Ranking = dict[str, StoredEstimate]  # the policies that were judged on one log, by label, the best first


class Verdicts(NamedTuple):
    """The off-policy evaluations that are stored in some runs."""

    rankings: list[
        Ranking
    ]  # one for each log or env, baseline and date, since other lifts cannot be compared
    unreadable_files: list[Path]


def read_verdicts(runs: Sequence[str]) -> Verdicts:
    by_log: dict[tuple[str | None, ...], list[tuple[str, StoredEstimate]]] = {}
    unreadable_files: list[Path] = []
    for run in runs:
        estimates, unreadable = read_estimates(Path(run))
        unreadable_files += unreadable
        for is_best_policy, estimate in estimates:
            label = _label(run, is_best_policy, estimate)
            by_log.setdefault((estimate.fingerprint, estimate.baseline, estimate.since), []).append(
                (label, estimate)
            )
    return Verdicts([_ranked(labelled) for labelled in by_log.values()], unreadable_files)


def _label(run: str, is_best_policy: bool, estimate: StoredEstimate) -> str:
    parts = [run]
    if is_best_policy:
        parts.append("--best")
    if estimate.acting:
        parts.append(estimate.acting)
    return ", ".join(parts)


def _ranked(labelled: list[tuple[str, StoredEstimate]]) -> Ranking:
    def negated_lift(entry: tuple[str, StoredEstimate]) -> float:
        _, estimate = entry
        return math.inf if estimate.lift is None else -estimate.lift

    return dict(sorted(labelled, key=negated_lift))


def draw_lifts(ranking: Ranking) -> Figure:
    """Draws a row for each policy, with its lift and that lift's interval in the colour of its verdict."""
    first = next(iter(ranking.values()))
    since = f" since {first.since}" if first.since else ""
    labels = [f"{label}: {estimate.verdict}" for label, estimate in ranking.items()]
    figure, axes, row_positions = labelled_rows(f"Judged on {first.log}{since}", labels)
    axes.axvline(0, color="black", linewidth=0.8)
    for y, estimate in zip(row_positions, ranking.values(), strict=True):
        if estimate.lift is None:
            continue
        interval = None
        if estimate.lift_low is not None and estimate.lift_high is not None:
            interval = (estimate.lift_low, estimate.lift_high)
        draw_estimate(
            axes, y, estimate.lift, interval, _VERDICT_COLOURS.get(estimate.verdict, _UNDECIDED_COLOUR)
        )
    axes.set_xlabel(
        textwrap.fill(
            printable(f"lift over {first.baseline or 'the logging policy'}, with its 95% interval"),
            60,
            max_lines=3,
        )
    )
    return figure
