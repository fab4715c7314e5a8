"""`summary.json`, from the samples alone, and how the terminal shows it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal

from secot.errors import printable
from secot.evaluation.statistics import pass_at, rate_over
from secot.files import Row, stable_hash
from secot.records.evaluation import (
    CUT_OFF,
    SUBSETS,
    Cost,
    Hardest,
    Procedure,
    Sample,
    Sizes,
    Subset,
    Summary,
    Unreadable,
)
from secot.records.origin import Origin
from secot.records.rate import Rate
from secot.tasks.base import UNPARSABLE, Task

_MANY_UNREADABLE, _ENDING_CHARS = 0.05, 160


def sizes_of(task: Task[Any]) -> Sizes:
    split, features = task.hardest() or (None, {})
    hardest = Hardest(split=split, features=dict(features)) if split else None
    return Sizes(axes=list(task.axes), hardest=hardest)


def summarise(
    samples: Sequence[Sample], task: Task[Any], origin: Origin, procedure: Procedure
) -> Summary:
    """For a model that secot did not train, the training range is the task's default."""
    if origin.training_range is None:
        origin = origin.but(training_range=task.training_range())
    sizes = sizes_of(task)
    problems = {id(sample): stable_hash(sample.problem) for sample in samples}
    subsets: dict[Subset, list[Sample]] = {subset: [] for subset in SUBSETS}
    for sample in samples:
        for subset in sizes.subsets_of(sample, origin.training_range):
            subsets[subset].append(sample)

    def share(group: Sequence[Sample], value: Callable[[Sample], float]) -> Rate:
        return rate_over([[value(s) for s in group]], [problems[id(s)] for s in group])

    def by_subset(value: Callable[[Sample], float]) -> dict[Subset, Rate]:
        return {subset: share(group, value) for subset, group in subsets.items()}

    def score(name: str) -> dict[Subset, Rate]:
        return by_subset(lambda s: s.scores[name])

    def any_of(k: int) -> Rate:
        return share(samples, lambda s: pass_at(k, tries, sum(a.correct for a in s.attempts)))

    tries = len(samples[0].attempts)
    seen = [sample.conditions.seen_in_training for sample in samples]
    fits = [sample.conditions.fits for sample in samples]
    return Summary(
        overall=share(samples, lambda s: s.correct),
        origin=origin,
        sizes=sizes,
        procedure=procedure,
        problems_hash=f"{stable_hash([sample.problem for sample in samples]):x}",
        distinct_problems=len(set(problems.values())),
        figures=by_subset(lambda s: s.correct),
        cut_off=share(samples, lambda s: s.failure == CUT_OFF),
        cannot_fit=None if None in fits else fits.count(False),
        ceilings={} if None in fits else _ceilings(samples, subsets),
        unparsable=share(samples, lambda s: s.failure == UNPARSABLE),
        unreadable_examples=_unreadable_examples(samples),
        wrong=share(samples, lambda s: s.failure not in (None, CUT_OFF, UNPARSABLE)),
        seen_in_training=None if None in seen else seen.count(True),
        unseen=share(
            [s for s in samples if s.conditions.seen_in_training is False], lambda s: s.correct
        ),
        scores={name: score(name) for name in samples[0].scores},
        pass_at={
            str(k): any_of(k) for k in range(1, tries + 1) if k == tries or k.bit_count() == 1
        },
        failures=dict(Counter(s.failure for s in samples if s.failure).most_common()),
        mistakes=dict(Counter(s.mistake.kind for s in samples if s.mistake).most_common()),
        cost=mean_cost([sample.cost for sample in samples]),
    )


def _unreadable_examples(samples: Sequence[Sample]) -> list[Unreadable]:
    unreadable = [(n, s) for n, s in enumerate(samples, 1) if s.failure == UNPARSABLE]
    if len(unreadable) <= _MANY_UNREADABLE * len(samples):
        return []
    return [
        Unreadable(row=row, reason=sample.detail, ending=ending_of(sample.completion))
        for row, sample in unreadable[:3]
    ]


def ending_of(completion: str) -> str:
    """All of a reply that a summary needs."""
    return completion.rstrip()[-_ENDING_CHARS:]


def _ceilings(
    samples: Sequence[Sample], subsets: dict[Subset, list[Sample]]
) -> dict[Subset | Literal["all"], float]:
    def ceiling(group: Sequence[Sample]) -> float:
        return fmean(bool(sample.conditions.fits) for sample in group)

    ceilings: dict[Subset | Literal["all"], float] = {"all": ceiling(samples)}
    for subset, group in subsets.items():
        if group:
            ceilings[subset] = ceiling(group)
    return ceilings


def mean_cost(costs: Sequence[Cost]) -> Cost:
    """A mean is known only if every part of it is."""
    columns = {name: [getattr(cost, name) for cost in costs] for name in Cost.model_fields}
    return Cost.of({name: fmean(column) for name, column in columns.items() if None not in column})


def ceiling_text(ceiling: float) -> str:
    """Rounded down, so that a ceiling never reads 100%."""
    return f"ceiling {math.floor(1000 * ceiling + 1e-9) / 10:.1f}%"


def print_summary(stored: Row) -> None:
    summary = Summary.of(stored)
    budget = summary.procedure.budget_text
    print(summary.procedure.metric + (f", within {budget} tokens" if budget else ""))
    for subset, label in summary.sizes.subset_names.items():
        _print_rate(label, summary.figures[subset], summary.ceilings.get(subset, 1))
    for name, by_subset in summary.scores.items():
        _print_rate(f"{name} (mix)", by_subset["mix"])
    for k, rate in summary.pass_at.items():
        _print_rate(f"pass@{k}", rate)
    _print_rate("wrong", summary.wrong)
    _print_rate("unparsable", summary.unparsable)
    _print_rate("cut off", summary.cut_off)
    if summary.seen_in_training:
        _print_rate("not in training", summary.unseen)
    _print_cautions(summary)


def _print_rate(label: str, rate: Rate, ceiling: float = 1) -> None:
    if rate.count:
        text = f"  {label:16}{rate.correct:>8.6g} of {rate.count:<7}{rate}"
        print(f"{text}, {ceiling_text(ceiling)}" if ceiling < 1 else text)


def _print_cautions(summary: Summary) -> None:
    count = summary.overall.count
    if summary.cannot_fit:
        print(
            f"{summary.cannot_fit:,} of {count:,} problems cannot fit: the prompt and the solver's "
            "trace exceed the budget or the model's context "
            f"({ceiling_text(summary.ceilings['all'])})"
        )
    if summary.seen_in_training:
        print(f"{summary.seen_in_training:,} of {count:,} problems were seen in training")
    if (distinct := summary.distinct_problems) and distinct < 0.9 * count:
        print(f"the {count:,} answers are to {distinct:,} problems; intervals are over problems")
    if summary.unreadable_examples:
        print(
            f"{summary.unparsable.rate:.1%} of the answers are unreadable, so the score may say "
            "more about their form than about the model. Some of them end:"
        )
    for example in summary.unreadable_examples:
        print(printable(f"  row {example.row} ({example.reason}): {example.ending!r}"))
