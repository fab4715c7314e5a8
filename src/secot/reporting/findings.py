"""The sentences that open a comparison: the question, the answer, and what qualifies it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from secot.evaluation.summary import ceiling_text
from secot.records.origin import Ranges
from secot.records.rate import percent
from secot.reporting.checks import augmentations, learning
from secot.reporting.comparison import Comparison, counted, listed
from secot.reporting.results import Method

_ALL_RIVALS = 5
_MANY_LUCKY = 0.25


def question(comparison: Comparison) -> str:
    """It opens with the first paragraph of the task's docstring, if the task has one."""
    about = (type(comparison.task).__doc__ or "") if comparison.task else ""
    splits = Counter(sample.split for sample in comparison.methods[0].samples)
    sources = [f"{count:,} from “{split}”" for split, count in splits.items()]
    who = "Each method" if len(comparison.methods) > 1 else "The method"
    tested = f"{who} answered {counted(splits.total(), 'problem')}"
    tested += f": {listed(sources)}." if len(splits) > 1 else f" from “{next(iter(splits))}”."
    ranges = _ranges_text(comparison.ranges)
    sentences = [about.strip().split("\n\n")[0], tested]
    if ranges and comparison.any_trained:
        sentences.insert(1, f"The training range was {ranges}.")
        if comparison.main == "outside":
            sentences.insert(1, "Can a model solve sizes that it was not trained on?")
    elif ranges and comparison.main == "outside":
        sentences.append(f"No training is on record, so “range” is the task's default: {ranges}.")
    return " ".join(" ".join(sentences).split())


def _place(comparison: Comparison) -> str:
    if comparison.main == "outside":
        return f"Outside the {'' if comparison.any_trained else 'default '}training range"
    return (
        "On these problems"
        if comparison.main == "mix"
        else f"On {comparison.subsets[comparison.main]}"
    )


def _verdict(comparison: Comparison, method: Method, other: Method) -> str | None:
    """A tie between models that have not learned their range says nothing about their methods."""
    if (difference := method.minus(other, comparison.main)) is None:
        return None
    if difference.low > 0:
        return "more than"
    if difference.high < 0:
        return "fewer than"
    unready = ("no", "partly") if comparison.main == "outside" else ("no",)
    if any(learning(each).answer in unready for each in (method, other)):
        return None
    return "not clearly different from"


def _solves(comparison: Comparison, method: Method, others: Sequence[Method]) -> str:
    verdicts = defaultdict(list)
    for other in others:
        if verdict := _verdict(comparison, method, other):
            verdicts[verdict].append(
                f"{other.label} ({percent(other.success(comparison.main).rate or 0)}%)"
            )
    clauses = ", and ".join(f"{words} {listed(names)}" for words, names in verdicts.items())
    solves = f"{method.label} solves {method.success(comparison.main)}"
    return f"{solves}: {clauses}." if clauses else f"{solves}."


def findings(comparison: Comparison) -> Iterator[str]:
    """The best method against the others, then each other kind of search against the baselines."""
    best, *others = [method for method in comparison.methods if method.places[comparison.main]]
    short = _short_of_their_range(comparison)
    if len(short) == len(comparison.methods):
        subject = "The model has not" if len(short) == 1 else "No model has"
        inside = listed([f"{m.label} solves {_inside(m)}" for m in short])
        yield f"{subject} learned its training range, where {inside}."
    leaders = {method.trace: method for method in reversed(others)}
    rivals = others
    if len(others) > _ALL_RIVALS:
        rivals = [m for m in others if m is others[0] or leaders[m.trace] is m]
    yield f"{_place(comparison)}, {_solves(comparison, best, rivals)}"
    baselines = [leaders[trace] for trace in ("cot", "direct") if trace in leaders]
    for trace in ("se-cot-tree", "se-cot"):
        method = leaders.get(trace)
        if (
            method
            and trace != best.trace
            and any(_verdict(comparison, method, b) for b in baselines)
        ):
            yield _solves(comparison, method, baselines)


def _short_of_their_range(comparison: Comparison) -> list[Method]:
    """Without larger problems to carry it to, success in the range is itself the result."""
    tests_larger = any(method.places["outside"] for method in comparison.methods)
    return [m for m in comparison.methods if tests_larger and learning(m).falls_short]


def _unequal_conditions(methods: Sequence[Method]) -> Iterator[str]:
    def grouped(describe: Callable[[Method], str]) -> str | None:
        labels = defaultdict(list)
        for method in methods:
            labels[describe(method)].append(method.label)
        parts = [f"for {listed(names)}, {text}" for text, names in labels.items()]
        return "; ".join(parts) if len(parts) > 1 else None

    def budget(method: Method) -> str:
        procedure = method.summary.procedure
        tokens = procedure.budget.asked if procedure.budget else procedure.max_new_tokens
        return f"{tokens:,} tokens" if tokens else "unknown"

    if metrics := grouped(lambda method: method.summary.procedure.metric):
        yield f"The scores are not of one kind: {metrics}."
    cut_off = any(result.summary.cut_off.correct for m in methods for result in m.results)
    if cut_off and (budgets := grouped(budget)):
        yield f"Some answers were cut off, and the budgets differ: {budgets}."
    if ranges := grouped(lambda method: _ranges_text(method.training_range) or "none is known"):
        yield f"The training ranges differ, so there is no score outside a common one: {ranges}."


def _ranges_text(ranges: Ranges) -> str:
    return listed(
        [
            f"{axis} from {low:g} to {high:g}" if high != low else f"{axis} = {low:g}"
            for axis, (low, high) in ranges.items()
        ]
    )


def _inside(method: Method) -> str:
    rate = learning(method).rate
    return f"{percent(rate.rate or 0)}%" if rate else ""


def cautions(comparison: Comparison) -> Iterator[str]:
    methods = comparison.methods

    def who(some: Sequence[Method]) -> str:
        return "every method" if len(some) == len(methods) > 1 else listed([m.label for m in some])

    if short := _short_of_their_range(comparison):
        rates = listed([_inside(method) for method in short])
        if len(short) == len(methods):
            yield "So these scores tell more about the training than about what a method can do."
        else:
            yield (
                f"{who(short)} {'has' if len(short) == 1 else 'have'} not learned the training "
                f"range, solving {rates} of it. A gap may come from too little training, and not "
                "from the method."
            )
    yield from _unequal_conditions(methods)
    alike = defaultdict(list)
    for method in methods:
        if sentences := augmentations(method, comparison.tasks[method.label]):
            alike["; ".join(sentences)].append(method)
    for text, augmented in alike.items():
        yield (
            f"The training of {who(augmented)} was augmented, and the scores may depend on it: "
            f"{text}."
        )
    for method in methods:
        checkpoints = [result.summary.procedure.checkpoint for result in method.results]
        if kept := sum(bool(each and each.is_its_start) for each in checkpoints):
            yield (
                f"In {kept} of {counted(len(checkpoints), 'run')} of {method.label}, no step of "
                "training beat the starting weights on validation, so those are what was tested."
            )
    if any(method.trace == "se-cot-tree" for method in methods):
        yield "In tree mode a program keeps the search's queue, so it is not the paper's SE-CoT."
    for method in methods:
        if method.cannot_fit:
            yield (
                f"{method.label} has no room for the solver's trace on {method.cannot_fit:,} of "
                f"{len(method.samples):,} problems ({ceiling_text(method.ceiling('all'))}), "
                "because of its budget or its model's context."
            )
    for method in methods:
        right = [sample for sample in method.samples if sample.correct]
        if right and (lucky := sum(bool(s.mistake) for s in right)) >= _MANY_LUCKY * len(right):
            yield f"{lucky:,} of {method.label}'s {len(right):,} right answers follow a wrong step."
    if seen := [method for method in methods if seen_in_training(method)]:
        most = max(seen_in_training(method) or 0 for method in seen)
        yield (
            f"{'Up to ' if len(seen) > 1 else ''}{most:,} of the {len(methods[0].samples):,} "
            f"problems were in the training data of {who(seen)}."
        )
    count, distinct = len(methods[0].samples), len(set(methods[0].results[0].problems))
    if distinct < 0.9 * count:
        yield f"Only {distinct:,} of the {count:,} problems differ. Intervals allow for that."
    if single := [method for method in methods if method.trained_models == 1]:
        yield (
            f"The results of {who(single)} rest on one seed. Intervals and verdicts hold for that "
            "run, and another seed may differ."
        )


def seen_in_training(method: Method) -> int | None:
    """The most of any seed."""
    counts = [result.summary.seen_in_training for result in method.results]
    most = max(count or 0 for count in counts)
    return None if None in counts and not most else most
