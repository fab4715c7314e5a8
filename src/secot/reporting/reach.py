"""The section that shows what `secot probe` measured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from secot.evaluation.statistics import rate
from secot.reach.fit import I_EFF, points
from secot.records.probe import Fit, ProbedProblem, ProbeSummary, read_probed
from secot.records.rate import Rate
from secot.reporting.blocks import Block, Chart, Note, Notes, Part, Section, Shaded, Shading
from secot.reporting.charts import Point, curves, rate_point
from secot.reporting.repeat import probe_part
from secot.reporting.tables import Cell, Estimate, Table, estimate

_SHADED_PROBLEMS = 12
_TERMS = [
    Note(
        "guidance", "The steps of a known solution, given to the model as the start of its reply."
    ),
    Note("I_eff", "How surprising the guidance is to the model: its negative log-probability."),
    Note("rollout", "One sampled reply. It hits if it comes within the radius of the endpoint."),
    Note("curriculum", "Stages that each give one step less of guidance, down to none."),
]


def reach_section(name: str, label: str, folder: Path, summary: ProbeSummary) -> Section:
    probed, means = list(read_probed(folder)), summary.means
    overview: list[list[Cell]] = [
        ["mean I_eff, in nats", means.i_eff],
        ["mean I_eff per token", means.i_eff_per_token],
        ["mean control: I_eff over legal moves only", means.i_eff_legal],
        ["mean control: I_eff of wrong guidance", means.i_eff_wrong],
        ["mean spectral gap of the model's policy", means.spectral_gap],
        ["unguided rollouts that hit the endpoint", estimate(summary.hit)],
        ["unguided rollouts that solve the problem", estimate(summary.solved)],
        ["problems in reach", estimate(summary.in_reach)],
        ["problems with a viable curriculum", estimate(summary.viable)],
        ["rollouts cut off", Estimate(summary.cut_off_share)],
    ]
    note = f"In reach and viable both mean a rate above {summary.threshold:g}."
    found = [Table("overview", "Overview", ["measure", "value"], overview, note)]
    parts = [
        Part("What was found", [*found, Notes("Terms", _TERMS), *_fit(probed, summary.fit)]),
        Part("What changes reach", list(_sweeps(probed, summary))),
        Part("Problem by problem", [_shading(probed)], [_plan(probed)], "The plan"),
        probe_part(folder),
    ]
    lead = (
        "Can the model reach, by sampling alone, the state to which guidance would lead it, and "
        f"does I_eff predict that? It was given {summary.count:,} problems, with "
        f"{summary.rollouts:,} rollouts per stage, within {summary.max_new_tokens:,} tokens and a "
        f"radius of {summary.radius:g}."
    )
    findings = [
        f"Without guidance, {summary.hit} of rollouts hit the endpoint, and {summary.in_reach} of "
        "problems are in reach.",
        _finding(summary.fit),
    ]
    cautions = [f"Training was augmented: {each}." for each in summary.origin.augmentations]
    title = f"Reach of {label} on {summary.origin.task}"
    return Section(name, title, lead, parts, findings, cautions)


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
        if fit.predictors["constant"].over_i_eff[0] <= 0:
            note = "The fit is not shown to beat a constant, so it gives no threshold."
    if stages:
        x_label = "I_eff of the missing guidance, in nats"
        figure = curves(series, x_label, "hit rate", log="x", dots=list(series)[:1])
        yield Chart("fit", "Hit rate against I_eff", figure, note)
    if fit:
        table: list[list[Cell]] = [
            [name, p.held_out_loss, *p.over_i_eff] for name, p in fit.predictors.items()
        ]
        columns = ["predictor", "held-out log loss", "minus I_eff's, low", "minus I_eff's, high"]
        note = "Lower is better. Five folds, by problem. The bounds are of a 95% interval."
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
    table: list[list[Cell]] = [[at.temperature, at.i_eff, estimate(at.hit)] for at in ordered]
    yield Table("temperature", "Temperature", ["temperature", "mean I_eff", "hit rate"], table)


def _plan(probed: Sequence[ProbedProblem]) -> Table:
    def row(problem: ProbedProblem) -> list[Cell]:
        rare, plan = problem.rare, problem.plan
        return [
            problem.id,
            problem.steps,
            problem.surprisal.i_eff,
            estimate(problem.stages[0].hit),
            Estimate(rare.estimate, rare.low, rare.high, "plain") if rare else None,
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


def _shading(probed: Sequence[ProbedProblem]) -> Shading:
    ranked = sorted(probed, key=lambda problem: problem.surprisal.i_eff)
    places = np.unique(np.linspace(0, len(probed) - 1, _SHADED_PROBLEMS).round().astype(int))
    note = f"{len(places)} of {len(probed)} problems, from low I_eff to high. Full red is 8 nats."
    chosen = [ranked[place] for place in places]
    texts = [Shaded(each.id, each.surprisal.i_eff, each.surprisal.tokens) for each in chosen]
    return Shading("Surprisal of the guidance", texts, note)
