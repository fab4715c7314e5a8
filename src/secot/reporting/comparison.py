"""The section that sets methods side by side on one set of problems."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np

from secot.evaluation.statistics import Difference, pass_at, rate_over
from secot.evaluation.summary import ceiling_text, mean_cost
from secot.records.evaluation import CUT_OFF, SUBSETS, Cost, Subset
from secot.records.origin import Ranges
from secot.reporting.blocks import Block, Chart, Section, Table
from secot.reporting.charts import Point, bars, boxes, curves, heat_maps, rate_point
from secot.reporting.failures import failure_cards
from secot.reporting.results import Method, is_correct
from secot.tasks.base import Task
from secot.traces.format import TraceFormat

MAX_ALL_PAIRS = 10
_BINS = 12


def comparison_section(
    name: str, methods: Sequence[Method], task: Task[Any] | None, failures: int
) -> Section:
    snapshots = [method for method in methods if method.snapshot_step is not None]
    methods = [method for method in methods if method.snapshot_step is None] or [
        Method(f"{m.label}, step {m.snapshot_step}", m.results) for m in snapshots
    ]
    summary = methods[0].summary
    # Methods that were trained on different sizes have no range in common.
    ranges = [method.summary.origin.training_range or {} for method in methods]
    common = ranges[0] if all(other == ranges[0] for other in ranges) else {}
    subsets = {
        key: label
        for key, label in summary.sizes.subset_names.items()
        if any(method.places[key] for method in methods)
    }
    if "outside" not in subsets:
        subsets.pop("inside", None)
    if not common:
        subsets = {key: label for key, label in subsets.items() if key in ("mix", "hardest")}
    blocks = [
        *_success(methods, subsets),
        *_by_size(methods, common),
        *_differences(methods, subsets),
        *_by_feature(methods),
        *_over_training(methods, snapshots),
        *_lengths_and_cost(methods, common),
        *_failure_kinds(methods),
        *failure_cards(methods, task, failures),
        *_provenance(methods, task),
    ]
    splits = Counter(sample.split for sample in methods[0].samples)
    lead = "Problems: " + ", ".join(f"{count:,} from {split}" for split, count in splits.items())
    if common:
        lead += ". Training range: " + ", ".join(
            f"{a} {r[0]:g} to {r[1]:g}" for a, r in common.items()
        )
    return Section(name, summary.origin.task, lead + ".", blocks, list(_findings(methods, subsets)))


def _capped(text: object, subset: Subset | Literal["all"], *methods: Method) -> str | None:
    """A cell, with the ceiling of each method that had no room for some of its problems."""
    named = len(methods) > 1
    ceilings = [
        (f"{method.label} " if named else "") + ceiling_text(method.ceiling(subset))
        for method in methods
        if method.ceiling(subset) < 1
    ]
    return ", ".join([str(text), *ceilings]) if text else None


def _success(methods: Sequence[Method], subsets: dict[Subset, str]) -> Iterator[Block]:
    def titled(key: Subset) -> str:
        counts = sorted({len(method.places[key]) for method in methods})
        return f"{subsets[key]} (n = {' or '.join(map(str, counts))})"

    note = "95% intervals over problems, and over seeds where there are several."
    if any(method.trace == "se-cot-tree" for method in methods):
        note += (
            " In tree mode a decoder keeps the queue, so it is a method of its own and not the "
            "paper's SE-CoT."
        )
    if capped := [m for m in methods if m.cannot_fit]:
        ceilings = "; ".join(f"{m.label}, {ceiling_text(m.ceiling('all'))}" for m in capped)
        note += f" Some problems cannot fit the budget or the context: {ceilings}."
    panels = {titled(key): {m.label: m.success(key) for m in methods} for key in subsets}
    yield Chart("success", "Success", bars(panels), note)
    rows = [[m.label, *(_capped(m.success(key), key, m) for key in subsets)] for m in methods]
    yield Table("success", "Success, with intervals", ["method", *map(titled, subsets)], rows)
    for score in methods[0].summary.scores:
        rows = [[m.label, *(_other_score(m, score, key) for key in subsets)] for m in methods]
        yield Table(f"score-{score}", f"Share {score}", ["method", *subsets.values()], rows)
    if several := [method for method in methods if len(method.results) > 1]:
        rows = [
            [m.label, *(_capped(_over_seeds(m, key), key, m) or "-" for key in subsets)]
            for m in several
        ]
        note = "The mean, the standard deviation, and each seed."
        yield Table("seeds", "Success over seeds, in %", ["method", *subsets.values()], rows, note)
    passes = [[m.label, k, _pass_at(m, int(k))] for m in methods for k in m.summary.pass_at]
    if passes:
        note = "The chance that any of k samples is right. It is not an accuracy."
        yield Table("pass-at-k", "pass@k", ["method", "k", "pass@k"], passes, note)


def _other_score(method: Method, score: str, subset: Subset) -> str | None:
    return _capped(method.rate(lambda s: s.scores[score], method.places[subset]), subset, method)


def _pass_at(method: Method, k: int) -> str | None:
    rate = method.rate(lambda s: pass_at(k, len(s.attempts), sum(a.correct for a in s.attempts)))
    return _capped(rate, "all", method)


def _over_seeds(method: Method, key: Subset) -> str | None:
    if not method.places[key]:
        return None
    rates = [100 * fmean(values) for values in method.by_seed(is_correct, method.places[key])]
    return f"{fmean(rates):.1f} ± {stdev(rates):.1f} ({', '.join(f'{r:.1f}' for r in rates)})"


def _points(difference: Difference | None) -> str | None:
    if difference is None:
        return None
    middle, low, high = (100 * share for share in difference)
    return f"{middle:+.1f} ({low:.1f} to {high:.1f})"


def _differences(methods: Sequence[Method], subsets: dict[Subset, str]) -> Iterator[Block]:
    ranked = sorted(methods, key=lambda method: -fmean(method.values(is_correct)))
    note = "Percentage points on the same problems, with 95% intervals over problems and seeds."
    pairs = list(combinations(ranked, 2))
    if len(methods) > MAX_ALL_PAIRS:
        pairs, note = pairs[: len(methods) - 1], note + " Only the best method's pairs are shown."
    rows = [
        [
            f"{a.label} minus {b.label}",
            *(_capped(_points(a.minus(b, key)), key, a, b) for key in subsets),
        ]
        for a, b in pairs
    ]
    if rows:
        yield Table("differences", "Paired differences", ["pair", *subsets.values()], rows, note)


def _verdict(difference: Difference) -> str:
    if difference.low > 0:
        return "more than"
    return "fewer than" if difference.high < 0 else "not clearly different from"


def _findings(methods: Sequence[Method], subsets: dict[Subset, str]) -> Iterator[str]:
    """Whether search traces carry further: the best method of each format against the others'."""
    preferred: tuple[Subset, ...] = ("outside", *SUBSETS)
    key = next(key for key in preferred if key in subsets)
    where = {"outside": "Outside the training range", "mix": "On these problems"}
    place = where.get(key, f"On {subsets[key]}")
    scored = sorted((m for m in methods if m.places[key]), key=lambda m: m.success(key).rate or 0)
    best = {method.trace: method for method in scored}
    baselines = [best[trace] for trace in ("cot", "direct") if trace in best]
    searchers = [best[trace] for trace in ("se-cot", "se-cot-tree") if trace in best]
    for method in searchers or scored[-1:]:
        verdicts = defaultdict(list)
        for other in baselines if searchers else ():
            if difference := method.minus(other, key):
                verdicts[_verdict(difference)].append(
                    f"{other.label} ({other.success(key).rate:.1%})"
                )
        solves = f"{place}, {method.label} solves {method.success(key)}"
        clauses = [f"{word} {' and '.join(others)}" for word, others in verdicts.items()]
        yield solves + (f": {', and '.join(clauses)}." if clauses else ".")
    for method in methods:
        if method.cannot_fit:
            yield (
                f"{method.label} has no room for the solver's trace on {method.cannot_fit:,} of "
                f"{len(method.samples):,} problems ({ceiling_text(method.ceiling('all'))}), "
                "because of its budget or its model's context."
            )
        if seen := max(result.summary.seen_in_training or 0 for result in method.results):
            yield (
                f"{method.label} was trained on {seen:,} of these problems; see Runs for the rest."
            )


def _maps(method: Method, values: Sequence[float]) -> list[tuple[float, float, float]]:
    x, y = method.summary.sizes.axes
    pairs = zip(method.samples, values, strict=True)
    return [(sample.features[x], sample.features[y], value) for sample, value in pairs]


def _outline(axes: Sequence[str], ranges: Ranges) -> list[Sequence[float]] | None:
    return [ranges[axis] for axis in axes] if ranges.keys() >= set(axes) else None


def _by_size(methods: Sequence[Method], ranges: Ranges) -> Iterator[Block]:
    axes = methods[0].summary.sizes.axes
    if len(axes) == 2:
        panels = {method.label: _maps(method, method.values(is_correct)) for method in methods}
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
    values = [sample.features[feature] for sample in method.samples]
    edges = np.unique(values)
    if merge and len(edges) > _BINS:
        edges = np.quantile(values, np.arange(_BINS) / _BINS)
    bins = defaultdict(list)
    for place, number in enumerate(np.digitize(values, edges)):
        bins[number].append(place)
    return [
        rate_point(fmean(values[p] for p in places), method.rate(is_correct, places))
        for places in bins.values()
    ]


def _other_features(method: Method) -> list[str]:
    return [name for name in method.samples[0].features if name not in method.summary.sizes.axes]


def _by_feature(methods: Sequence[Method]) -> Iterator[Block]:
    for feature in _other_features(methods[0]):
        figure = curves({method.label: _binned(method, feature) for method in methods}, feature)
        yield Chart(f"by-{feature}", f"Success by {feature}", figure)


def _over_training(methods: Sequence[Method], snapshots: Sequence[Method]) -> Iterator[Block]:
    tested = defaultdict(list)
    for method in snapshots:
        if method.places["mix"]:
            tested[method.label].append(
                rate_point(method.snapshot_step or 0, method.success("mix"))
            )
    if tested:
        yield Chart("learning", "Test success during training", curves(tested, "step"))
    series: dict[str, list[Point]] = {}
    for method in methods:
        checkpoints = [result.summary.procedure.checkpoint for result in method.results]
        points = []
        for seeds in zip(*(each.validation for each in checkpoints if each), strict=False):
            count = seeds[0].count
            rate = rate_over([[seed.rate] * count for seed in seeds], range(count))
            points.append(rate_point(seeds[0].step, rate))
        if len(points) > 1 and points not in series.values():
            series[method.label] = points
    if series:
        note = "The best of these snapshots is the one that was tested."
        yield Chart(
            "validation", "Validation success during training", curves(series, "step"), note
        )


def _lengths_and_cost(methods: Sequence[Method], ranges: Ranges) -> Iterator[Block]:
    costs = {m.label: mean_cost([result.summary.cost for result in m.results]) for m in methods}
    if all(cost.completion_tokens is not None for cost in costs.values()):
        unit = "tokens"
        lengths = {m.label: m.values(lambda s: s.cost.completion_tokens or 0) for m in methods}
    else:
        unit = "characters"
        lengths = {
            m.label: [fmean(each) for each in zip(*(r.characters for r in m.results), strict=True)]
            for m in methods
        }
    note = "Whiskers span all problems; the box holds the middle half."
    yield Chart("lengths", f"Length in {unit}", boxes(lengths, f"{unit} written per problem"), note)
    first, axes = methods[0], methods[0].summary.sizes.axes
    if len(axes) == 2:
        panels = {
            name: _maps(first, [sample.features[name] for sample in first.samples])
            for name in _other_features(first)
        }
        if costs[first.label].prompt_tokens is not None:
            prompts = first.values(lambda sample: sample.cost.prompt_tokens or 0)
            panels[f"prompt tokens: {first.label}"] = _maps(first, prompts)
        panels |= {f"{unit}: {m.label}": _maps(m, lengths[m.label]) for m in methods}
        figure = heat_maps(panels, axes, _outline(axes, ranges), shares=False)
        yield Chart("lengths-by-size", "Problems and lengths by size", figure)
    if priced := [m for m in methods if None not in dict(costs[m.label]).values()]:
        series = {
            m.label: [rate_point(max(costs[m.label].completion_tokens or 0, 1), m.rate(is_correct))]
            for m in priced
        }
        figure = curves(series, "tokens written per problem", "success on all problems", log="x")
        yield Chart("cost", "Success against cost", figure)
        note = "Prompt tokens are summed over calls, whether or not a cache spared the work."
        columns = ["method", *(name.replace("_", " ") for name in Cost.model_fields)]
        rows = [[m.label, *dict(costs[m.label]).values()] for m in priced]
        yield Table("cost", "Mean cost of a problem", columns, rows, note)


def _failure_kinds(methods: Sequence[Method]) -> Iterator[Block]:
    failures = [[result.summary.failures for result in m.results] for m in methods]
    mistakes = [[result.summary.mistakes for result in m.results] for m in methods]
    for name, title, note, by_method in (
        ("failures", "Why answers fail", "Samples, summed over seeds.", failures),
        (
            "mistakes",
            "The first wrong step",
            "A trace can hold a mistake and still end in the right answer.",
            mistakes,
        ),
    ):
        counts = [sum(map(Counter, seeds), Counter[str]()) for seeds in by_method]
        kinds = sum(counts, Counter[str]()).most_common()
        rows = [[kind, *(count[kind] for count in counts)] for kind, _ in kinds]
        if rows:
            yield Table(name, title, ["kind", *(method.label for method in methods)], rows, note)


def _format(trace_format: TraceFormat | None) -> str | None:
    words = (
        value if isinstance(value, str) else key if value is True else f"{key} {value}"
        for key, value in trace_format or ()
        if value
    )
    return ", ".join(words).replace("_", " ") or None


def _run_row(method: Method) -> list[object]:
    summaries = [result.summary for result in method.results]
    decodings = [summary.procedure.decoding for summary in summaries]
    unseen = ", ".join(str(summary.unseen) for summary in summaries if summary.seen_in_training)
    is_unknown = any(summary.seen_in_training is None for summary in summaries)
    cannot_fit = method.cannot_fit
    return [
        method.label,
        _format(method.summary.origin.format),
        method.summary.procedure.metric,
        method.summary.procedure.budget_text,
        "unknown" if cannot_fit is None else _capped(f"{cannot_fit:,}", "all", method),
        method.rate(lambda sample: sample.failure == CUT_OFF),
        ", ".join(sorted({decoding.engine if decoding else "-" for decoding in decodings})),
        len(method.results),
        unseen or ("unknown" if is_unknown else "all are unseen"),
    ]


def _provenance(methods: Sequence[Method], task: Task[Any] | None) -> Iterator[Block]:
    columns = ["method", "trace", "metric", "token budget", "cannot fit", "cut off", "engine"]
    yield Table(
        "runs", "Runs", [*columns, "seeds", "on unseen problems"], list(map(_run_row, methods))
    )
    if task and task.published:
        note = (
            "The SES paper's figures for Llama-3-8B on its own test set. They were not measured "
            "here."
        )
        rows = [[method, f"{share:.1%}"] for method, share in task.published.items()]
        yield Table(
            "published", "Published results, for reference", ["method", "success"], rows, note
        )
