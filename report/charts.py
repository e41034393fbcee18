"""Two kinds of chart, as SVG. Each is narrow enough for a phone, and shows its intervals."""

import io
import itertools
import re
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

from bigfair.report.tables import Interval

# Okabe and Ito's colours, which stay apart with any common colour blindness. Dashes differ too.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GREY, _DARK = "#8c8c8c", "#555555"
_DASHES = ("-", "--", "-.", ":")
_MARKS: Sequence[dict[str, Any]] = (
    {"marker": "o", "markersize": 12, "fillstyle": "none"},
    {"marker": "D", "markersize": 6},
)
_LONGEST_LABEL = 44
_PIXELS_PER_POINT = 4 / 3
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


# Where it lies, then a fraction that is drawn times 100, and its interval. No value is no point.
Point = tuple[float, float | None, Interval | None]


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    marks: Mapping[str, float | None] = field(default_factory=dict)  # what to point out, at which x
    is_baseline: bool = False  # It is drawn in grey.

    def columns(self) -> list[list[float]]:
        """The places, the values, and the intervals' lower and upper ends."""
        rows = [
            [x, *(100 * each for each in (value, *(interval or (value, value))))]
            for x, value, interval in self.points
            if value is not None
        ]
        return [[row[column] for row in rows] for column in range(4)]


def line_chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    ticks: Sequence[str] = (),
    log_x: bool = False,
) -> str:
    """Lines in their bands. `ticks` names the places 0, 1, 2… of the x axis."""
    names = dict.fromkeys(name for each in series for name in each.marks)
    marks, keys = dict(zip(names, _MARKS, strict=False)), []
    with _canvas(title, 2.9 + 0.2 * (len(series) + len(marks))) as (axes, svg):
        for each, colour, dashes in zip(series, _colours(series), itertools.cycle(_DASHES)):
            xs, values, lows, highs = each.columns()
            keys += axes.plot(xs, values, dashes, color=colour, marker=".")
            axes.fill_between(xs, lows, highs, color=colour, alpha=0.13, lw=4 * (len(xs) == 1))
            for name, x in each.marks.items():
                if x in xs:
                    axes.plot(
                        x,
                        values[xs.index(x)],
                        color=colour,
                        gid=name.replace(" ", "-"),
                        **marks[name],
                    )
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
            axes.xaxis.set_major_locator(
                MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
            )
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        keys += [Line2D([], [], color=_DARK, ls="", **style) for style in marks.values()]
        _legend(axes, keys, series, list(marks))
    return svg.getvalue()


def row_chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    rows: Sequence[str],
    origin: float | None = None,
) -> str:
    """Dots on their intervals, with their figures, and a line at `origin`. A point lies at its row."""
    height, keys = 0.95 + 0.14 * len(rows) * (1 + len(series)) + 0.2 * len(series), []
    with _canvas(title, height) as (axes, svg):
        for number, (each, colour) in enumerate(zip(series, _colours(series), strict=True)):
            places, values, lows, highs = each.columns()
            ys = [row + 0.8 * ((number + 0.5) / len(series) - 0.5) for row in places]
            axes.hlines(ys, lows, highs, color=colour, lw=7, alpha=0.3)
            keys += axes.plot(values, ys, "o", color=colour)
            for y, value in zip(ys, values, strict=True):
                axes.text(
                    1.02, y, f"{value:z.1f}", va="center", transform=axes.get_yaxis_transform()
                )
        if origin is not None:
            axes.axvline(origin, color=_DARK, lw=1)
        axes.set_yticks(range(len(rows)), [_short(row, 24) for row in rows])
        axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x")
        _legend(axes, keys, series)
    return svg.getvalue()


def side_by_side(left: str, right: str) -> str:
    """Two charts of one size as one."""
    width, height = map(float, re.findall(r'viewBox="0 0 (\S+) (\S+)"', left)[0])
    box = f"0 0 {2 * width * _PIXELS_PER_POINT:g} {height * _PIXELS_PER_POINT:g}"
    both = left + right.replace("<svg", '<svg x="50%"', 1)
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}">\n{both}</svg>\n'


def _legend(
    axes: Axes, keys: Sequence[Line2D], series: Sequence[Series], marks: Sequence[str] = ()
) -> None:
    """`keys` has one for each series, and then for each mark. A series with no point is left out."""
    labels = [*(_short(each.label) * bool(each.columns()[0]) for each in series), *marks]
    drawn = list(itertools.compress(keys, labels))
    axes.figure.legend(drawn, list(filter(None, labels)), loc="outside lower left")


def _colours(series: Sequence[Series]) -> list[str]:
    colours = itertools.cycle(_COLOURS)
    return [_GREY if each.is_baseline else next(colours) for each in series]


def _short(label: str, longest: int = _LONGEST_LABEL) -> str:
    label = "".join(character if character.isprintable() else " " for character in label)
    half = longest // 2
    return label if len(label) <= longest else f"{label[: half - 1]}…{label[-half:]}"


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
