"""The data card: sizes, lengths and settings of a data set, and the check for leaks."""

import hashlib
import json
from array import array
from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from secot.data.splits import side_of
from secot.errors import UserError
from secot.files import atomic, file_hash, read_rows
from secot.records.data_card import DataCard, Split, Spread
from secot.records.origin import Origin

COMPLETION_LENGTH = "completion characters"


class Example(NamedTuple):
    line: str
    """The row, as JSON."""
    key: int
    measures: dict[str, float]
    sizes_passed: int = 0
    failure: str | None = None
    """Why a user's trace is left out. It then has no line."""


@dataclass
class Tally:
    """What is kept of a split while it streams to disk: eight bytes a row, and histograms."""

    keys: "array[int]" = field(default_factory=lambda: array("q"))
    measures: dict[str, Counter[float]] = field(default_factory=dict)
    sizes_passed: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def add(self, example: Example) -> None:
        if example.failure:
            self.dropped[example.failure] += 1
            return
        self.keys.append(example.key)
        self.sizes_passed += example.sizes_passed
        for name, value in example.measures.items():
            self.measures.setdefault(name, Counter())[round(value, 1)] += 1

    def summary(self, file: Path) -> Split:
        return Split(
            count=len(self.keys),
            distinct=len(np.unique(self.keys)),
            sizes_redrawn=self.sizes_passed,
            measures={name: _spread(counts) for name, counts in self.measures.items()},
            dropped=dict(self.dropped),
            sha256=file_hash(file),
        )


def _spread(counts: Counter[float]) -> Spread:
    values, weights = list(counts), list(counts.values())
    median, high = np.quantile(values, [0.5, 0.99], weights=weights, method="inverted_cdf")
    mean = round(float(np.average(values, weights=weights)), 2)
    return Spread(min=min(values), mean=mean, median=median, p99=high, max=max(values))


def origin_beside(path: Path) -> Origin | None:
    """Of a split's file. If that was edited, the card says nothing of its traces."""
    card = DataCard.read(path.parent) if path.with_name(DataCard.file_name).is_file() else None
    if not card or path.stem not in card.splits:
        return None
    return (
        card.origin if is_unchanged(path, card.splits[path.stem]) else card.origin.problems_only()
    )


def is_unchanged(file: Path, split: Split) -> bool:
    """Whether a split's file holds the rows that secot wrote, however it has been saved since."""
    if file_hash(file) == split.sha256:
        return True
    digest, lengths = hashlib.sha256(), Counter[float]()
    for _, row in read_rows(file):
        digest.update(json.dumps(row).encode() + b"\n")
        try:
            lengths[len(row["completion"][-1]["content"])] += 1
        except (KeyError, IndexError, TypeError):
            return False
    if split.sha256:
        return digest.hexdigest() == split.sha256
    # A card of version 1 has no hash, but it has the lengths.
    return lengths.total() == split.count and _spread(lengths) == split.measures[COMPLETION_LENGTH]


def refuse_leaks(tallies: dict[str, Tally]) -> None:
    for (one, first), (two, second) in combinations(tallies.items(), 2):
        shared, i, j = np.intersect1d(first.keys, second.keys, return_indices=True)
        if len(shared) and side_of(one) != side_of(two):
            raise UserError(
                f"{one} and {two} share {len(shared)} problem(s): "
                f"{one} row {i[0] + 1} is {two} row {j[0] + 1}"
            )


def dropped_text(split: Split) -> str:
    kinds = ", ".join(f"{count:,} {failure}" for failure, count in split.dropped.items())
    return f"{sum(split.dropped.values()):,} ({kinds})"


def write_card(folder: Path, card: DataCard) -> None:
    """As `card.json`, and as `README.md` for people."""
    card.write(folder)
    facts = card.model_dump(exclude={"splits"})
    lines = ["# Data card", "", *(f"- {key}: `{value}`" for key, value in facts.items())]
    for name, split in card.splits.items():
        lines += [
            "",
            f"## {name}",
            "",
            f"{split.count:,} rows, of {split.distinct:,} distinct problems. A size was "
            f"redrawn {split.sizes_redrawn:,} times because other splits hold all its problems.",
            *([f"Dropped as wrong: {dropped_text(split)}."] if split.dropped else []),
            "",
            "| | min | mean | median | 99th percentile | max |",
            "| --- |" + " ---: |" * 5,
            *(
                f"| {measure} | {' | '.join(f'{value:g}' for _, value in spread)} |"
                for measure, spread in split.measures.items()
            ),
        ]
    with atomic(folder / "README.md") as file:
        file.write("\n".join(lines) + "\n")
