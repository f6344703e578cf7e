"""Puts a report together: it draws the figures of each section, and fills in `report.html`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from hvd_rl import __version__
from hvd_rl.experiments.file_names import file_names
from hvd_rl.experiments.report.aggregate import aggregate
from hvd_rl.experiments.report.curves import (
    MAIN_METRICS,
    curves_of,
    further_metrics,
    main_metrics,
    phase_seconds,
    require_logged,
)
from hvd_rl.experiments.report.estimates import RESAMPLES, mean_score
from hvd_rl.experiments.report.figures import (
    REPORT_MARK,
    Painter,
    ScoreRow,
    draw_time_shares,
    render,
    report_style,
)
from hvd_rl.experiments.report.grouping import Task, differing_keys, group, labels_of
from hvd_rl.experiments.report.run_table import run_rows
from hvd_rl.experiments.report.runs import read_runs
from hvd_rl.experiments.report.verdicts import Ranking, draw_lifts, read_verdicts
from hvd_rl.experiments.templates import template
from hvd_rl.ope.estimates_file import ESTIMATORS

FIGURE_FORMATS = ("svg", "pdf", "png")
_MAX_PATHS_IN_TITLE = 3


class DrawnFigure(NamedTuple):
    """A figure, rendered in each format that was asked for."""

    name: str  # of its files, without the suffix
    description: str  # the image's alternative text
    files: dict[str, bytes]  # by format


class TaskSection(NamedTuple):
    """What the page shows of one task."""

    task: Task
    learning_curves: list[DrawnFigure]
    further_curves: list[DrawnFigure]
    summary_figures: list[DrawnFigure]  # the final scores, and where the time went
    scores: dict[str, ScoreRow]  # by variant
    return_range: tuple[
        float, float
    ]  # the lowest and highest return seen, where the scores' intervals are cut


class VerdictSection(NamedTuple):
    """What the page shows of the policies that were judged on one log."""

    ranking: Ranking
    figure: DrawnFigure


class Report:
    """The report on the runs under `paths`. Making it reads them and draws every figure, and writes nothing.

    `formats` has to include `svg`, which the page embeds. `metrics` are patterns for further metrics to plot.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        baselines: Path | None,
        formats: Sequence[str],
        metrics: Sequence[str] = (),
        *,
        compare_envs: bool = False,
    ) -> None:
        self._title = _title(paths)
        self._baselines = baselines
        self._formats = formats
        self._metric_patterns = metrics

        found = read_runs(paths)
        self._tasks = tasks = group(found.runs, found.swept_keys, compare_envs=compare_envs)
        require_logged(tasks, metrics)
        self._could_compare_envs = len(group(found.runs, [], compare_envs=True)) < len(tasks)
        self._across_tasks = aggregate(tasks, baselines)
        self._verdicts = read_verdicts([run.name for run in found.runs])
        self.rows = run_rows(tasks, found.absent)

        self.drawn: list[DrawnFigure] = []
        self._places = {label: place for place, label in enumerate(labels_of(tasks))}
        with report_style():
            self._across_tasks_figure = self._draw_across_tasks()
            self._verdict_sections = self._draw_verdicts()
            stems = file_names([task.name for task in tasks])
            self._task_sections = [
                self._draw_task(task, stem) for task, stem in zip(tasks, stems, strict=True)
            ]

    @property
    def tally(self) -> str:
        """A text such as `12 finished, 1 failed`."""
        counts = Counter(row.status for row in self.rows)
        return ", ".join(f"{count:,} {status}" for status, count in counts.items())

    def page(self) -> bytes:
        """Returns the HTML page, which holds its figures and requests nothing."""
        variants = [(task, variant) for task in self._tasks for variant in task.variants]
        text = template(__package__, "report.html").render(
            mark=REPORT_MARK,
            version=__version__,
            title=self._title,
            tally=self.tally,
            rows=self.rows,
            could_compare_envs=self._could_compare_envs,
            across_tasks=self._across_tasks,
            across_tasks_figure=self._across_tasks_figure,
            baselines=self._baselines,
            resamples=RESAMPLES,
            verdict_sections=self._verdict_sections,
            unreadable_verdicts=self._verdicts.unreadable_files,
            estimator_names=ESTIMATORS,
            task_sections=self._task_sections,
            variants=variants,
            differing_keys=differing_keys([variant.settings for _, variant in variants]),
        )
        return text.encode(errors="backslashreplace")

    def _add_figure(self, name: str, description: str, figure: Figure) -> DrawnFigure:
        files = {file_format: render(figure, file_format) for file_format in self._formats}
        drawn = DrawnFigure(name, description, files)
        self.drawn.append(drawn)
        return drawn

    def _painter(self, task: Task) -> Painter:
        return Painter({variant.label: self._places[variant.label_across_tasks] for variant in task.variants})

    def _draw_across_tasks(self) -> DrawnFigure | None:
        rows = {label: ScoreRow(estimate, []) for label, estimate in self._across_tasks.estimates.items()}
        if not rows:
            return None
        title = f"Interquartile mean over {len(self._across_tasks.scales)} tasks"
        figure = Painter(self._places).draw_scores(title, "normalised score", rows)
        return self._add_figure("interquartile-mean", title, figure)

    def _draw_verdicts(self) -> list[VerdictSection]:
        sections = []
        for number, ranking in enumerate(self._verdicts.rankings, 1):
            figure = self._add_figure(f"lifts-{number}", "lifts and their intervals", draw_lifts(ranking))
            sections.append(VerdictSection(ranking, figure))
        return sections

    def _draw_task(self, task: Task, stem: str) -> TaskSection:
        """Draws the task's figures, whose names all begin with `stem`."""
        counter = "env_steps" if task.runs[0].config.online else "updates"
        learning_curves = self._draw_curves(task, stem, main_metrics(task), [counter, "seconds"])
        further_curves = self._draw_curves(
            task, stem, further_metrics(task, self._metric_patterns), [counter]
        )

        summary_figures = []
        scored = [variant for variant in task.variants if variant.scores]
        return_range = task.range_of("eval/return") if scored else (0.0, 0.0)
        lengths_differ = len({variant.scored_after for variant in scored}) > 1
        scores = {
            variant.label: ScoreRow(
                mean_score(variant.scores, return_range),
                variant.scores,
                f" (after {variant.scored_after})" if lengths_differ else "",
            )
            for variant in scored
        }
        if scores:
            figure = self._painter(task).draw_scores(task.name, "final evaluation return", scores)
            summary_figures.append(self._add_figure(f"{stem}-scores", "final scores", figure))

        times = {variant.label: phase_seconds(variant) for variant in task.variants}
        times = {label: seconds for label, seconds in times.items() if seconds}
        if times:
            figure = draw_time_shares(task.name, times)
            summary_figures.append(self._add_figure(f"{stem}-time", "where the time went", figure))
        return TaskSection(task, learning_curves, further_curves, summary_figures, scores, return_range)

    def _draw_curves(
        self, task: Task, stem: str, metrics: list[str], x_metrics: list[str]
    ) -> list[DrawnFigure]:
        """Draws each of the metrics against each of the `x_metrics`, where any run has logged both."""
        drawn = []
        for metric, file_name in zip(metrics, file_names(metrics), strict=True):
            y_label = MAIN_METRICS.get(metric, metric)
            for x_metric in x_metrics:
                all_curves = {
                    variant.label: curves_of(variant, x_metric, metric) for variant in task.variants
                }
                logged = {label: curves for label, curves in all_curves.items() if curves}
                if not logged:
                    continue
                figure = self._painter(task).draw_curves(
                    task.name, x_metric, y_label, logged, task.range_of(metric)
                )
                description = f"{y_label} against {x_metric.replace('_', ' ')}"
                drawn.append(self._add_figure(f"{stem}-{file_name}-by-{x_metric}", description, figure))
        return drawn


def _title(paths: Sequence[Path]) -> str:
    names = ", ".join(path.absolute().name for path in paths[:_MAX_PATHS_IN_TITLE])
    return f"{names} and more" if len(paths) > _MAX_PATHS_IN_TITLE else names
