"""The section that shows what `secot probe` measured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from secot.evaluation.statistics import rate
from secot.reach.fit import I_EFF, points
from secot.records.probe import Fit, ProbedProblem, ProbeSummary, read_probed
from secot.records.rate import Rate
from secot.reporting.blocks import Block, Cards, Chart, Section, Table
from secot.reporting.charts import Point, curves, rate_point

_SHADED_PROBLEMS = 12


def reach_section(name: str, label: str, folder: Path, summary: ProbeSummary) -> Section:
    probed, means = list(read_probed(folder)), summary.means
    overview: list[Sequence[object]] = [
        ["mean I_eff, in nats", means.i_eff],
        ["mean I_eff per token", means.i_eff_per_token],
        ["mean control: I_eff over legal moves only", means.i_eff_legal],
        ["mean control: I_eff of wrong guidance", means.i_eff_wrong],
        ["mean spectral gap of the model's policy", means.spectral_gap],
        ["unguided rollouts that hit the endpoint", summary.hit],
        ["unguided rollouts that solve the problem", summary.solved],
        ["problems in reach", summary.in_reach],
        ["problems with a viable curriculum", summary.viable],
        ["rollouts cut off", f"{summary.cut_off_share:.1%}"],
    ]
    note = f"In reach and viable both mean a rate above {summary.threshold:g}."
    blocks = [
        Table("overview", "Overview", ["measure", "value"], overview, note),
        *_fit(probed, summary.fit),
        *_sweeps(probed, summary),
        _plan(probed),
        _shading(probed),
    ]
    lead = (
        f"{summary.count} problems, {summary.rollouts} rollouts per stage, within "
        f"{summary.max_new_tokens:,} tokens and a radius of {summary.radius:g}."
    )
    title = f"Reach of {label} on {summary.origin.task}"
    return Section(name, title, lead, blocks, [_finding(summary.fit)])


def _finding(fit: Fit | None) -> str:
    if fit is None:
        return "There are too few problems, or hit rates too alike, to test I_eff as a predictor."
    others = {name: p.over_i_eff for name, p in fit.predictors.items() if name != I_EFF}
    groups = {
        "better than": [name for name, (low, _) in others.items() if low > 0],
        "about as well as": [name for name, (low, high) in others.items() if low <= 0 <= high],
        "worse than": [name for name, (_, high) in others.items() if high < 0],
    }
    parts = [f"{word} {', '.join(names)}" for word, names in groups.items() if names]
    return f"On held-out problems, I_eff predicts hit rates {'; '.join(parts)}."


def _fit(probed: Sequence[ProbedProblem], fit: Fit | None) -> Iterator[Block]:
    stages = [Point(max(point.i_eff, 0.01), point.hit_share) for point in points(probed)]
    series, note = {"one stage of one problem": stages}, ""
    if fit:
        nats = np.geomspace(min(p.x for p in stages), max(p.x for p in stages), 60)
        odds = np.exp(fit.intercept + fit.slope * np.log1p(nats))
        series["logistic fit"] = list(map(Point, nats, odds / (1 + odds)))
        note = (
            f"For this model, the fit meets the threshold at {fit.threshold_nats:.1f} nats."
            if fit.threshold_nats
            else "The fit does not meet the threshold in the range that was seen."
        )
    if stages:
        x_label = "I_eff of the missing guidance, in nats"
        figure = curves(series, x_label, "hit rate", log="x", dots=list(series)[:1])
        yield Chart("fit", "Hit rate against I_eff", figure, note)
    if fit:
        table = [
            [name, p.held_out_loss, "{:+.4f} to {:+.4f}".format(*p.over_i_eff)]
            for name, p in fit.predictors.items()
        ]
        columns = ["predictor", "held-out log loss", "minus I_eff's, 95% interval"]
        note = "Lower is better. Five folds, by problem."
        yield Table("predictors", "Predictors of reach", columns, table, note)


def _mean_rate(rates: Sequence[Rate]) -> Rate:
    return rate(sum(each.rate or 0 for each in rates), len(rates))


def _sweeps(probed: Sequence[ProbedProblem], summary: ProbeSummary) -> Iterator[Block]:
    removed = defaultdict(list)
    for problem in probed:
        for stage in problem.stages:
            removed[problem.steps - stage.guidance_steps].append(stage)
    series = {
        "hit": [rate_point(k, _mean_rate([s.hit for s in at])) for k, at in removed.items()],
        "solved": [rate_point(k, _mean_rate([s.solved for s in at])) for k, at in removed.items()],
    }
    figure = curves(series, "guidance steps removed", "share of rollouts")
    yield Chart(
        "curriculum", "Curriculum stages", figure, "Only long problems have the late stages."
    )
    steps = [step for problem in probed for step in problem.stages[0].hit_steps]
    horizons = [
        rate_point(h, rate(sum(step <= h for step in steps) / summary.rollouts, len(probed)))
        for h in range(1, max([*steps, *removed]) + 1)
    ]
    figure = curves({"hit": horizons}, "horizon, in steps", "hit rate")
    yield Chart("horizon", "Unguided hits by horizon", figure)
    ordered = sorted(summary.temperatures, key=lambda at: at.temperature)
    table = [[at.temperature, at.i_eff, at.hit] for at in ordered]
    yield Table("temperature", "Temperature", ["temperature", "mean I_eff", "hit rate"], table)


def _plan(probed: Sequence[ProbedProblem]) -> Table:
    def row(problem: ProbedProblem) -> list[object]:
        rare, plan = problem.rare, problem.plan
        return [
            problem.id,
            problem.steps,
            problem.surprisal.i_eff,
            problem.stages[0].hit,
            f"{rare.estimate:.2g} ({rare.low:.2g} to {rare.high:.2g})" if rare else None,
            "yes" if plan.in_reach else "no",
            plan.guidance_steps,
            "yes" if plan.viable else "no",
        ]

    columns = ["problem", "steps", "I_eff", "hit rate", "by splitting", "in reach", "guidance"]
    note = (
        "Splitting estimates a hit rate where sampling found none. Guidance is the fewest steps "
        "that gave a success."
    )
    return Table("plan", "The plan", [*columns, "viable"], list(map(row, probed)), note)


def _shading(probed: Sequence[ProbedProblem]) -> Cards:
    ranked = sorted(probed, key=lambda problem: problem.surprisal.i_eff)
    places = np.unique(np.linspace(0, len(probed) - 1, _SHADED_PROBLEMS).round().astype(int))
    note = f"{len(places)} of {len(probed)} problems, from low I_eff to high. Full red is 8 nats."
    return Cards("Surprisal of the guidance", "surprisal", [ranked[p].dump() for p in places], note)
