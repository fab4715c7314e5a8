"""Methods that answered the same problems, and what all parts of their section share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from secot.evaluation.summary import ceiling_text
from secot.records.evaluation import SUBSETS, Subset
from secot.records.origin import Origin, Ranges
from secot.reporting.results import Method, is_correct
from secot.tasks.base import Task


@dataclass
class Comparison:
    methods: list[Method]
    """The best on the `main` subset comes first."""
    snapshots: list[Method]
    ranges: Ranges
    """The training range. Empty if there is none, or if the methods' ranges differ."""
    subsets: dict[Subset, str]
    """Those that have problems, with their names."""
    main: Subset
    """The subset that the findings are about: outside the training range, if there is one."""
    tasks: dict[str, Task[Any] | None]
    """By label, with that method's options. None if the task may not be imported."""

    @property
    def labels(self) -> list[str]:
        return [method.label for method in self.methods]

    @property
    def task(self) -> Task[Any] | None:
        return self.tasks[self.methods[0].label]

    @property
    def any_trained(self) -> bool:
        """Otherwise the "training range" is only the task's default."""
        return any(method.summary.procedure.checkpoint for method in self.methods)


def compare(methods: Sequence[Method], load: Callable[[Origin], Task[Any] | None]) -> Comparison:
    snapshots = [method for method in methods if method.snapshot_step is not None]
    final = [method for method in methods if method.snapshot_step is None] or [
        Method(f"{m.label}, step {m.snapshot_step}", m.results) for m in snapshots
    ]
    ranges = [method.training_range for method in final]
    common = ranges[0] if all(other == ranges[0] for other in ranges) else {}
    subsets = {
        key: label
        for key, label in final[0].summary.sizes.subset_names.items()
        if any(method.places[key] for method in final)
    }
    if "outside" not in subsets or not common:
        subsets = {key: label for key, label in subsets.items() if key in ("mix", "hardest")}
    preferred: tuple[Subset, ...] = ("outside", *SUBSETS)
    main = next(key for key in preferred if key in subsets)
    final.sort(key=lambda m: (-(m.success(main).rate or 0), -fmean(m.values(is_correct))))
    tasks = {method.label: load(method.summary.origin) for method in final}
    return Comparison(final, snapshots, common, subsets, main, tasks)


def ceilings(subset: Subset | Literal["all"], *methods: Method) -> str:
    """A cell's note: the ceiling of each method that had no room for some of its problems."""
    return ", ".join(
        (f"{method.label} " if len(methods) > 1 else "") + ceiling_text(method.ceiling(subset))
        for method in methods
        if method.ceiling(subset) < 1
    )


def listed(words: Sequence[str]) -> str:
    """`a`, `a and b`, `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
