"""The reachability paper's six experiments, exactly, with its published values beside ours.

The paper's random guidance paths cannot be recovered from its seed. So each endpoint's distance is
inferred as the one whose exact hit probability is nearest the published rate, and the number of
steps that keep their value is inferred from the published I_eff.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from math import log, sqrt
from pathlib import Path
from statistics import correlation, linear_regression

from secot.reach.mdp import Mdp
from secot.reporting.blocks import Block, Chart, Part, Section
from secot.reporting.charts import Point, canvas, curves, style
from secot.reporting.render import write_page
from secot.reporting.tables import Cell, Table

# The published values. Table 1: length, hit rate, I_eff.
_TABLE_1 = [
    *((2, 0.2240, 9.02), (4, 0.0517, 18.05), (6, 0.0467, 24.57), (8, 0.0477, 33.60)),
    *((10, 0.0870, 42.62), (14, 0.0530, 55.67), (18, 0.0430, 73.71), (22, 0.0460, 89.26)),
]
_TABLE_2 = {
    0.3: 0.000180,
    0.5: 0.004986,
    0.8: 0.030291,
    1.0: 0.052882,
    1.5: 0.102817,
    2.0: 0.136603,
    3.0: 0.174379,
    5.0: 0.205551,
}
_TABLE_3 = {
    0.3: 0.000240,
    0.5: 0.006648,
    1.0: 0.070509,
    2.0: 0.182138,
    5.0: 0.274069,
    10.0: 0.304504,
}
_TABLE_4 = [1, 1, 1, 1, 0.5615, 0.5745, 0.5690, 0.5590, 0.5675, 1, 1, 1, 1]
_TABLE_5 = {
    (3, 3): (0.203, 0.999),
    (3, 4): (0.195, 0.976),
    (4, 3): (1, 1),
    (4, 4): (1, 1),
    (5, 3): (0.129, 0.675),
    (5, 4): (0.020, 0.339),
}
_TABLE_5_I_EFF = 43.04
"""At D = 5, B = 4 and temperature 0.5. It is the only path of the sweep whose I_eff is given."""
_HORIZONS = (10, 20, 40, 60, 80, 100, 150, 200)
_COMPARED = [
    "distance (inferred)",
    "exact",
    "published",
    "standard errors apart",
    "cause of the difference",
]
_TRIVIAL = "none: the start is within the radius"


def _distance(horizon: int, published: Mapping[Mdp, float]) -> int:
    def misfit(distance: int) -> float:
        return sum(abs(m.hit_probability(distance, horizon) - p) for m, p in published.items())

    return min(range(1, next(iter(published)).dims + 1), key=misfit)


def _kept(mdp: Mdp, length: int, nats: float) -> int:
    return min(range(length + 1), key=lambda kept: abs(mdp.i_eff(length, kept) - nats))


def _compared(mdp: Mdp, distance: int, horizon: int, published: float, rollouts: int) -> list[Cell]:
    exact = mdp.hit_probability(distance, horizon)
    if exact == 1:
        return [None, exact, published, None, _TRIVIAL]
    errors = abs(published - exact) / sqrt(exact * (1 - exact) / rollouts)
    cause = "sampling" if errors < 2.5 else "more than sampling usually gives"
    return [distance, exact, published, round(errors, 1), cause]


def _guidance_length() -> Iterator[Block]:
    mdp, rows, exact = Mdp(6, 4, 1), [], []
    for length, published, nats in _TABLE_1:
        distance, ours = (
            _distance(80, {mdp: published}),
            mdp.i_eff(length, _kept(mdp, length, nats)),
        )
        exact.append(Point(ours, log(mdp.hit_probability(distance, 80))))
        rows.append([length, ours, nats, *_compared(mdp, distance, 80, published, 3000)])
    note = (
        "D = 6, B = 4, temperature 1, horizon 80. Distances of 4 and more give nearly the same "
        "rate, so those are loosely inferred."
    )
    yield Table(
        "table-1",
        "Table 1: guidance length",
        ["L", "I_eff", "published I_eff", *_COMPARED],
        rows,
        note,
    )
    x, y = [p.x for p in exact], [p.y for p in exact]
    slope, intercept = linear_regression(x, y)
    series = {
        "exact": exact,
        "published": [Point(nats, log(rate)) for _, rate, nats in _TABLE_1],
        "fit to exact": [Point(end, intercept + slope * end) for end in (min(x), max(x))],
    }
    note = (
        f"Our fit has alpha = {-slope:.4f} and R² = {correlation(x, y) ** 2:.3f}; the paper's "
        "has 0.0108 and 0.287. "
        "Both are poor because reach depends on where the guidance ends, and not on its I_eff."
    )
    figure = curves(
        series, "I_eff, in nats", "ln P(hit)", shares=False, dots=("exact", "published")
    )
    yield Chart("figure-1", "Figure 1: hit probability against I_eff", figure, note)


def _temperature() -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for temperature, gap in _TABLE_2.items():
        mdp = Mdp(4, 3, temperature)
        rows.append(
            [
                temperature,
                f"{mdp.spectral_gap:.6f}",
                f"{gap:.6f}",
                mdp.hit_probability(1, 80),
                1.0,
                mdp.hit_probability(2, 80),
            ]
        )
    columns = [
        "temperature",
        "gap",
        "published gap",
        "hit at distance 1",
        "published hit",
        "hit at distance 2",
    ]
    note = (
        "D = 4, B = 3, horizon 80. The gap is B / Z. A rate of 1 at every temperature fits only "
        "an endpoint within the radius of the start."
    )
    yield Table("table-2", "Table 2: temperature", columns, rows, note)
    found = {temperature: Mdp(3, 3, temperature).describe(1, 0) for temperature in _TABLE_3}
    values = {
        h: (f["spectral_gap"], f["target_mass"], f["spectral_gap"] * f["target_mass"])
        for h, f in found.items()
    }
    rows = [
        [h, f"{gap:.6f}", f"{_TABLE_3[h]:.6f}", mass, 0.2593, both]
        for h, (gap, mass, both) in values.items()
    ]
    columns = [
        "temperature",
        "gap",
        "published gap",
        "target mass",
        "published mass",
        "gap times mass",
    ]
    yield Table(
        "table-3",
        "Table 3: the spectrum",
        columns,
        rows,
        "D = 3, B = 3. The stationary law is uniform, so the mass is 7 / 27.",
    )
    names = ("spectral gap", "target mass", "gap times mass")
    series = {name: [Point(h, v[i]) for h, v in values.items()] for i, name in enumerate(names)}
    yield Chart(
        "figure-2",
        "Figure 2: the spectrum by temperature",
        curves(series, "temperature", "", False, log="xy"),
    )


def _curriculum() -> Iterator[Block]:
    mdp = Mdp(4, 3, 1)
    distances = [_distance(60, {mdp: published}) for published in _TABLE_4]
    rows = [[k, 12 - k, *_compared(mdp, d, 60, _TABLE_4[k], 2000)] for k, d in enumerate(distances)]
    note = (
        "D = 4, B = 3, temperature 1, horizon 60. Stages 4 to 8 all start at one distance, so "
        "their published rates differ by sampling alone."
    )
    yield Table(
        "table-4", "Table 4: the curriculum", ["stage", "guidance left", *_COMPARED], rows, note
    )
    series = {
        "exact": [Point(k, mdp.hit_probability(d, 60)) for k, d in enumerate(distances)],
        "published": [Point(k, published) for k, published in enumerate(_TABLE_4)],
    }
    yield Chart(
        "figure-3",
        "Figure 3: hit rate by stage",
        curves(series, "stage", "hit rate", dots=["published"]),
    )


def _sweep() -> Iterator[Block]:
    temperatures, rows, hits = (0.5, 1, 2, 5), [], dict[Mdp, float]()
    for (dims, branching), rates in _TABLE_5.items():
        published = {
            Mdp(dims, branching, temperature): p
            for temperature, p in zip((0.5, 5), rates, strict=True)
        }
        distance = _distance(60, published)
        rows += [
            [dims, branching, m.temperature, *_compared(m, distance, 60, p, 1500)]
            for m, p in published.items()
        ]
        hits |= {
            (m := Mdp(dims, branching, temperature)): m.hit_probability(distance, 60)
            for temperature in temperatures
        }
    yield Table(
        "table-5", "Table 5: the sweep", ["D", "B", "temperature", *_COMPARED], rows, "Horizon 60."
    )
    figure = canvas(4.2)
    for axes, branching in zip(figure.subplots(2, 1), (3, 4), strict=True):
        grid = [
            [hits[Mdp(dims, branching, temperature)] for temperature in temperatures]
            for dims in (3, 4, 5)
        ]
        axes.imshow(grid, cmap="YlGnBu", vmin=0, vmax=1, aspect="auto")
        for y, x in product(range(3), range(4)):
            axes.text(
                x,
                y,
                f"{grid[y][x]:.3f}",
                ha="center",
                color="white" if grid[y][x] > 0.5 else "#111111",
            )
        axes.set(
            title=f"B = {branching}",
            xlabel="temperature",
            ylabel="D",
            xticks=range(4),
            yticks=range(3),
        )
        axes.set(xticklabels=temperatures, yticklabels=(3, 4, 5))
    note = "The row D = 4 is no phase transition: its endpoints lie within the radius of the start."
    yield Chart("figure-4", "Figure 4: exact hit probabilities", figure, note)
    kept = _kept(Mdp(5, 4, 0.5), 8, _TABLE_5_I_EFF)
    series = {
        f"D = {dims}, B = {branching}": [
            Point((m := Mdp(dims, branching, temperature)).i_eff(8, kept), hits[m])
            for temperature in temperatures
        ]
        for dims, branching in _TABLE_5
    }
    note = (
        f"Each line runs over temperature. We give every path the {kept} kept steps of the one "
        "whose I_eff is published. At equal I_eff, the rates span nearly the whole range."
    )
    yield Chart(
        "figure-5",
        "Figure 5: I_eff against hit probability",
        curves(series, "I_eff, in nats", "hit probability"),
        note,
    )


def _horizon() -> Iterator[Block]:
    rows = [[h, 1.0, *(Mdp(4, 3, 1).hit_probability(d, h) for d in range(1, 5))] for h in _HORIZONS]
    columns = ["horizon", "published", *(f"exact at distance {d}" for d in range(1, 5))]
    note = (
        "D = 4, B = 3, temperature 1. The published rate of 1 fits only distance 1; from further "
        "away, the horizon matters."
    )
    yield Table("horizon", "Experiment 6: the horizon", columns, rows, note)


def write_paper(folder: Path) -> Path:
    with style():
        blocks = [*_guidance_length(), *_temperature(), *_curriculum(), *_sweep(), *_horizon()]
    lead = " ".join((__doc__ or "").split("\n\n")[1].split())
    section = Section("mdp", "Exact values beside the published ones", lead, [Part("", blocks)])
    return write_page(folder, "Unguided reachability in the synthetic MDP", [section])
