"""The tables of "What was found": success, differences, seeds, and the paper's figures."""

from collections.abc import Iterator
from itertools import combinations
from statistics import fmean, stdev

from secot.evaluation.statistics import pass_at
from secot.records.evaluation import Subset
from secot.reporting.blocks import Chart, Scores
from secot.reporting.charts import bars
from secot.reporting.comparison import Comparison, ceilings
from secot.reporting.methods import model_line
from secot.reporting.results import Measure, Method, Result, is_correct
from secot.reporting.tables import Cell, Estimate, Table, estimate

MAX_ALL_PAIRS = 10
_MEANINGS = {
    "mix": "test problems of all sizes",
    "inside": "those of the sizes used in training",
    "outside": "those of other sizes",
    "hardest": "problems of the largest size only",
}
_OTHER_SCORES = {"reached": "Answers that reach the goal, by any path"}


def _rates(comparison: Comparison, method: Method, measure: Measure) -> list[Cell]:
    return [
        estimate(method.rate(measure, method.places[key]), ceilings(key, method))
        for key in comparison.subsets
    ]


def success(comparison: Comparison) -> Scores:
    methods, subsets = comparison.methods, comparison.subsets

    def count(key: Subset) -> str:
        counts = sorted({len(method.places[key]) for method in methods})
        return "n = " + " or ".join(f"{count:,}" for count in counts)

    meanings = "; ".join(f"“{name}” is {_MEANINGS[key]}" for key, name in subsets.items())
    note = f"With 95% intervals over problems, and over seeds where there are several. {meanings}."
    if any(method.cannot_fit for method in methods):
        note += " A ceiling is the share of problems on which the solver's trace had room."
    rows = [[method.label, *_rates(comparison, method, is_correct)] for method in methods]
    hints = ["", *map(count, subsets)]
    table = Table(
        "success", "Problems solved", ["method", *subsets.values()], rows, note, hints=hints
    )
    panels = {
        f"{name} ({count(key)})": {method.label: method.success(key) for method in methods}
        for key, name in subsets.items()
    }
    return Scores(table, Chart("success", "Success", bars(panels)), list(map(model_line, methods)))


def differences(comparison: Comparison) -> Iterator[Table]:
    def cell(first: Method, second: Method, key: Subset) -> Estimate | None:
        if (difference := first.minus(second, key)) is None:
            return None
        return Estimate(*difference, "points", note=ceilings(key, first, second))

    methods, subsets = comparison.methods, comparison.subsets
    note = "Percentage points on the same problems, with 95% intervals over problems and seeds."
    pairs = list(combinations(methods, 2))
    if len(methods) > MAX_ALL_PAIRS:
        pairs, note = pairs[: len(methods) - 1], note + " Only the best method's pairs are shown."
    rows: list[list[Cell]] = [
        [f"{a.label} minus {b.label}", *(cell(a, b, key) for key in subsets)] for a, b in pairs
    ]
    if rows:
        yield Table("differences", "Paired differences", ["pair", *subsets.values()], rows, note)


def other_scores(comparison: Comparison) -> Iterator[Table]:
    methods, columns = comparison.methods, ["method", *comparison.subsets.values()]

    def score(name: str) -> Measure:
        return lambda sample: sample.scores[name]

    def any_of(k: int) -> Measure:
        return lambda s: pass_at(k, len(s.attempts), sum(a.correct for a in s.attempts))

    for name in methods[0].summary.scores:
        scored = [method for method in methods if name in method.summary.scores]
        rows = [[method.label, *_rates(comparison, method, score(name))] for method in scored]
        yield Table(f"score-{name}", _OTHER_SCORES.get(name, f"The score “{name}”"), columns, rows)
    passes: list[list[Cell]] = [
        [method.label, int(k), estimate(method.rate(any_of(int(k))), ceilings("all", method))]
        for method in methods
        for k in method.summary.pass_at
    ]
    if passes:
        note = "The chance that any of k samples is right. It is not an accuracy."
        yield Table("pass-at-k", "pass@k", ["method", "k", "pass@k"], passes, note)


def _seed(result: Result) -> str:
    """Of training, and of sampling if that differs."""
    procedure = result.summary.procedure
    known = [procedure.checkpoint.seed if procedure.checkpoint else None, procedure.seed]
    return " and ".join(str(seed) for seed in dict.fromkeys(known) if seed is not None) or "unknown"


def seeds(comparison: Comparison) -> Iterator[Table]:
    def column(method: Method, key: Subset) -> list[Cell]:
        if not method.places[key]:
            return [None] * (len(method.results) + 2)
        rates = [fmean(values) for values in method.by_seed(is_correct, method.places[key])]
        mean = Estimate(fmean(rates), note=ceilings(key, method))
        return [*map(Estimate, rates), mean, Estimate(stdev(rates))]

    rows: list[list[Cell]] = []
    for method in (method for method in comparison.methods if len(method.results) > 1):
        runs = [*(map(_seed, method.results)), "mean", "standard deviation"]
        columns = [column(method, key) for key in comparison.subsets]
        rows += [[method.label, run, *(c[at] for c in columns)] for at, run in enumerate(runs)]
    if rows:
        names = ["method", "seed", *comparison.subsets.values()]
        yield Table("seeds", "Success of each seed", names, rows)


def published(comparison: Comparison) -> Iterator[Table]:
    if comparison.task and comparison.task.published:
        columns = ["method in the SES paper", "published for Llama-3-8B, not measured here"]
        rows: list[list[Cell]] = [
            [method, Estimate(share)] for method, share in comparison.task.published.items()
        ]
        note = (
            "The SES paper's figures are for Llama-3-8B, with 8 billion parameters, on its own "
            "test set. They cannot be compared with scores of another model or on other problems."
        )
        yield Table(
            "published", "Not our results: the paper's, for Llama-3-8B", columns, rows, note
        )
