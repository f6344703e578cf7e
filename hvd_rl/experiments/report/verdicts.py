"""A report's part on what `evaluate --dataset` found: each run's lift over the logger, with its interval."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hvd_rl.experiments.report.figures import labelled_rows
from hvd_rl.ope.estimates_file import ESTIMATORS, StoredEstimate, read_estimates

_COLOURS = {"better": "#009e73", "worse": "#d55e00"}
_UNKNOWN = "#555555"


def verdicts_section(runs: Sequence[str], keep: Callable[[str, str, Figure], Any]) -> dict[str, Any]:
    """What `verdicts.html` shows. `keep` adds a figure to the report, by its name and description."""
    logs: dict[str, list[tuple[str, StoredEstimate]]] = {}
    unreadable = []
    for run in runs:
        found, others = read_estimates(Path(run))
        unreadable += others
        for only_best, estimate in found:
            label = ", ".join(filter(None, [run, "--best" * only_best, estimate.acting]))
            logs.setdefault(estimate.fingerprint, []).append((label, estimate))
    ranked = [dict(sorted(own, key=lambda row: -row[1].lift)) for own in logs.values()]
    drawn = [
        keep(f"lifts-{at}", "lifts and their intervals", _lifts(own)) for at, own in enumerate(ranked, 1)
    ]
    return {"logs": list(zip(ranked, drawn, strict=True)), "unreadable": unreadable, "names": ESTIMATORS}


def _lifts(estimates: dict[str, StoredEstimate]) -> Figure:
    title = f"Judged on {next(iter(estimates.values())).log}"
    figure, axes, heights = labelled_rows(
        title, [f"{label}: {own.verdict}" for label, own in estimates.items()], 0
    )
    axes.axvline(0, c="black", lw=0.8)
    for y, own in zip(heights, estimates.values(), strict=True):
        colour = _COLOURS.get(own.verdict, _UNKNOWN)
        if own.lift_low is not None and own.lift_high is not None:
            axes.plot(
                [own.lift_low, own.lift_high], [y, y], c=colour, lw=13, alpha=0.25, solid_capstyle="butt"
            )
        axes.plot([own.lift], [y], "|", c=colour, ms=16, mew=2.2)
    axes.set_xlabel("lift over the logging policy, with its 95% interval")
    return figure
