"""The kinds of chart that reports draw. They know nothing of tasks or models."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from secot.errors import printable
from secot.records.rate import Rate

COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #6a3d9a #555555".split()
_MARKS = "os^Dv"


class Point(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None


def rate_point(x: float, rate: Rate) -> Point:
    return Point(x, rate.rate or 0, rate.low, rate.high)


@contextmanager
def style() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "grid.color": "#e4e4e4",
            "legend.frameon": False,
            "pdf.fonttype": 42,
        }
    ):
        yield


def canvas(width: float = 8, height: float = 3.4) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _wrapped(label: str, width: int = 30) -> str:
    return textwrap.fill(printable(label), width)


def _as_percent(axis: Any) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:.0%}")


def curves(
    series: Mapping[str, Sequence[Point]],
    x_label: str,
    y_label: str = "success",
    shares: bool = True,
    log: str = "",
    shade: Sequence[float] | None = None,
    dots: Iterable[str] = (),
) -> Any:
    """`log` names the logarithmic axes, and `dots` the series whose points are not joined."""
    from matplotlib.ticker import MaxNLocator

    figure = canvas(8, max(3.4, 0.2 * len(series)))
    axes = figure.subplots()
    handles, loose = [], set(dots)
    for number, ((label, points), colour) in enumerate(zip(series.items(), cycle(COLOURS))):
        x, y, low, high = np.array(sorted(points, key=lambda p: p.x), float).reshape(-1, 4).T
        mark = _MARKS[number // len(COLOURS) % len(_MARKS)]
        joined = label not in loose and len(x) > 1
        look = {"marker": mark, "ms": 3.5 if len(x) > 1 else 6, "ls": "-" if joined else ""}
        look |= {"marker": ""} if joined and len(x) > 40 else {}
        handles += axes.plot(
            x, y, color=colour, alpha=0.4 if len(x) > 40 and not joined else 1, **look
        )
        if joined:
            axes.fill_between(x, low, high, color=colour, alpha=0.13, lw=0)
        else:
            axes.vlines(x, low, high, color=colour, lw=1)
    labels = [_wrapped(label) for label in series]
    if shade:
        handles.append(axes.axvspan(shade[0] - 0.4, shade[1] + 0.4, color="#f0f0f0", zorder=0))
        labels.append("training range")
    axes.set(xlabel=x_label, ylabel=y_label)
    if all(point.x % 1 == 0 for points in series.values() for point in points):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for name in log:
        axis = getattr(axes, f"{name}axis")
        axes.set(**{f"{name}scale": "log"})
        axis.set_major_formatter(lambda value, _: f"{value:g}")
        low, high = axis.get_view_interval()
        axis.set_minor_formatter(
            lambda value, _, wide=high > 10 * low: "" if wide else f"{value:g}"
        )
    if shares:
        axes.set_ylim(-0.03, 1.03)
        _as_percent(axes.yaxis)
    axes.grid(axis="y")
    figure.legend(handles, labels, loc="outside right upper")
    return figure


def bars(panels: Mapping[str, Mapping[str, Rate]]) -> Any:
    """A panel per subset, and in each a rate with its interval per method."""
    labels = list(next(iter(panels.values())))
    figure = canvas(9.6, 0.9 + 0.32 * len(labels))
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rates) in zip(row, panels.items(), strict=True):
        for place, (label, colour) in enumerate(zip(labels, cycle(COLOURS))):
            if (shown := rates[label]).high is not None:
                axes.barh(place, shown.rate, 0.66, color=colour)
                axes.hlines(place, shown.low, shown.high, color="black", lw=1)
                axes.text(shown.high + 0.02, place, f"{shown.rate:.1%}", va="center", size=8)
        axes.set_title(title, loc="left")
        axes.set(xlim=(0, 1.32), xticks=[0, 0.5, 1])
        axes.spines["bottom"].set_bounds(0, 1)
        _as_percent(axes.xaxis)
    row[0].set_yticks(range(len(labels)), [_wrapped(label, 36) for label in labels])
    row[0].invert_yaxis()
    return figure


def boxes(series: Mapping[str, Sequence[float]], x_label: str) -> Any:
    figure = canvas(8, 0.9 + 0.32 * len(series))
    axes = figure.subplots()
    names = [_wrapped(label, 36) for label in series]
    axes.boxplot(
        list(series.values()),
        orientation="horizontal",
        tick_labels=names,
        whis=(0, 100),
        widths=0.55,
    )
    axes.set(xlabel=x_label, xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(axis="x")
    return figure


def heat_maps(
    panels: Mapping[str, Sequence[tuple[float, float, float]]],
    labels: Sequence[str],
    outline: Sequence[Sequence[float]] | None = None,
    shares: bool = True,
) -> Any:
    """The mean value at each whole (x, y). Where points are few, neighbouring cells are merged."""
    from matplotlib.patches import Rectangle

    every = np.array([point for points in panels.values() for point in points])
    low, high = every[:, :2].min(0), every[:, :2].max(0)
    per_cell = len(every) / len(panels) / np.prod(high - low + 1)
    size = 1 if per_cell >= 3 else min(3, math.ceil(math.sqrt(3 / per_cell)))
    size = max(size, math.ceil(max(high - low) / 60))
    # No merged cell straddles the edge of the training range.
    anchor = np.array([side[1] for side in outline]) + 1 if outline else low
    first = anchor + np.floor((low - anchor) / size) * size
    counts = ((high - first) // size + 1).astype(int)
    edges = [
        np.clip(first[i] + size * np.arange(counts[i] + 1), low[i], high[i] + 1) - 0.5
        for i in (0, 1)
    ]
    columns = min(len(panels), 4 if len(panels) not in (5, 6, 9) else 3)
    rows = math.ceil(len(panels) / columns)
    figure = canvas(0.9 + 2.3 * columns if shares else 2.6 * columns, 0.3 + 2.3 * rows)
    for place, (title, points) in enumerate(panels.items(), 1):
        cells = defaultdict(list)
        for x, y, value in points:
            cells[int((y - first[1]) // size), int((x - first[0]) // size)].append(value)
        means = np.full(counts[::-1], np.nan)
        for cell, values in cells.items():
            means[cell] = fmean(values)
        axes = figure.add_subplot(rows, columns, place, facecolor="#eeeeee", box_aspect=1)
        mesh = axes.pcolormesh(*edges, means, cmap="YlGnBu", vmin=0, vmax=1 if shares else None)
        axes.set(title=_wrapped(title, 26), xlabel=labels[0], ylabel=labels[1])
        axes.locator_params(integer=True, nbins=4)
        if outline:
            (x0, x1), (y0, y1) = outline
            box = Rectangle(
                (x0 - 0.5, y0 - 0.5), x1 - x0 + 1, y1 - y0 + 1, fill=False, ec="#e0301e", lw=2
            )
            axes.add_artist(box)
        if not shares:
            figure.colorbar(mesh, ax=axes, shrink=0.7)
    if shares:
        _as_percent(figure.colorbar(mesh, ax=figure.axes, shrink=0.8 / rows).ax.yaxis)
    return figure
