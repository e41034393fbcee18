"""Three kinds of chart, as SVG. Each is narrow enough for a phone, and shows its intervals."""

import io
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from bigfair.evaluate.results import Interval

# Okabe and Ito's colours, which stay apart with any common colour blindness. Dashes differ too.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GREY = "#8c8c8c"
_DASHES = ("-", "--", "-.", ":")
_MARKS: Sequence[dict[str, Any]] = (
    {"marker": "o", "markersize": 12, "fillstyle": "none"},
    {"marker": "D", "markersize": 6},
)
_LONGEST_LABEL = 44
_CHANCE = 50
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A run's name is text, even with dollar signs in it.
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10.5,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Point:
    """Values are fractions, and are drawn as points."""

    x: float
    value: float
    interval: Interval


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    marks: Mapping[str, float | None] = field(default_factory=dict)  # what to point out, at which x
    is_baseline: bool = False  # It is drawn in grey.


def line_chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    ticks: Sequence[str] = (),
    log_x: bool = False,
) -> str:
    """Lines in their bands. `ticks` names the places 0, 1, 2… of the x axis."""
    marks = dict(zip(series[0].marks, _MARKS, strict=False))
    with _canvas(title, 2.9 + 0.2 * (len(series) + len(marks))) as (axes, svg):
        for each, colour, dashes in zip(series, _colours(series), itertools.cycle(_DASHES)):
            xs, (values, lows, highs) = [point.x for point in each.points], _columns(each)
            axes.plot(xs, values, dashes, color=colour, marker=".")
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.13, lw=4 * (len(xs) == 1))
            for name, x in each.marks.items():
                if x in xs:
                    axes.plot(x, values[xs.index(x)], color=colour, **marks[name])
        axes.set(xlabel=x_label, ylabel="AUC (points)")
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, 0), min(high, 100))  # Few seeds can give a wider band than that.
        axes.grid(axis="y")
        if ticks:
            axes.set_xticks(range(len(ticks)), ticks, rotation=45 * (len(ticks) > 7))
        elif log_x:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        _legend(axes, series, marks)
    return svg.getvalue()


def dot_chart(
    title: str, x_label: str, series: Sequence[Series], rows: Sequence[str], zero: bool = False
) -> str:
    """Dots on their intervals. A point's `x` is its row."""
    height = 1.1 + len(rows) * (0.2 + 0.16 * len(series)) + 0.2 * len(series)
    with _canvas(title, height) as (axes, svg):
        for number, (each, colour) in enumerate(zip(series, _colours(series), strict=True)):
            shift = 0.7 * ((number + 0.5) / len(series) - 0.5)
            ys, (values, lows, highs) = [point.x + shift for point in each.points], _columns(each)
            axes.hlines(ys, lows, highs, color=colour, lw=7, alpha=0.3)
            axes.plot(values, ys, "o", color=colour)
        if zero:
            axes.axvline(0, color="#555555", lw=1)
        axes.set_yticks(range(len(rows)), [_short(row, 24) for row in rows])
        axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x")
        _legend(axes, series, {}, dashes=False)
    return svg.getvalue()


def bar_chart(title: str, series: Sequence[Series], rows: Sequence[str]) -> str:
    """AUCs as bars that begin at chance, with their figures. A point's `x` is its row."""
    height = 0.95 + 0.14 * len(rows) * (1 + len(series)) + 0.2 * len(series)
    with _canvas(title, height) as (axes, svg):
        for number, (each, colour) in enumerate(zip(series, _colours(series), strict=True)):
            shift = 0.8 * ((number + 0.5) / len(series) - 0.5)
            ys, (values, lows, highs) = [point.x + shift for point in each.points], _columns(each)
            lengths = [value - _CHANCE for value in values]
            axes.barh(ys, lengths, 0.72 / len(series), _CHANCE, color=colour, alpha=0.75)
            axes.hlines(ys, lows, highs, color="#1c1c1c", lw=1)
            for y, value in zip(ys, values, strict=True):
                axes.text(
                    1.02, y, f"{value:.1f}", va="center", transform=axes.get_yaxis_transform()
                )
        low, high = min(axes.dataLim.x0, _CHANCE), max(axes.dataLim.x1, _CHANCE + 10)
        axes.set_xlim(low, high)
        axes.axvline(_CHANCE, color="#555555", lw=1)
        axes.set_yticks(range(len(rows)), rows)
        axes.set(xlabel="AUC (50 is chance; lines: 95% intervals)", ylim=(len(rows) - 0.5, -0.5))
        _legend(axes, series, {}, dashes=False)
    return svg.getvalue()


def _colours(series: Sequence[Series]) -> list[str]:
    colours = itertools.cycle(_COLOURS)
    return [_GREY if each.is_baseline else next(colours) for each in series]


def _columns(series: Series) -> tuple[list[float], ...]:
    rows = [(point.value, *point.interval) for point in series.points]
    return tuple([100 * row[column] for row in rows] for column in range(3))


def _short(label: str, longest: int = _LONGEST_LABEL) -> str:
    label = "".join(character if character.isprintable() else " " for character in label)
    half = longest // 2
    return label if len(label) <= longest else f"{label[: half - 1]}…{label[-half:]}"


def _legend(
    axes: Axes,
    series: Sequence[Series],
    marks: Mapping[str, Mapping[str, Any]],
    dashes: bool = True,
) -> None:
    styles = zip(series, _colours(series), itertools.cycle(_DASHES if dashes else [""]))
    keys = [Line2D([], [], color=c, ls=ls, marker="" if dashes else "o") for _, c, ls in styles]
    keys += [Line2D([], [], color="#555555", ls="", **style) for style in marks.values()]
    labels = [*(_short(each.label) for each in series), *marks]
    drawn = [*(bool(each.points) for each in series), *[True] * len(marks)]
    shown = (list(itertools.compress(items, drawn)) for items in (keys, labels))
    axes.figure.legend(*shown, loc="outside lower left")


@contextmanager
def _canvas(title: str, height: float) -> Iterator[tuple[Axes, io.StringIO]]:
    # With a fixed salt the file is repeatable, and an id means the same in every chart of a page.
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": "bigfair"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The reader's browser draws the text.
        figure, svg = Figure((4.6, height), layout="constrained"), io.StringIO()
        yield figure.add_subplot(title=_short(title), axisbelow=True), svg
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(whole := io.StringIO(), format="svg", metadata=unsigned)
        svg.write(whole.getvalue()[whole.getvalue().index("<svg") :])
