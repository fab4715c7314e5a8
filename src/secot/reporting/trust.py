"""The part "Whether to believe it"."""

from collections import defaultdict
from collections.abc import Iterator

from secot.evaluation.statistics import rate_over
from secot.records.evaluation import CUT_OFF
from secot.reporting import checks
from secot.reporting.blocks import Block, Chart, Note, Notes, Part
from secot.reporting.charts import Point, curves, rate_point
from secot.reporting.comparison import Comparison, ceilings
from secot.reporting.findings import seen_in_training
from secot.reporting.results import Method, is_correct
from secot.reporting.scores import seeds
from secot.reporting.tables import Cell, Estimate, Flag, Table, Tone, estimate

_TONES: dict[str, Tone] = {
    "yes": "good",
    "converged": "good",
    "partly": "warn",
    "still improving": "warn",
    "overfitting": "bad",
    "got worse": "bad",
    "no": "bad",
}


def advice(comparison: Comparison) -> list[Note]:
    diagnoses = {method.label: checks.diagnosis(method) for method in comparison.methods}
    return [Note(label, text) for label, text in diagnoses.items() if text]


def trust_part(comparison: Comparison, causes: list[Note]) -> Part:
    blocks: list[Block] = [_checks(comparison)]
    if causes:
        blocks.append(Notes("Poor scores: the likely cause, and what to change", causes))
    blocks += [*_over_training(comparison)]
    folded = [_runs(comparison), *seeds(comparison)]
    return Part("Whether to believe it", blocks, folded, "Budgets, unseen problems and seeds")


def _cannot_fit(method: Method) -> Estimate | None:
    count = method.cannot_fit
    return None if count is None else Estimate(count, unit="plain", note=ceilings("all", method))


def _checks(comparison: Comparison) -> Table:
    def row(method: Method) -> list[Cell]:
        learned, converged = checks.learning(method), checks.convergence(method)
        augmented = checks.augmentations(method, comparison.tasks[method.label])
        return [
            method.label,
            Flag(learned.answer, _TONES.get(learned.answer, "plain")),
            estimate(learned.rate) if learned.rate else None,
            Flag(converged.answer, _TONES.get(converged.answer, "plain")),
            converged.evidence or None,
            method.trained_models,
            None if augmented is None else Flag("yes", "warn") if augmented else Flag("no"),
            _cannot_fit(method),
        ]

    columns = ["method", "learned its range", "success there", "end of training", "last change"]
    columns += ["seeds", "augmented", "cannot fit"]
    note = (
        f"A range counts as learned from {checks.GOOD:.0%}. The last change is between the last "
        "two validations, and the last two quarters of training. A problem cannot fit if even the "
        "solver's trace would exceed the budget or the context."
    )
    return Table("checks", "Checks", columns, list(map(row, comparison.methods)), note, "unknown")


def _runs(comparison: Comparison) -> Table:
    def row(method: Method) -> list[Cell]:
        budgets = [s.conditions.budget for result in method.results for s in result.samples]
        procedure, seen = method.summary.procedure, seen_in_training(method)
        least = procedure.budget.least if procedure.budget else None
        most = procedure.max_new_tokens
        if known := [budget for budget in budgets if budget is not None]:
            least, most = min(known), max(known)
        return [
            method.label,
            procedure.metric,
            least,
            most,
            _cannot_fit(method),
            estimate(method.rate(lambda sample: sample.failure == CUT_OFF)),
            seen,
            None if seen is None else _unseen(method),
        ]

    columns = ["method", "metric", "least budget", "largest budget", "cannot fit", "cut off"]
    columns += ["seen in training", "success on unseen"]
    note = "Budgets are the tokens that one answer was allowed, which may differ between problems."
    return Table("runs", "Runs", columns, list(map(row, comparison.methods)), note, "unknown")


def _unseen(method: Method) -> Estimate | None:
    """On the problems of the mix that no seed was trained on."""
    seen = method.values(lambda sample: bool(sample.conditions.seen_in_training))
    if seen_in_training(method) and not any(seen):  # Format version 1 kept only the total.
        return estimate(method.summary.unseen) if len(method.results) == 1 else None
    places = method.places["mix"] or method.places["hardest"]
    return estimate(method.rate(is_correct, [place for place in places if not seen[place]]))


def _over_training(comparison: Comparison) -> Iterator[Chart]:
    series: dict[str, list[Point]] = {}
    for method in comparison.methods:
        checkpoints = [result.summary.procedure.checkpoint for result in method.results]
        points = []
        for each_seed in zip(*(each.validation for each in checkpoints if each), strict=False):
            count = each_seed[0].count
            rate = rate_over([[seed.rate] * count for seed in each_seed], range(count))
            points.append(rate_point(each_seed[0].step, rate))
        if len(points) > 1:
            series[method.label] = points
    if series:
        note = "On held-out problems of the training sizes. The best snapshot is the one tested."
        figure = curves(series, "step", order=comparison.labels)
        yield Chart("validation", "Validation success during training", figure, note)
    yield from _logged(comparison)
    tested = defaultdict(list)
    for method in comparison.snapshots:
        if method.places["mix"]:
            tested[method.label].append(
                rate_point(method.snapshot_step or 0, method.success("mix"))
            )
    if tested:
        figure = curves(tested, "step", order=[*comparison.labels, *tested])
        yield Chart("learning", "Test success during training", figure)


def _logged(comparison: Comparison) -> Iterator[Chart]:
    """SFT's loss and GRPO's reward, of each method's first seed."""
    losses, rewards = {}, {}
    for method in comparison.methods:
        training = method.summary.procedure.training
        curve = training.curve if training else []
        if points := [Point(p.step, p.reward) for p in curve if p.reward is not None]:
            rewards[method.label] = points
        elif points := [Point(p.step, p.loss) for p in curve if p.loss and p.loss > 0]:
            losses[method.label] = points
    if losses:
        figure = curves(losses, "step", "loss per token", False, "y", order=comparison.labels)
        note = "Of the first seed. Losses on different kinds of trace cannot be compared."
        yield Chart("loss", "Training loss", figure, note)
    if rewards:
        figure = curves(rewards, "step", "mean reward", False, order=comparison.labels)
        yield Chart("reward", "Training reward", figure, "Of the first seed.")
