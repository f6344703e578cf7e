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

MARK = "hvd_rl report, format version 1"
_WIDTH_INCHES, _WIDTH_LETTERS = 4.6, 52
_HEIGHT_LETTERS = 34
# Okabe and Ito's palette, which stays apart under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("-", "--", "-.")
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_NO_DATES: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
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
    estimate: Estimate
    seeds: list[float]


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a browser draws it from its own fonts
        yield


def render(figure: Figure, form: str) -> bytes:
    data = io.BytesIO()
    figure.savefig(data, format=form, metadata={"Creator": MARK} | _NO_DATES[form])
    return data.getvalue()


class Painter:
    """A variant has the same colour in every figure."""

    def __init__(self, labels: list[str]) -> None:
        self._colour = {label: _COLOURS[i % len(_COLOURS)] for i, label in enumerate(labels)}
        self._dashes = {label: _DASHES[i // len(_COLOURS) % len(_DASHES)] for i, label in enumerate(labels)}

    def curves(
        self, title: str, x: str, y_label: str, variants: Mapping[str, Curves], seen: tuple[float, float]
    ) -> Figure:
        """Bands are cut at the range that was `seen`."""
        names = [_wrapped(f"{label} ({_seeds(len(own.averaged))})") for label, own in variants.items()]
        columns = 2 if max(map(len, names)) < _WIDTH_LETTERS // 2 - 4 else 1
        figure, axes = _figure(title, 2.9 + 0.2 * sum(name.count("\n") + 1 for name in names) / columns)
        longest = max(xs[-1] for own in variants.values() for xs, _ in own.averaged + own.others)
        unit, size = next(((u, s) for u, s in _TIME_UNITS if longest >= 3 * s), _TIME_UNITS[-1])
        scale = size if x == "seconds" else 1
        for label, own in variants.items():
            for lines, dashes in [(own.averaged, "-"), (own.others, ":")]:
                for xs, ys in lines:
                    alpha, marker = 0.35 if dashes == "-" else 0.8, "." * (len(xs) == 1)
                    axes.plot(
                        xs / scale, ys, c=self._colour[label], ls=dashes, lw=0.7, alpha=alpha, marker=marker
                    )
        axes.set_ylim(axes.get_ylim())  # the interval of two or three seeds would dwarf the curves
        for label, own in variants.items():
            xs, mean = own.mean
            axes.plot(xs / scale, mean, marker="o" * (len(xs) == 1), **self._line(label))
            if own.margin is not None:
                band = np.clip([mean - own.margin, mean + own.margin], *seen)
                axes.fill_between(xs / scale, *band, color=self._colour[label], alpha=0.12, lw=0)
        if x != "seconds":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(
            xlabel=f"wall time ({unit})" if x == "seconds" else x.replace("_", " "),
            ylabel=textwrap.fill(printable(y_label), _HEIGHT_LETTERS, max_lines=2),
        )
        axes.set_xlim(left=0)
        axes.grid()
        handles = [Line2D([], [], **self._line(label)) for label in variants]
        figure.legend(handles, names, loc="outside lower center", ncols=columns)
        return figure

    def _line(self, label: str) -> dict[str, Any]:
        return {"color": self._colour[label], "linestyle": self._dashes[label], "linewidth": 1.8}

    def scores(self, title: str, x_label: str, rows: Mapping[str, ScoreRow]) -> Figure:
        figure, axes, heights = labelled_rows(title, list(rows), 0)
        for y, (label, (estimate, seeds)) in zip(heights, rows.items(), strict=True):
            colour = self._colour[label]
            if estimate.interval:
                axes.plot(estimate.interval, [y, y], c=colour, lw=13, alpha=0.25, solid_capstyle="butt")
            axes.plot([estimate.value], [y], "|", c=colour, ms=16, mew=2.2)
            spread = np.linspace(-0.3, 0.3, len(seeds)) * (len(seeds) > 1)  # equal scores stay visible
            axes.plot(seeds, y + spread, "o", ms=4.5, mfc="white", mec=colour)
        axes.set_xlabel(x_label)
        return figure


def time_shares(title: str, variants: Mapping[str, dict[str, float]]) -> Figure:
    labels = [f"{label} ({clock_text(sum(spent.values()))} a run)" for label, spent in variants.items()]
    figure, axes, heights = labelled_rows(title, labels, 0.6)
    shades = mpl.colormaps["Set2"]([2, 1, 0, 5, 3, 4, 7])
    for y, spent in zip(heights, variants.values(), strict=True):
        shares = np.array([spent[phase] for phase in PHASES]) / sum(spent.values())
        bars = axes.barh(y, shares, 1.0, np.cumsum(shares) - shares, color=shades)
        axes.bar_label(bars, [f"{s:.0%}" * bool(s >= 0.08) for s in shares], label_type="center", size=8)
    axes.set(xlim=(0, 1), xlabel="share of the wall time")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend([Patch(color=shade) for shade in shades], PHASES, loc="outside lower center", ncols=3)
    return figure


def _figure(title: str, height: float) -> tuple[Figure, Axes]:
    title = _wrapped(title)
    figure = Figure((_WIDTH_INCHES, height + 0.2 * title.count("\n")))
    figure.suptitle(title, size=10)
    return figure, figure.add_subplot()


def labelled_rows(title: str, labels: list[str], legend_inches: float) -> tuple[Figure, Axes, list[float]]:
    """Each label stands above its row, so that a long one takes no width from the data. Units are lines."""
    texts = [_wrapped(label) for label in labels]
    ends = np.cumsum([text.count("\n") + 2.7 for text in texts])
    figure, axes = _figure(title, 0.8 + legend_inches + 0.18 * ends[-1])
    heights = [end - 0.9 for end in ends.tolist()]
    for text, y in zip(texts, heights, strict=True):
        axes.text(0, y - 0.65, text, transform=axes.get_yaxis_transform(), va="bottom", in_layout=False)
    axes.set(ylim=(ends[-1], 0), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure, axes, heights


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH_LETTERS, max_lines=6, placeholder=" …")


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"
