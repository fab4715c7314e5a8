"""Success by size and by feature, lengths, cost, and the kinds of failure."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from secot import __version__
from secot.evaluation.summary import mean_cost
from secot.records.evaluation import Cost
from secot.records.origin import Ranges
from secot.records.run_record import RunRecord
from secot.reporting.blocks import Block, Chart
from secot.reporting.charts import Point, boxes, curves, heat_maps, rate_point
from secot.reporting.results import Method, is_correct
from secot.reporting.tables import Cell, Table

_BINS = 12
_EARLIER_AUDIT = " Another release named some of them; `secot score` audits saved samples again."


def _maps(method: Method, values: Sequence[float]) -> list[tuple[float, float, float]]:
    x, y = method.summary.sizes.axes
    pairs = zip(method.samples, values, strict=True)
    return [(sample.features[x], sample.features[y], value) for sample, value in pairs]


def _outline(axes: Sequence[str], ranges: Ranges) -> list[Sequence[float]] | None:
    return [ranges[axis] for axis in axes] if ranges.keys() >= set(axes) else None


def _has_a_grid(method: Method) -> bool:
    """Heat maps need two axes of whole numbers."""
    axes = method.summary.sizes.axes
    return len(axes) == 2 and all(s.features[a] % 1 == 0 for s in method.samples for a in axes)


def by_size(methods: Sequence[Method], ranges: Ranges) -> Iterator[Block]:
    axes = methods[0].summary.sizes.axes
    if _has_a_grid(methods[0]):
        panels = {method.label: _maps(method, method.values(is_correct)) for method in methods}
        note = "Sizes are merged where problems are few; grey has none."
        note = f"The red box is the training range. {note}" if _outline(axes, ranges) else note
        figure = heat_maps(panels, axes, _outline(axes, ranges))
        yield Chart("by-size", f"Success by {' and '.join(axes)}", figure, note)
        return
    for axis in axes:
        series = {m.label: _binned(m, axis, merge=len(axes) > 1) for m in methods}
        name = "by-size" if axis == axes[0] else f"by-size-{axis}"
        yield Chart(name, f"Success by {axis}", curves(series, axis, shade=ranges.get(axis)))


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


def by_feature(methods: Sequence[Method]) -> Iterator[Block]:
    for feature in _other_features(methods[0]):
        figure = curves({method.label: _binned(method, feature) for method in methods}, feature)
        yield Chart(f"by-feature-{feature}", f"Success by {feature}", figure)


def lengths_and_cost(methods: Sequence[Method], ranges: Ranges) -> Iterator[Block]:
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
    if _has_a_grid(first):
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
        figure = curves(
            series,
            "tokens written per problem",
            "success on all problems",
            log="x",
            order=list(costs),
        )
        yield Chart("cost", "Success against cost", figure)
        note = "Prompt tokens are summed over calls, whether or not a cache spared the work."
        columns = ["method", *(name.replace("_", " ") for name in Cost.model_fields)]
        rows: list[list[Cell]] = [[m.label, *dict(costs[m.label]).values()] for m in priced]
        yield Table("cost", "Mean cost of a problem", columns, rows, note)


def failure_kinds(methods: Sequence[Method]) -> Iterator[Table]:
    failures = [[result.summary.failures for result in m.results] for m in methods]
    mistakes = [[result.summary.mistakes for result in m.results] for m in methods]
    releases = {RunRecord.read(r.folder).versions["secot"] for m in methods for r in m.results}
    earlier = "" if releases == {__version__} else _EARLIER_AUDIT
    for name, title, note, by_method in (
        (
            "mistakes",
            "First mistakes",
            "Samples by the first step that departs from a correct trace, summed over seeds. A "
            f"trace can hold a mistake and still end in the right answer.{earlier}",
            mistakes,
        ),
        ("failures", "Why answers fail", "Samples by their verdict, summed over seeds.", failures),
    ):
        counts = [sum(map(Counter, seeds), Counter[str]()) for seeds in by_method]
        kinds = sum(counts, Counter[str]()).most_common()
        rows: list[list[Cell]] = [[kind, *(count[kind] for count in counts)] for kind, _ in kinds]
        if rows:
            yield Table(name, title, ["kind", *(method.label for method in methods)], rows, note)
