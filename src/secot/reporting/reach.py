"""The section that shows what `secot probe` measured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from secot.evaluation.samples import percent
from secot.evaluation.statistics import rate
from secot.files import Row, load_rows
from secot.reach.fit import points
from secot.reporting.blocks import Block, Cards, Chart, Section, Table
from secot.reporting.charts import Point, curves, rate_point

_SHADED_PROBLEMS = 12
_MEANS = {
    "i_eff": "I_eff, in nats",
    "i_eff_per_token": "I_eff per token",
    "i_eff_legal": "control: I_eff over legal moves only",
    "i_eff_wrong": "control: I_eff of wrong guidance",
    "spectral_gap": "spectral gap of the model's policy",
}
_RATES = {
    "hit": "unguided rollouts that hit the endpoint",
    "solved": "unguided rollouts that solve the problem",
    "in_reach": "problems in reach",
    "viable": "problems with a viable curriculum",
}


def reach_section(name: str, label: str, folder: Path, summary: Row) -> Section:
    rows = load_rows(folder / "probe.jsonl")
    overview: list[Sequence[object]] = [
        *([f"mean {text}", summary["means"][key]] for key, text in _MEANS.items()),
        *([text, percent(summary[key])] for key, text in _RATES.items()),
        ["rollouts cut off", f"{summary['cut_off_share']:.1%}"],
    ]
    note = f"In reach and viable both mean a rate above {summary['threshold']:g}."
    blocks = [
        Table("overview", "Overview", ["measure", "value"], overview, note),
        *_fit(rows, summary["fit"]),
        *_sweeps(rows, summary),
        _plan(rows),
        _shading(rows),
    ]
    lead = (
        f"{summary['count']} problems, {summary['rollouts']} rollouts per stage, within "
        f"{summary['max_new_tokens']:,} tokens and a radius of {summary['radius']:g}."
    )
    title = f"Reach of {label} on {summary['task']}"
    return Section(name, title, lead, blocks, [_finding(summary["fit"])])


def _finding(fit: Row | None) -> str:
    if fit is None:
        return "There are too few problems, or hit rates too alike, to test I_eff as a predictor."
    others = {name: p["over_i_eff"] for name, p in fit["predictors"].items() if name != "I_eff"}
    groups = {
        "better than": [name for name, (low, _) in others.items() if low > 0],
        "about as well as": [name for name, (low, high) in others.items() if low <= 0 <= high],
        "worse than": [name for name, (_, high) in others.items() if high < 0],
    }
    parts = [f"{word} {', '.join(names)}" for word, names in groups.items() if names]
    return f"On held-out problems, I_eff predicts hit rates {'; '.join(parts)}."


def _fit(rows: Sequence[Row], fit: Row | None) -> Iterator[Block]:
    stages = [Point(max(p["I_eff"], 0.01), p["hits"] / p["rollouts"]) for p in points(rows)]
    series, note = {"one stage of one problem": stages}, ""
    if fit:
        nats = np.geomspace(min(p.x for p in stages), max(p.x for p in stages), 60)
        odds = np.exp(fit["intercept"] + fit["slope"] * np.log1p(nats))
        series["logistic fit"] = list(map(Point, nats, odds / (1 + odds)))
        crossing = fit["threshold_nats"]
        note = (
            f"For this model, the fit meets the threshold at {crossing:.1f} nats."
            if crossing
            else "The fit does not meet the threshold in the range that was seen."
        )
    if stages:
        figure = curves(
            series,
            "I_eff of the missing guidance, in nats",
            "hit rate",
            log="x",
            dots=list(series)[:1],
        )
        yield Chart("fit", "Hit rate against I_eff", figure, note)
    if fit:
        table = [
            [name, p["held_out_loss"], "{:+.4f} to {:+.4f}".format(*p["over_i_eff"])]
            for name, p in fit["predictors"].items()
        ]
        columns = ["predictor", "held-out log loss", "minus I_eff's, 95% interval"]
        yield Table(
            "predictors",
            "Predictors of reach",
            columns,
            table,
            "Lower is better. Five folds, by problem.",
        )


def _sweeps(rows: Sequence[Row], summary: Row) -> Iterator[Block]:
    removed = defaultdict(list)
    for row in rows:
        for stage in row["stages"]:
            removed[row["steps"] - stage["guidance_steps"]].append(stage)
    series = {
        key: [
            rate_point(k, rate(sum(s[key]["rate"] for s in stages), len(stages)))
            for k, stages in removed.items()
        ]
        for key in ("hit", "solved")
    }
    figure = curves(series, "guidance steps removed", "share of rollouts")
    yield Chart(
        "curriculum", "Curriculum stages", figure, "Only long problems have the late stages."
    )
    steps = [step for row in rows for step in row["stages"][0]["hit_steps"]]
    horizons = [
        rate_point(h, rate(sum(step <= h for step in steps) / summary["rollouts"], len(rows)))
        for h in range(1, max([*steps, *removed]) + 1)
    ]
    yield Chart(
        "horizon",
        "Unguided hits by horizon",
        curves({"hit": horizons}, "horizon, in steps", "hit rate"),
    )
    table = [[t["temperature"], t["i_eff"], percent(t["hit"])] for t in summary["temperatures"]]
    yield Table(
        "temperature", "Temperature", ["temperature", "mean I_eff", "hit rate"], sorted(table)
    )


def _plan(rows: Sequence[Row]) -> Table:
    def rare(found: Row | None) -> str | None:
        return (found and "{estimate:.2g} ({low:.2g} to {high:.2g})".format(**found)) or None

    table = [
        [
            *(row["id"], row["steps"], row["i_eff"], percent(row["stages"][0]["hit"])),
            *(rare(row["rare"]), "yes" if row["plan"]["in_reach"] else "no"),
            *(row["plan"]["guidance_steps"], "yes" if row["plan"]["viable"] else "no"),
        ]
        for row in rows
    ]
    columns = [
        "problem",
        "steps",
        "I_eff",
        "hit rate",
        "by splitting",
        "in reach",
        "guidance",
        "viable",
    ]
    note = (
        "Splitting estimates a hit rate where sampling found none. Guidance is the fewest steps "
        "that gave a success."
    )
    return Table("plan", "The plan", columns, table, note)


def _shading(rows: Sequence[Row]) -> Cards:
    ranked = sorted(rows, key=lambda row: row["i_eff"])
    places = np.unique(np.linspace(0, len(rows) - 1, _SHADED_PROBLEMS).round().astype(int))
    note = f"{len(places)} of {len(rows)} problems, from low I_eff to high. Full red is 8 nats."
    return Cards(
        "Surprisal of the guidance", "surprisal", [ranked[place] for place in places], note
    )
