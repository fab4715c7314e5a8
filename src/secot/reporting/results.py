"""Saved evaluations, gathered into methods, and methods into comparisons."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from secot.evaluation.statistics import Difference, paired_difference, rate_over
from secot.files import stable_hash
from secot.records.checkpoint import Training
from secot.records.evaluation import SUBSETS, Sample, Subset, Summary, read_samples
from secot.records.rate import Rate
from secot.records.run import RunRecord

Measure = Callable[[Sample], float]

_DIFFER_BETWEEN_SEEDS = {
    *("seed", "data_seed", "name", "run_name", "output_dir", "overwrite", "allow_unused"),
    *("model_name_or_path", "dataset_name", "plan"),
}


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

    @cached_property
    def _briefs(self) -> list[_Brief]:
        return [_brief(sample) for sample in read_samples(self.folder)]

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

    @property
    def experiment(self) -> int:
        """A hash of all that true repeats have in common."""
        origin, procedure = self.summary.origin, self.summary.procedure
        decoding, checkpoint = procedure.decoding, procedure.checkpoint
        return stable_hash(
            origin.dump(),
            procedure.metric,
            # Seeds may have tokenizers of their own, so only the budget that was asked for counts.
            procedure.budget.asked if procedure.budget else procedure.max_new_tokens,
            decoding
            and [
                float(decoding.temperature or 0),
                decoding.shots,
                decoding.shots_format,
                decoding.search,
            ],
            checkpoint.first_model if checkpoint else procedure.model,
            _recipe(procedure.training),
            _offered_examples(self.summary),
        )

    @property
    def draw(self) -> tuple[str | None, int | None]:
        """What sets a repeat apart. Greedy decoding without worked examples ignores the seed."""
        procedure = self.summary.procedure
        decoding = procedure.decoding
        is_random = decoding and (decoding.temperature or decoding.shots)
        model = procedure.model_hash or RunRecord.read(self.folder).inputs.get("model")
        return model, procedure.seed if is_random else None


def _brief(sample: Sample) -> _Brief:
    attempts = [attempt.model_copy(update={"completion": ""}) for attempt in sample.attempts]
    bare = sample.model_copy(update={"completion": "", "problem": {}, "attempts": attempts})
    return _Brief(bare, stable_hash(sample.problem), len(sample.completion))


def _recipe(training: Training | None) -> object:
    settings = training.settings if training else {}
    return {key: value for key, value in settings.items() if key not in _DIFFER_BETWEEN_SEEDS}


def _offered_examples(summary: Summary) -> int | None:
    """The size of an SFT data set. What GRPO keeps of its problems depends on the seed."""
    checkpoint = summary.procedure.checkpoint
    if not (checkpoint and checkpoint.tokens and checkpoint.examples):
        return None
    return checkpoint.examples + sum(checkpoint.dropped_by_size.values())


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

    @cached_property
    def places(self) -> dict[Subset, list[int]]:
        """The numbers of the samples in each subset."""
        sizes, ranges = self.summary.sizes, self.summary.origin.training_range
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
    methods = []
    for (label, _), alike in named.items():
        if len(alike) == 1 or _are_repeats(alike):
            methods.append(Method(label, alike))
            continue
        names = Counter(result.folder.name for result in alike)
        for number, result in enumerate(alike, 1):
            name = result.folder.name
            methods.append(Method(f"{label} ({name if names[name] == 1 else number})", [result]))
    return methods


def _are_repeats(results: Sequence[Result]) -> bool:
    return (
        all(result.label for result in results)
        and len({result.experiment for result in results}) == 1
        and len({result.draw for result in results}) == len(results)
    )
