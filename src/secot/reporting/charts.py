"""The kinds of chart that reports draw. They know nothing of tasks or models.

A chart is as wide as a paper's column, so that its text can also be read on a phone.
"""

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

COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #9467bd #8a8a8a".split()
_INK, _GRID, _SHADE = "#1c2127", "#e4e4e4", "#eeeeee"
"""`page.css` replaces these three in the dark theme."""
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
            "axes.titlesize": 9,
            "axes.facecolor": "none",
            **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), _INK),
            **dict.fromkeys(("xtick.color", "ytick.color"), _INK),
            "grid.color": _GRID,
            "svg.fonttype": "none",
            "svg.hashsalt": "secot",
            "legend.frameon": False,
            "pdf.fonttype": 42,
        }
    ):
        yield


def canvas(height: float, width: float = 4) -> Any:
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
    order: Sequence[str] = (),
) -> Any:
    """`log` names the logarithmic axes, and `dots` the series whose points are not joined.

    A series has the colour of its place in `order`, so that a method keeps it from chart to chart.
    """
    from matplotlib.ticker import MaxNLocator

    labels = [_wrapped(label, 44) for label in series] + (["training range"] if shade else [])
    columns = 2 if max(map(len, labels)) <= 20 else 1
    legend_lines = math.ceil(sum(1 + label.count("\n") for label in labels) / columns)
    figure = canvas(2.5 + 0.19 * legend_lines)
    axes = figure.subplots()
    handles, loose = [], set(dots)
    for label, points in series.items():
        number = list(order or series).index(label)
        colour = COLOURS[number % len(COLOURS)]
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
    if shade:
        handles.append(axes.axvspan(shade[0] - 0.4, shade[1] + 0.4, color=_SHADE, zorder=0))
    axes.set(xlabel=x_label, ylabel=y_label)
    if all(point.x % 1 == 0 for points in series.values() for point in points):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for name in log:
        _logarithmic(axes, name)
    if shares:
        axes.set_ylim(-0.03, 1.03)
        _as_percent(axes.yaxis)
    axes.grid(axis="y")
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    return figure


def _logarithmic(axes: Any, name: str) -> None:
    """With at least two labelled ticks, however close the values are."""
    from matplotlib.ticker import LogLocator, NullLocator

    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = getattr(axes, f"get_{name}lim")()
    if high < 6 * low:
        axes.set(**{f"{name}lim": (low / 2.5, high * 2.5)})
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,), numticks=8))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: f"{value:,g}")


def bars(panels: Mapping[str, Mapping[str, Rate]]) -> Any:
    """A panel per subset, and in each a rate with its interval per method. It is only exported."""
    labels = list(next(iter(panels.values())))
    figure = canvas(0.9 + 0.32 * len(labels), 2.4 + 1.8 * len(panels))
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
    names = [_wrapped(label, 18) for label in series]
    figure = canvas(0.9 + sum(0.3 + 0.15 * name.count("\n") for name in names))
    axes = figure.subplots()
    axes.boxplot(
        list(series.values()),
        orientation="horizontal",
        tick_labels=names,
        whis=(0, 100),
        widths=0.55,
        **{part: {"color": _INK} for part in ("boxprops", "whiskerprops", "capprops")},
    )
    axes.set(xlabel=x_label, xlim=(0, None))
    axes.locator_params(axis="x", nbins=4)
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
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = canvas(3 if columns == 1 else 0.5 * shares + (2 if shares else 1.75) * rows)
    for place, (title, points) in enumerate(panels.items(), 1):
        cells = defaultdict(list)
        for x, y, value in points:
            cells[int((y - first[1]) // size), int((x - first[0]) // size)].append(value)
        means = np.full(counts[::-1], np.nan)
        for cell, values in cells.items():
            means[cell] = fmean(values)
        axes = figure.add_subplot(rows, columns, place, facecolor=_SHADE, box_aspect=1)
        mesh = axes.pcolormesh(*edges, means, cmap="YlGnBu", vmin=0, vmax=1 if shares else None)
        mesh.set(edgecolor="face", linewidth=0.3)  # Or vector formats show seams.
        axes.set(title=_wrapped(title, 44 // columns), xlabel=labels[0], ylabel=labels[1])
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
        scale = figure.colorbar(mesh, ax=figure.axes, location="bottom", shrink=0.6, aspect=25)
        _as_percent(scale.ax.xaxis)
    return figure


def frontier(
    success: Mapping[int, Mapping[int, float]],
    sizes: Sequence[int],
    taught: float | None,
    trained: Mapping[int, float],
) -> Any:
    """Success by round and size. The largest `trained` size of each round is drawn as a staircase,
    and the largest that was `taught` before any round as a dashed line."""
    rounds = list(success)
    figure = canvas(1.9 + 0.16 * len(rounds))
    axes = figure.add_subplot(facecolor=_SHADE)
    cells = [[success[number].get(size, np.nan) for size in sizes] for number in rounds]
    mesh = axes.pcolormesh(sizes, rounds, cells, cmap="YlGnBu", vmin=0, vmax=1, shading="nearest")
    mesh.set(edgecolor="face", linewidth=0.3)
    if trained:
        x = [size + 0.5 for size in trained.values() for _ in range(2)]
        y = [number + side for number in trained for side in (-0.5, 0.5)]
        axes.plot(x, y, color="#e69f00", lw=2.5, label="self-taught up to here")
    if taught is not None:
        axes.axvline(taught + 0.5, color="#e0301e", lw=2, ls="--", label="taught up to here")
    axes.set(xlabel="size", ylabel="round")
    axes.locator_params(integer=True, min_n_ticks=1)
    _as_percent(figure.colorbar(mesh, ax=axes, label="validation success").ax.yaxis)
    if trained or taught is not None:
        figure.legend(loc="outside lower center", ncols=2)
    return figure
