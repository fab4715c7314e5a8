"""Saved evaluations, gathered into methods and comparisons."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from secot.evaluation.samples import subsets_of
from secot.evaluation.statistics import rate
from secot.files import Row, read_rows


@dataclass
class Result:
    folder: Path
    label: str | None
    """The name that the user gave. Only such a name joins the seeds of a method."""
    summary: Row

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(self.summary.get("seeds", ()))

    @cached_property
    def rows(self) -> list[Row]:
        """The samples without their texts, which can be far larger than all the rest."""
        return [
            {key: row[key] for key in row.keys() - {"completion", "attempts", "problem"}}
            | {"characters": len(row["completion"])}
            for _, row in read_rows(self.folder / "samples.jsonl")
        ]


@dataclass
class Method:
    label: str
    results: list[Result]
    """One for each seed."""

    @property
    def facts(self) -> Row:
        return self.results[0].summary

    @property
    def trace(self) -> str | None:
        return (self.facts["format"] or {}).get("trace")

    def values(self, measure: Callable[[Row], float]) -> list[float]:
        """For each problem, the mean over seeds."""
        return [
            fmean(map(measure, rows)) for rows in zip(*(r.rows for r in self.results), strict=True)
        ]

    @cached_property
    def success(self) -> list[float]:
        return self.values(lambda row: row["correct"])

    def places(self, figure: str) -> list[int]:
        rows = enumerate(self.results[0].rows)
        return [place for place, row in rows if figure in subsets_of(row, self.facts)]

    def pooled(self, pick: Callable[[Row], Row]) -> Row:
        """A rate of the summaries, averaged over seeds. Problems remain the independent draws."""
        figures = [pick(result.summary) for result in self.results]
        return rate(fmean(f["correct"] for f in figures), figures[0]["count"])

    def figure(self, name: str) -> Row:
        return self.pooled(lambda summary: summary["figures"][name])

    def ceiling(self, figure: str) -> float:
        """The share of a figure's problems, or of `all`, whose solver's trace had room."""
        return fmean(r.summary.get("ceilings", {}).get(figure, 1) for r in self.results)

    @property
    def cannot_fit(self) -> int | None:
        counts: list[Any] = [result.summary.get("cannot_fit") for result in self.results]
        return None if None in counts else max(counts)


def comparisons(results: Sequence[Result]) -> list[list[Method]]:
    """Methods are compared only where they answered the very same problems."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.summary["task"].lower(), result.summary["problems_hash"]].append(result)
    return [_methods(group) for group in groups.values()]


def _methods(results: Sequence[Result]) -> list[Method]:
    named: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        named[result.label or result.summary.get("method") or result.folder.name].append(result)
    methods = []
    for label, alike in named.items():
        same_setup = len({_setup(r.summary) for r in alike}) == 1
        are_seeds = all(r.label for r in alike) and len({r.seeds for r in alike}) == len(alike)
        if len(alike) == 1 or (are_seeds and same_setup):
            methods.append(Method(label, alike))
            continue
        names = Counter(result.folder.name for result in alike)
        for number, result in enumerate(alike, 1):
            name = result.folder.name
            methods.append(Method(f"{label} ({name if names[name] == 1 else number})", [result]))
    return methods


def _setup(summary: Row) -> str:
    """Seeds may have tokenizers of their own, so only the budget that was asked for must agree."""
    asked = (summary.get("budget") or {}).get("asked", summary["max_new_tokens"])
    return str([asked, *(summary[key] for key in ("metric", "format", "training_range"))])
