"""Draws a report's figures, each about as wide as a column of a paper or a phone's screen."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, PercentFormatter

from hvd_rl.console import clock_text
from hvd_rl.datasets.command_line import printable
from hvd_rl.experiments.report.curves import PHASES, Curves
from hvd_rl.experiments.report.estimates import Estimate
from hvd_rl.experiments.report.runs import Line

# Every page and figure holds this text, by which a later report knows that it may replace the file.
REPORT_MARK = "hvd_rl report, format version 1"
_WIDTH_INCHES = 4.6
_LINE_INCHES = 0.2  # the height of a line of a title or a legend
_WIDTH_LETTERS = 52
_HEIGHT_LETTERS = 34
_SMALLEST_LABELLED_SHARE = 0.08
# Okabe and Ito's palette, which stays apart under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("-", "--", "-.")
# Without a date in them, the same runs give the same files.
_NO_DATES: dict[str, dict[str, str | None]] = {
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
    "png": {},
}
_STYLE: Any = {
    "text.parse_math": False,  # labels hold the user's text
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "svg.hashsalt": "hvd_rl",
    "pdf.fonttype": 42,
}


class ScoreRow(NamedTuple):
    """One variant's row in a figure of scores."""

    estimate: Estimate
    seed_scores: list[float]
    remark: str = ""  # follows the label


@contextlib.contextmanager
def report_style() -> Iterator[None]:
    """Applies the report's style while the block draws and renders, whatever the user's matplotlibrc says."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a browser draws it from its own fonts
        yield


def render(figure: Figure, file_format: str) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format=file_format, metadata={"Creator": REPORT_MARK, **_NO_DATES[file_format]})
    return data.getvalue()


class Painter:
    """Draws the figures that compare variants, and gives a variant the same colour and dashes in all of them."""

    def __init__(self, place_of_label: Mapping[str, int]) -> None:
        """Takes each label's place among the variants of the whole report."""
        self._colours: dict[str, str] = {}
        self._dashes: dict[str, str] = {}
        for label, index in place_of_label.items():
            self._colours[label] = _COLOURS[index % len(_COLOURS)]
            self._dashes[label] = _DASHES[index // len(_COLOURS) % len(_DASHES)]

    def draw_curves(
        self,
        title: str,
        x_metric: str,
        y_label: str,
        variants: Mapping[str, Curves],
        limits: tuple[float, float],
    ) -> Figure:
        """Draws each seed thinly, and each variant's mean in a band, which is cut at `limits`."""
        legend = [_legend_entry(label, len(curves.averaged)) for label, curves in variants.items()]
        legend_columns = 2 if max(map(len, legend)) < _WIDTH_LETTERS // 2 - 4 else 1
        legend_lines = sum(entry.count("\n") + 1 for entry in legend)
        figure, axes = _new_figure(title, 2.9 + _LINE_INCHES * legend_lines / legend_columns)

        if x_metric == "seconds":
            longest = max(
                line.x[-1] for curves in variants.values() for line in curves.averaged + curves.others
            )
            unit, x_divisor = _time_unit(longest)
            x_label = f"wall time ({unit})"
        else:
            x_divisor = 1
            x_label = x_metric.replace("_", " ")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))

        for label, curves in variants.items():
            for line in curves.averaged:
                self._draw_seed(axes, label, line, x_divisor, dashes="-", alpha=0.35)
            for line in curves.others:
                self._draw_seed(axes, label, line, x_divisor, dashes=":", alpha=0.8)
        axes.set_ylim(
            axes.get_ylim()
        )  # fixed now, or the interval of two or three seeds would dwarf the curves
        for label, curves in variants.items():
            self._draw_mean(axes, label, curves, x_divisor, limits)

        axes.set(xlabel=x_label, ylabel=textwrap.fill(printable(y_label), _HEIGHT_LETTERS, max_lines=2))
        axes.set_xlim(left=0)
        axes.grid()
        handles = [Line2D([], [], **self._mean_style(label)) for label in variants]
        figure.legend(handles, legend, loc="outside lower center", ncols=legend_columns)
        return figure

    def _draw_seed(
        self, axes: Axes, label: str, line: Line, x_divisor: int, dashes: str, alpha: float
    ) -> None:
        axes.plot(
            line.x / x_divisor,
            line.y,
            color=self._colours[label],
            linestyle=dashes,
            linewidth=0.7,
            alpha=alpha,
            marker="." if len(line.x) == 1 else "",
        )

    def _draw_mean(
        self, axes: Axes, label: str, curves: Curves, x_divisor: int, limits: tuple[float, float]
    ) -> None:
        x = curves.mean.x / x_divisor
        mean = curves.mean.y
        axes.plot(x, mean, marker="o" if len(x) == 1 else "", **self._mean_style(label))
        if curves.margin is not None:
            low, high = np.clip([mean - curves.margin, mean + curves.margin], *limits)
            axes.fill_between(x, low, high, color=self._colours[label], alpha=0.12, linewidth=0)

    def _mean_style(self, label: str) -> dict[str, Any]:
        return {"color": self._colours[label], "linestyle": self._dashes[label], "linewidth": 1.8}

    def draw_scores(self, title: str, x_label: str, rows: Mapping[str, ScoreRow]) -> Figure:
        """Draws a row for each variant, with its estimate and a circle for each seed."""
        figure, axes, row_positions = labelled_rows(
            title, [label + row.remark for label, row in rows.items()]
        )
        for y, (label, row) in zip(row_positions, rows.items(), strict=True):
            colour = self._colours[label]
            draw_estimate(axes, y, row.estimate.value, row.estimate.interval, colour)
            seeds = len(row.seed_scores)
            offsets = (
                np.linspace(-0.3, 0.3, seeds) if seeds > 1 else np.zeros(seeds)
            )  # equal scores stay apart
            axes.plot(
                row.seed_scores,
                y + offsets,
                "o",
                markersize=4.5,
                markerfacecolor="white",
                markeredgecolor=colour,
            )
        axes.set_xlabel(x_label)
        return figure


def draw_estimate(
    axes: Axes, y: float, value: float, interval: tuple[float, float] | None, colour: str
) -> None:
    """Draws the value as a tick in the row at `y`, on a pale bar that spans its interval."""
    if interval:
        axes.plot(interval, [y, y], color=colour, linewidth=13, alpha=0.25, solid_capstyle="butt")
    axes.plot([value], [y], "|", color=colour, markersize=16, markeredgewidth=2.2)


def draw_time_shares(title: str, variants: Mapping[str, dict[str, float]]) -> Figure:
    """Draws a bar for each variant, split by the seconds that it spent in each phase."""
    labels = [f"{label} ({clock_text(sum(seconds.values()))} a run)" for label, seconds in variants.items()]
    figure, axes, row_positions = labelled_rows(title, labels, legend_inches=0.6)
    phase_colours = mpl.colormaps["Set2"]([2, 1, 0, 5, 6, 3, 4, 7])
    for y, seconds in zip(row_positions, variants.values(), strict=True):
        shares = np.array([seconds[phase] for phase in PHASES]) / sum(seconds.values())
        bars = axes.barh(y, shares, height=1.0, left=np.cumsum(shares) - shares, color=phase_colours)
        texts = [f"{share:.0%}" if share >= _SMALLEST_LABELLED_SHARE else "" for share in shares]
        axes.bar_label(bars, texts, label_type="center", size=8)
    axes.set(xlim=(0, 1), xlabel="share of the wall time")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(
        [Patch(color=colour) for colour in phase_colours], PHASES, loc="outside lower center", ncols=3
    )
    return figure


def labelled_rows(
    title: str, labels: list[str], legend_inches: float = 0
) -> tuple[Figure, Axes, list[float]]:
    """Returns a figure with an empty row for each label, its axes, and the y at which to draw in each row.

    Each label stands above its row, so that a long one takes no width from the data. The y axis counts lines of
    text, downwards.
    """
    texts = [_wrapped(label) for label in labels]
    row_bottoms = np.cumsum([text.count("\n") + 2.7 for text in texts])
    figure, axes = _new_figure(title, 0.8 + legend_inches + 0.18 * row_bottoms[-1])
    row_positions = [bottom - 0.9 for bottom in row_bottoms.tolist()]
    for text, y in zip(texts, row_positions, strict=True):
        axes.text(0, y - 0.65, text, transform=axes.get_yaxis_transform(), va="bottom", in_layout=False)
    axes.set(ylim=(row_bottoms[-1], 0), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure, axes, row_positions


def _new_figure(title: str, height_inches: float) -> tuple[Figure, Axes]:
    """Returns a figure and its axes. It is taller than asked where the title takes more than a line."""
    title = _wrapped(title)
    figure = Figure((_WIDTH_INCHES, height_inches + _LINE_INCHES * title.count("\n")))
    figure.suptitle(title, size=10)
    return figure, figure.add_subplot()


def _time_unit(seconds: float) -> tuple[str, int]:
    """Returns the name and the seconds of the largest unit that fits into this time at least three times."""
    for name, unit_seconds in [("hours", 3600), ("minutes", 60)]:
        if seconds >= 3 * unit_seconds:
            return name, unit_seconds
    return "seconds", 1


def _legend_entry(label: str, seeds: int) -> str:
    noun = "seeds" if seeds > 1 else "seed"
    return _wrapped(f"{label} ({seeds} {noun})")


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH_LETTERS, max_lines=6, placeholder=" …")
