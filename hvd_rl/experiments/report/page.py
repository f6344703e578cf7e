"""Puts a report together: one page, its figures, and the scores as a table."""

import base64
import csv
import io
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from hvd_rl import __version__
from hvd_rl.atomic import staged
from hvd_rl.console import clock_text
from hvd_rl.datasets.command_line import printable
from hvd_rl.errors import InputError
from hvd_rl.experiments.outputs import file_names
from hvd_rl.experiments.report import figures
from hvd_rl.experiments.report.aggregate import aggregate
from hvd_rl.experiments.report.curves import (
    METRICS,
    curves_of,
    further_metrics,
    phase_seconds,
    require_logged,
    shown_metrics,
)
from hvd_rl.experiments.report.estimates import RESAMPLES, mean_score
from hvd_rl.experiments.report.figures import MARK, Painter, ScoreRow
from hvd_rl.experiments.report.grouping import Task, differing_keys, group, labels_of
from hvd_rl.experiments.report.results import Results, read_results
from hvd_rl.experiments.report.verdicts import verdicts_section
from hvd_rl.serving.predict import inert

FIGURE_FORMATS = ("svg", "pdf", "png")
_CSV_VERSION = 1
_COLUMNS = (
    *("task", "variant", "seed", "status", "eval_return", "env_steps", "updates", "seconds", "ranks"),
    *("run", "note", "format_version"),
)


class Drawn(NamedTuple):
    name: str
    description: str
    files: dict[str, bytes]  # by format


class Report:
    def __init__(
        self,
        paths: Sequence[Path],
        baselines: Path | None,
        formats: Sequence[str],
        metrics: Sequence[str] = (),
        *,
        compare_envs: bool = False,
    ) -> None:
        results, self._formats = read_results(paths), formats
        self._tasks = tasks = group(results.runs, results.swept_keys, compare_envs=compare_envs)
        require_logged(tasks, metrics)
        self._metrics = metrics
        self.could_compare_envs = len(group(results.runs, [], compare_envs=True)) < len(tasks)
        self._painter = Painter(labels_of(tasks))
        self._title = ", ".join(path.absolute().name for path in paths[:3]) + " and more" * (len(paths) > 3)
        self.rows, self.drawn = _rows(tasks, results), list[Drawn]()
        self._across = aggregate(tasks, baselines)
        self._baselines = baselines
        with figures.house_style():
            self._overall = self._draw_overall()
            self._verdicts = verdicts_section([run.name for run in results.runs], self._keep)
            stems = file_names([task.name for task in tasks])
            self._sections = [self._section(task, stem) for task, stem in zip(tasks, stems, strict=True)]

    @property
    def tally(self) -> str:
        return ", ".join(f"{n:,} {status}" for status, n in Counter(r["status"] for r in self.rows).items())

    def _keep(self, name: str, description: str, figure: Figure) -> Drawn:
        self.drawn.append(Drawn(name, description, {f: figures.render(figure, f) for f in self._formats}))
        return self.drawn[-1]

    def _draw_overall(self) -> Drawn | None:
        rows = {label: ScoreRow(estimate, []) for label, estimate in self._across.estimates.items()}
        if not rows:
            return None
        title = f"Interquartile mean over {len(self._across.scales)} tasks"
        return self._keep("interquartile-mean", title, self._painter.scores(title, "normalised score", rows))

    def _curves(self, task: Task, stem: str, metrics: list[str], axes: list[str]) -> list[Drawn]:
        drawn = []
        for metric, name in zip(metrics, file_names(metrics), strict=True):
            label = METRICS.get(metric, metric)
            for x in axes:
                if lines := {v.label: own for v in task.variants if (own := curves_of(v, x, metric))}:
                    figure = self._painter.curves(task.name, x, label, lines, task.range_of(metric))
                    drawn.append(
                        self._keep(f"{stem}-{name}-by-{x}", f"{label} against {x.replace('_', ' ')}", figure)
                    )
        return drawn

    def _section(self, task: Task, stem: str) -> dict[str, Any]:
        position, summaries = "env_steps" if task.runs[0].config.online else "updates", []
        curves = self._curves(task, stem, shown_metrics(task), [position, "seconds"])
        further = self._curves(task, stem, further_metrics(task, self._metrics), [position])
        scored = [variant for variant in task.variants if variant.scores]
        seen = task.range_of("eval/return") if scored else (0.0, 0.0)
        scores = {v.label: ScoreRow(mean_score(v.scores, seen), v.scores) for v in scored}
        if scores:
            figure = self._painter.scores(task.name, "final evaluation return", scores)
            summaries.append(self._keep(f"{stem}-scores", "final scores", figure))
        if spent := {v.label: phases for v in task.variants if (phases := phase_seconds(v))}:
            summaries.append(
                self._keep(f"{stem}-time", "where the time went", figures.time_shares(task.name, spent))
            )
        return {
            "task": task,
            "curves": curves,
            "further": further,
            "seen": seen,
            "scores": scores,
            "summaries": summaries,
        }

    def page(self) -> bytes:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {
            "number": lambda value: (
                "" if value is None else f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
            ),
            "count": lambda value: "" if value is None else f"{value:,}",
            "clock": lambda value: "" if value is None else clock_text(value),
            "base64": lambda data: base64.b64encode(data).decode(),
        }
        template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        variants = [(task, variant) for task in self._tasks for variant in task.variants]
        text = environment.from_string(template).render(
            mark=MARK,
            version=__version__,
            title=self._title,
            tally=self.tally,
            rows=self.rows,
            could_compare_envs=self.could_compare_envs,
            sections=self._sections,
            across=self._across,
            overall=self._overall,
            verdicts=self._verdicts,
            baselines=self._baselines,
            resamples=RESAMPLES,
            variants=variants,
            differing=differing_keys([variant.settings for _, variant in variants]),
        )
        return text.encode(errors="backslashreplace")

    def scores_csv(self) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_COLUMNS)
        writer.writerows([_cell(row[name]) for name in _COLUMNS] for row in self.rows)
        return text.getvalue().encode(errors="backslashreplace")


def _rows(tasks: list[Task], results: Results) -> list[dict[str, Any]]:
    """Every run, whatever became of it."""
    blank, rows = dict.fromkeys(_COLUMNS) | {"format_version": _CSV_VERSION}, []
    for task in tasks:
        placed = [(run, variant.label, run.cause) for variant in task.variants for run in variant.runs]
        placed += [
            (run, "", "Not counted: another run has the same settings and seed.") for run in task.repeats
        ]
        for run, label, note in placed:
            reached = {name: int(run.last(name) or 0) for name in ("env_steps", "updates")}
            rows.append(
                blank
                | {"task": task.name, "variant": label, "seed": run.config.seed, "status": run.status}
                | {"eval_return": run.score, "seconds": run.last("seconds"), "ranks": run.ranks}
                | {"run": run.name, "note": note, **reached}
            )
    return rows + [
        blank | {"run": run.name, "status": run.status, "note": run.cause} for run in results.absent
    ]


def _cell(value: Any) -> Any:
    return inert(value) if isinstance(value, str) else value


def write_files(files: Sequence[tuple[Path, bytes]]) -> list[Path]:
    """Writes none if one would replace something that no report wrote. Returns those that it replaced."""
    for file, count in Counter(file.resolve() for file, _ in files).items():
        if count > 1:
            raise InputError(f"{printable(str(file))}: is named for two outputs. Give each its own name.")
    replaced = [file for file, _ in files if _is_earlier_output(file)]
    for file, data in files:
        with staged(file) as draft:
            draft.write_bytes(data)
    return replaced


def _is_earlier_output(file: Path) -> bool:
    try:
        if not file.exists():
            return False
        data = file.read_bytes() if file.is_file() else b""
    except OSError as error:
        raise InputError(f"{file}: cannot be written: {error.strerror}.") from None
    if MARK.encode() in data or data.startswith(",".join(_COLUMNS).encode() + b"\r\n"):
        return True
    raise InputError(f"{file}: already exists, and no report wrote it. Remove it, or choose another name.")
