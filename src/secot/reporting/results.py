"""Saved evaluations, gathered into methods, and methods into comparisons."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from secot.errors import UserError
from secot.evaluation.statistics import Difference, paired_difference, rate_over
from secot.files import stable_hash
from secot.records.evaluation import SUBSETS, Sample, Subset, Summary, read_samples
from secot.records.origin import Ranges
from secot.records.rate import Rate
from secot.records.rounds import Rounds
from secot.reporting.repeats import are_repeats, are_self_trained_repeats

Measure = Callable[[Sample], float]


class _Brief(NamedTuple):
    sample: Sample
    """Without its texts, which can be far larger than all the rest."""
    problem: int
    characters: int


@dataclass
class Result:
    folder: Path
    label: str | None
    """The name that the user gave. Only such a name joins the seeds of a method."""
    summary: Summary
    self_training: Rounds | None = None
    """The run that chose this model as its best."""

    @cached_property
    def _briefs(self) -> list[_Brief]:
        briefs = [_brief(sample) for sample in read_samples(self.folder)]
        if len(briefs) != (count := self.summary.overall.count):
            raise UserError(f"{self.folder} has {len(briefs):,} samples, and its summary {count:,}")
        return briefs

    @cached_property
    def samples(self) -> list[Sample]:
        """Without their problems and texts."""
        return [brief.sample for brief in self._briefs]

    @property
    def characters(self) -> list[int]:
        return [brief.characters for brief in self._briefs]

    @cached_property
    def problems(self) -> list[int]:
        """A hash of each sample's problem."""
        return [brief.problem for brief in self._briefs]

    @property
    def snapshot_step(self) -> int | None:
        checkpoint = self.summary.procedure.checkpoint
        return checkpoint.step if checkpoint and checkpoint.snapshot else None


def _brief(sample: Sample) -> _Brief:
    attempts = [attempt.model_copy(update={"completion": ""}) for attempt in sample.attempts]
    bare = sample.model_copy(update={"completion": "", "problem": {}, "attempts": attempts})
    return _Brief(bare, stable_hash(sample.problem), len(sample.completion))


@dataclass
class Method:
    label: str
    results: list[Result]
    """One for each seed."""

    @property
    def summary(self) -> Summary:
        """The first seed's, for what all seeds have in common."""
        return self.results[0].summary

    @property
    def samples(self) -> list[Sample]:
        return self.results[0].samples

    @property
    def trace(self) -> str | None:
        learned = self.summary.origin.format
        return learned.trace if learned else None

    @property
    def snapshot_step(self) -> int | None:
        return self.results[0].snapshot_step

    @property
    def trained_models(self) -> int:
        """Several results may be samplings of one model."""
        procedures = [result.summary.procedure for result in self.results]
        return len({p.checkpoint.seed if p.checkpoint else p.model_hash for p in procedures})

    @property
    def training_range(self) -> Ranges:
        """Seeds draw their own data. A size is outside the range only if none of them met it."""
        known = (result.summary.origin.training_range for result in self.results)
        ranges = [each for each in known if each] or [{}]
        return {
            axis: (min(each[axis][0] for each in ranges), max(each[axis][1] for each in ranges))
            for axis in ranges[0]
        }

    @cached_property
    def places(self) -> dict[Subset, list[int]]:
        """The numbers of the samples in each subset."""
        sizes, ranges = self.summary.sizes, self.training_range
        places: dict[Subset, list[int]] = {subset: [] for subset in SUBSETS}
        for place, sample in enumerate(self.samples):
            for subset in sizes.subsets_of(sample, ranges):
                places[subset].append(place)
        return places

    def by_seed(self, measure: Measure, places: Sequence[int]) -> list[list[float]]:
        return [[measure(result.samples[place]) for place in places] for result in self.results]

    def values(self, measure: Measure) -> list[float]:
        """For each sample, the mean over seeds."""
        by_seed = self.by_seed(measure, range(len(self.samples)))
        return [fmean(values) for values in zip(*by_seed, strict=True)]

    def rate(self, measure: Measure, places: Sequence[int] | None = None) -> Rate:
        """With an interval over problems and seeds. By default, of all samples."""
        places = range(len(self.samples)) if places is None else places
        problems = self.results[0].problems
        return rate_over(self.by_seed(measure, places), [problems[place] for place in places])

    def success(self, subset: Subset) -> Rate:
        return self.rate(is_correct, self.places[subset])

    def minus(self, other: "Method", subset: Subset) -> Difference | None:
        """The difference in success, on the samples that are in the subset for both."""
        if not (places := sorted(set(self.places[subset]) & set(other.places[subset]))):
            return None
        first, second = (method.by_seed(is_correct, places) for method in (self, other))
        return paired_difference(first, second, [self.results[0].problems[p] for p in places])

    def ceiling(self, subset: Subset | Literal["all"]) -> float:
        """The share of a subset's problems whose solver's trace had room."""
        return fmean(result.summary.ceilings.get(subset, 1) for result in self.results)

    @property
    def cannot_fit(self) -> int | None:
        counts = [result.summary.cannot_fit for result in self.results]
        return None if None in counts else max(count or 0 for count in counts)


def is_correct(sample: Sample) -> float:
    return sample.correct


def comparisons(results: Sequence[Result]) -> list[list[Method]]:
    """Methods are compared only where they answered the very same problems."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.summary.origin.task, result.summary.problems_hash].append(result)
    return [_methods(group) for group in groups.values()]


def _methods(results: Sequence[Result]) -> list[Method]:
    """The snapshots of a method keep its label, each step as a `Method` of its own."""
    named: dict[tuple[str, int | None], list[Result]] = defaultdict(list)
    for result in results:
        label = result.label or result.summary.procedure.method or result.folder.name
        named[label, result.snapshot_step].append(result)
    methods: list[Method] = []
    for (label, _), alike in named.items():
        groups = _repeats_among(alike)
        methods += map(Method, _labels(label, groups), groups)
    return methods


def _labels(label: str, groups: Sequence[Sequence[Result]]) -> list[str]:
    """Runs of one name that are no repeats are told apart by their first folder, or by a number."""
    if len(groups) == 1:
        return [label]
    names = [group[0].folder.name for group in groups]
    return [f"{label} ({name if names.count(name) == 1 else n})" for n, name in enumerate(names, 1)]


def _are_repeats(one: Result, other: Result) -> bool:
    if one.self_training and other.self_training:
        runs = one.self_training, other.self_training
        return are_self_trained_repeats(one.summary, other.summary, *runs)
    return are_repeats(one.summary, other.summary)


def _repeats_among(results: Sequence[Result]) -> list[list[Result]]:
    """Each result joins the first group of which it is a true repeat."""
    groups: list[list[Result]] = []
    for result in results:
        for group in groups if result.label else ():
            if all(other.label and _are_repeats(result, other) for other in group):
                group.append(result)
                break
        else:
            groups.append([result])
    return groups
