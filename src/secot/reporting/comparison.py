"""The section that sets methods side by side on one set of problems."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import numpy as np

from secot.evaluation.samples import (
    COSTS,
    SUBSETS,
    budget_text,
    ceiling_text,
    percent,
    subset_names,
)
from secot.evaluation.statistics import paired_difference, rate
from secot.files import Row
from secot.reporting.blocks import Block, Chart, Section, Table
from secot.reporting.charts import Point, bars, boxes, curves, heat_maps, rate_point
from secot.reporting.failures import failure_cards
from secot.reporting.results import Method
from secot.tasks.base import Task

MAX_ALL_PAIRS = 10
_BINS = 12


def comparison_section(
    name: str, methods: Sequence[Method], task: Task[Any] | None, failures: int
) -> Section:
    every, methods = methods, [m for m in methods if ", step " not in m.label] or methods
    facts = methods[0].facts
    # Methods that were trained on different sizes have no range in common.
    ranges = [method.facts["training_range"] for method in methods]
    common = ranges[0] if all(other == ranges[0] for other in ranges) else {}
    figures = {
        key: label
        for key, label in subset_names(facts).items()
        if any(method.figure(key)["count"] for method in methods)
    }
    if "outside" not in figures:
        figures.pop("inside", None)
    if not common:
        figures = {key: label for key, label in figures.items() if key in ("mix", "hardest")}
    blocks = [
        *_success(methods, figures),
        *_by_size(methods, common),
        *_differences(methods, figures),
        *_by_feature(methods),
        *_over_training(methods, every),
        *_lengths_and_cost(methods, common),
        *_failure_kinds(methods),
        *failure_cards(methods, task, failures),
        *_provenance(methods, task),
    ]
    splits = Counter(row["split"] for row in methods[0].results[0].rows)
    lead = "Problems: " + ", ".join(f"{count:,} from {split}" for split, count in splits.items())
    if common:
        lead += ". Training range: " + ", ".join(
            f"{a} {r[0]:g} to {r[1]:g}" for a, r in common.items()
        )
    return Section(name, facts["task"], lead + ".", blocks, list(_findings(methods, figures)))


def _capped(text: str | None, figure: str, *methods: Method) -> str | None:
    """A cell, with the ceiling of each method that had no room for some of its problems."""
    named = len(methods) > 1
    ceilings = [
        (f"{method.label} " if named else "") + ceiling_text(method.ceiling(figure))
        for method in methods
        if method.ceiling(figure) < 1
    ]
    return text and ", ".join([text, *ceilings])


def _success(methods: Sequence[Method], figures: dict[str, str]) -> Iterator[Block]:
    def titled(key: str) -> str:
        counts = sorted({method.figure(key)["count"] for method in methods})
        return f"{figures[key]} (n = {' or '.join(map(str, counts))})"

    note = "95% Wilson intervals over problems."
    if any(method.trace == "se-cot-tree" for method in methods):
        note += (
            " In tree mode a decoder keeps the queue, so it is a method of its own and not the "
            "paper's SE-CoT."
        )
    if capped := [m for m in methods if m.cannot_fit]:
        ceilings = "; ".join(f"{m.label}, {ceiling_text(m.ceiling('all'))}" for m in capped)
        note += f" Some problems cannot fit the budget or the context: {ceilings}."
    panels = {titled(key): {m.label: m.figure(key) for m in methods} for key in figures}
    yield Chart("success", "Success", bars(panels), note)
    rows = [
        [m.label, *(_capped(percent(m.figure(key)), key, m) for key in figures)] for m in methods
    ]
    yield Table("success", "Success, with intervals", ["method", *map(titled, figures)], rows)
    for score in methods[0].facts["scores"]:
        rows = [[m.label, *(_other_score(m, score, key) for key in figures)] for m in methods]
        yield Table(f"score-{score}", f"Share {score}", ["method", *figures.values()], rows)
    if several := [method for method in methods if len(method.results) > 1]:
        rows = [
            [m.label, *(_capped(_over_seeds(m, key), key, m) or "-" for key in figures)]
            for m in several
        ]
        note = "The mean, the standard deviation, and each seed."
        yield Table("seeds", "Success over seeds, in %", ["method", *figures.values()], rows, note)
    passes = [[m.label, k, _pass_at(m, k)] for m in methods for k in m.facts["pass_at"]]
    if passes:
        note = "The chance that any of k samples is right. It is not an accuracy."
        yield Table("pass-at-k", "pass@k", ["method", "k", "pass@k"], passes, note)


def _other_score(method: Method, score: str, figure: str) -> str | None:
    return _capped(percent(method.pooled(lambda s: s["scores"][score][figure])), figure, method)


def _pass_at(method: Method, k: str) -> str | None:
    return _capped(percent(method.pooled(lambda s: s["pass_at"][k])), "all", method)


def _over_seeds(method: Method, key: str) -> str | None:
    if not method.figure(key)["count"]:
        return None
    rates = [100 * result.summary["figures"][key]["rate"] for result in method.results]
    return f"{fmean(rates):.1f} ± {stdev(rates):.1f} ({', '.join(f'{r:.1f}' for r in rates)})"


def _difference(first: Method, second: Method, figure: str) -> Row | None:
    places = sorted(set(first.places(figure)) & set(second.places(figure)))
    if not places:
        return None
    return paired_difference(*([m.success[place] for place in places] for m in (first, second)))


def _points(difference: Row | None) -> str | None:
    if difference is None:
        return None
    middle, low, high = (100 * difference[key] for key in ("rate", "low", "high"))
    return f"{middle:+.1f} ({low:.1f} to {high:.1f})"


def _differences(methods: Sequence[Method], figures: dict[str, str]) -> Iterator[Block]:
    ranked = sorted(methods, key=lambda method: -fmean(method.success))
    note = "Percentage points on the same problems, with 95% Bonett-Price intervals."
    pairs = list(combinations(ranked, 2))
    if len(methods) > MAX_ALL_PAIRS:
        pairs, note = pairs[: len(methods) - 1], note + " Only the best method's pairs are shown."
    rows = [
        [
            f"{a.label} minus {b.label}",
            *(_capped(_points(_difference(a, b, key)), key, a, b) for key in figures),
        ]
        for a, b in pairs
    ]
    if rows:
        yield Table("differences", "Paired differences", ["pair", *figures.values()], rows, note)


def _findings(methods: Sequence[Method], figures: dict[str, str]) -> Iterator[str]:
    """Whether search traces carry further: the best method of each format against the others'."""
    key = next(key for key in ("outside", *SUBSETS) if key in figures)
    where = {"outside": "Outside the training range", "mix": "On these problems"}
    place = where.get(key, f"On {figures[key]}")
    scored = [method for method in methods if method.figure(key)["count"]]
    best = {m.trace: m for m in sorted(scored, key=lambda method: method.figure(key)["rate"])}
    baselines = [best[trace] for trace in ("cot", "direct") if trace in best]
    searchers = [best[trace] for trace in ("se-cot", "se-cot-tree") if trace in best]
    for method in searchers or sorted(scored, key=lambda m: m.figure(key)["rate"])[-1:]:
        verdicts = defaultdict(list)
        for other in baselines if searchers else ():
            if difference := _difference(method, other, key):
                word = (
                    "more than"
                    if difference["low"] > 0
                    else "fewer than"
                    if difference["high"] < 0
                    else "not clearly different from"
                )
                verdicts[word].append(f"{other.label} ({other.figure(key)['rate']:.1%})")
        solves = f"{place}, {method.label} solves {percent(method.figure(key))}"
        clauses = [f"{word} {' and '.join(others)}" for word, others in verdicts.items()]
        yield solves + (f": {', and '.join(clauses)}." if clauses else ".")
    for method in methods:
        if method.cannot_fit:
            yield (
                f"{method.label} has no room for the solver's trace on {method.cannot_fit:,} of "
                f"{method.facts['count']:,} problems ({ceiling_text(method.ceiling('all'))}), "
                "because of its budget or its model's context."
            )
        if seen := max(result.summary["seen_in_training"] or 0 for result in method.results):
            yield (
                f"{method.label} was trained on {seen:,} of these problems; see Runs for the rest."
            )


def _maps(method: Method, values: Sequence[float]) -> list[tuple[float, float, float]]:
    x, y = method.facts["axes"]
    rows = (row["features"] for row in method.results[0].rows)
    return [(row[x], row[y], value) for row, value in zip(rows, values, strict=True)]


def _outline(axes: Sequence[str], ranges: Row) -> list[Sequence[float]] | None:
    return [ranges[axis] for axis in axes] if ranges.keys() >= set(axes) else None


def _by_size(methods: Sequence[Method], ranges: Row) -> Iterator[Block]:
    axes = methods[0].facts["axes"]
    if len(axes) == 2:
        panels = {method.label: _maps(method, method.success) for method in methods}
        note = (
            "The red box is the training range. Sizes are merged where problems are few; grey "
            "has none."
        )
        figure = heat_maps(panels, axes, _outline(axes, ranges))
        yield Chart("by-size", f"Success by {' and '.join(axes)}", figure, note)
    elif axes:
        series = {method.label: _binned(method, axes[0], merge=False) for method in methods}
        yield Chart(
            "by-size", f"Success by {axes[0]}", curves(series, axes[0], shade=ranges.get(axes[0]))
        )


def _binned(method: Method, feature: str, merge: bool = True) -> list[Point]:
    values = [row["features"][feature] for row in method.results[0].rows]
    edges = np.unique(values)
    if merge and len(edges) > _BINS:
        edges = np.quantile(values, np.arange(_BINS) / _BINS)
    bins = defaultdict(list)
    for place, number in enumerate(np.digitize(values, edges)):
        bins[number].append(place)
    return [
        rate_point(
            fmean(values[p] for p in places),
            rate(sum(method.success[p] for p in places), len(places)),
        )
        for places in bins.values()
    ]


def _other_features(method: Method) -> list[str]:
    return [
        name for name in method.results[0].rows[0]["features"] if name not in method.facts["axes"]
    ]


def _by_feature(methods: Sequence[Method]) -> Iterator[Block]:
    for feature in _other_features(methods[0]):
        figure = curves({method.label: _binned(method, feature) for method in methods}, feature)
        yield Chart(f"by-{feature}", f"Success by {feature}", figure)


def _over_training(methods: Sequence[Method], every: Sequence[Method]) -> Iterator[Block]:
    tested = defaultdict(list)
    for method in every:
        if ", step " in method.label and method.figure("mix")["count"]:
            point = rate_point(method.facts["step"], method.figure("mix"))
            tested[method.label.rpartition(", step ")[0]].append(point)
    if tested:
        yield Chart("learning", "Test success during training", curves(tested, "step"))
    series: dict[str, list[Point]] = {}
    for method in methods:
        by_step = zip(*(r.summary.get("validation", []) for r in method.results), strict=False)
        points = [
            rate_point(
                p[0]["step"], rate(fmean(s["rate"] for s in p) * p[0]["count"], p[0]["count"])
            )
            for p in by_step
        ]
        if len(points) > 1 and points not in series.values():
            series[method.label] = points
    if series:
        note = "The best of these snapshots is the one that was tested."
        yield Chart(
            "validation", "Validation success during training", curves(series, "step"), note
        )


def _lengths_and_cost(methods: Sequence[Method], ranges: Row) -> Iterator[Block]:
    counted = all("completion_tokens" in r.summary["cost"] for m in methods for r in m.results)
    key, unit = ("completion_tokens", "tokens") if counted else ("characters", "characters")
    lengths = {method.label: method.values(lambda row: row[key]) for method in methods}
    note = "Whiskers span all problems; the box holds the middle half."
    yield Chart("lengths", f"Length in {unit}", boxes(lengths, f"{unit} written per problem"), note)
    first, axes = methods[0], methods[0].facts["axes"]
    if len(axes) == 2:
        panels = {
            name: _maps(first, [row["features"][name] for row in first.results[0].rows])
            for name in _other_features(first)
        }
        if "prompt_tokens" in first.facts["cost"]:
            panels[f"prompt tokens: {first.label}"] = _maps(
                first, first.values(lambda row: row["prompt_tokens"])
            )
        panels |= {f"{unit}: {m.label}": _maps(m, lengths[m.label]) for m in methods}
        figure = heat_maps(panels, axes, _outline(axes, ranges), shares=False)
        yield Chart("lengths-by-size", "Problems and lengths by size", figure)
    priced = [m for m in methods if all(r.summary["cost"].keys() >= {*COSTS} for r in m.results)]
    if priced:
        means = {
            m.label: [fmean(r.summary["cost"][c] for r in m.results) for c in COSTS] for m in priced
        }
        series = {
            m.label: [rate_point(max(means[m.label][2], 1), m.pooled(lambda s: s))] for m in priced
        }
        figure = curves(series, "tokens written per problem", "success on all problems", log="x")
        yield Chart("cost", "Success against cost", figure)
        note = "Prompt tokens are summed over calls, whether or not a cache spared the work."
        columns = ["method", *(cost.replace("_", " ") for cost in COSTS)]
        yield Table(
            "cost", "Mean cost of a problem", columns, [[k, *v] for k, v in means.items()], note
        )


def _failure_kinds(methods: Sequence[Method]) -> Iterator[Block]:
    for key, title, note in (
        ("failures", "Why answers fail", "Samples, summed over seeds."),
        (
            "mistakes",
            "The first wrong step",
            "A trace can hold a mistake and still end in the right answer.",
        ),
    ):
        counts = [
            sum((Counter(r.summary[key]) for r in m.results), Counter[str]()) for m in methods
        ]
        kinds = sum(counts, Counter[str]()).most_common()
        rows = [[kind, *(count[kind] for count in counts)] for kind, _ in kinds]
        if rows:
            yield Table(key, title, ["kind", *(method.label for method in methods)], rows, note)


def _format(trace_format: Row | None) -> str | None:
    words = (
        value if isinstance(value, str) else key if value is True else f"{key} {value}"
        for key, value in (trace_format or {}).items()
        if value
    )
    return ", ".join(words).replace("_", " ") or None


def _provenance(methods: Sequence[Method], task: Task[Any] | None) -> Iterator[Block]:
    rows = [
        [
            method.label,
            _format(method.facts["format"]),
            method.facts["metric"],
            budget_text(method.facts),
            _capped(f"{method.cannot_fit:,}", "all", method)
            if method.cannot_fit is not None
            else "unknown",
            percent(method.pooled(lambda summary: summary["cut_off"])),
            ", ".join(
                sorted({r.summary.get("decoding", {}).get("engine", "-") for r in method.results})
            ),
            len(method.results),
            ", ".join(
                percent(r.summary["unseen"])
                for r in method.results
                if r.summary["seen_in_training"]
            )
            or ("unknown" if method.facts["seen_in_training"] is None else "all are unseen"),
        ]
        for method in methods
    ]
    columns = [
        "method",
        "trace",
        "metric",
        "token budget",
        "cannot fit",
        "cut off",
        "engine",
        "seeds",
        "on unseen problems",
    ]
    yield Table("runs", "Runs", columns, rows)
    if task and task.published:
        note = (
            "The SES paper's figures for Llama-3-8B on its own test set. They were not measured "
            "here."
        )
        rows = [[method, f"{share:.1%}"] for method, share in task.published.items()]
        yield Table(
            "published", "Published results, for reference", ["method", "success"], rows, note
        )
