"""The problems of self-training, by size. None is ever a test problem.

A problem's size is the largest of its task's axes, such as a world's longer side. Problems are
drawn as large as the test split's, but only those are taken whose hash gives them to training or
to validation (see `data/splits.py`). A fixed list of problems cannot be drawn from at a chosen
size, so all of it counts as one size, and self-training on it is plain expert iteration.
"""

import math
from collections.abc import Container, Iterator
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any, Literal

from secot.data.splits import owner
from secot.errors import UserError
from secot.evaluation.samples import Item
from secot.files import stable_hash
from secot.self_training.settings import RoundSettings
from secot.tasks import content_key, read_problems
from secot.tasks.base import Task

Side = Literal["train", "validation"]

NO_SIZE = 0
_DRAWS_FOR_SIZES = 500
_MOST_SIZES = 100
_TRIES_PER_DRAW = 100
_FRUITLESS_DRAWS_PER_SIZE = 20
"""After this many draws in a row without a new problem, for each size that a draw can have, the
wanted size is taken to have no more."""


class Problems:
    def __init__(
        self, task: Task[Any], settings: RoundSettings, trained_on: Container[int] = ()
    ) -> None:
        """Validation has none of the problems whose keys are in `trained_on`."""
        if settings.problem_options:
            task = type(task)(task.options.model_dump() | settings.problem_options)
        self.task, self.trained_on, largest = task, trained_on, settings.largest
        self.held_out = {
            content_key(task, problem)
            for file in settings.held_out
            for _, problem in read_problems(task, file)
        }
        self.left_out = 0
        """How many of a file's problems are test problems."""
        self.lists = self._fixed_lists(settings)
        self.axes = [] if self.lists else list(task.axes)
        for key in () if self.axes else ("largest", "in_reach", "mastered"):
            settings.refuse_given(key, "on problems that are not drawn by size")
        drawn = self._sizes_of_the_test_split() if self.axes else [NO_SIZE]
        self.sizes = [size for size in drawn if not largest or size <= largest]
        if not self.sizes:
            raise UserError(f"largest is {largest}, and the smallest problems have size {drawn[0]}")
        self._patience = _FRUITLESS_DRAWS_PER_SIZE * max(len(drawn), 5)

    def of_size(self, size: int, side: Side, count: int, seed: int) -> list[Item]:
        """Different problems: `count` of them, or all that can be found."""
        random = Random(stable_hash(seed, side, size))
        if self.lists:
            problems = random.sample(self.lists[side], min(count, len(self.lists[side])))
        else:
            problems = list(islice(self._drawn(size, side, random), count))
        return [Item(f"{side}-{size}-{n}", side, problem) for n, problem in enumerate(problems)]

    def _may_take(self, key: int, side: Side) -> bool:
        return key not in self.held_out and (side == "train" or key not in self.trained_on)

    def _fixed_lists(self, settings: RoundSettings) -> dict[Side, list[Any]]:
        task = self.task
        if settings.problems:
            lists = self._split_file(settings.problems, settings.hold_out_test_split)
        elif (pool := task.pool("train")) is not None:
            lists = {"train": list(pool), "validation": list(task.pool("validation") or ())}
        else:
            return {}
        for side, problems in lists.items():
            lists[side] = [p for p in problems if self._may_take(content_key(task, p), side)]
            if not lists[side]:
                raise UserError(
                    f"{settings.problems or 'the task'} leaves no {side} problem. Test problems "
                    "are left out, and so are validation problems that the model was trained on"
                )
        return lists

    def _split_file(self, file: Path, hold_out_test_split: bool) -> dict[Side, list[Any]]:
        task = self.task
        pool = task.pool("test") if hold_out_test_split else ()
        tests = {content_key(task, problem) for problem in pool or ()}
        lists: dict[Side, list[Any]] = {"train": [], "validation": []}
        for _, problem in read_problems(task, file):
            side = owner(key := content_key(task, problem))
            if key in tests or (pool is None and side == "test"):
                self.held_out.add(key)
            lists["validation" if side == "validation" else "train"].append(problem)
        self.left_out = sum(content_key(task, p) in self.held_out for p in chain(*lists.values()))
        return lists

    def _size_of(self, problem: Any) -> int:
        features = self.task.features(problem) if self.axes else {}
        return math.ceil(max((features[axis] for axis in self.axes), default=NO_SIZE))

    def _sizes_of_the_test_split(self) -> list[int]:
        draws = (self.task.draw("test", Random(n)) for n in range(_DRAWS_FOR_SIZES))
        sizes = sorted({self._size_of(next(draw)) for draw in draws})
        if len(sizes) > _MOST_SIZES:
            raise UserError(f"self-training takes at most {_MOST_SIZES} sizes; the task has more")
        return sizes

    def _drawn(self, size: int, side: Side, random: Random) -> Iterator[Any]:
        taken, fruitless = set[int](), 0
        while fruitless < self._patience:
            fruitless += 1
            draw = self.task.draw_of_size(size, Random(random.getrandbits(64)))
            for problem in islice(draw, _TRIES_PER_DRAW):
                if self._size_of(problem) != size:
                    break
                if owner(key := content_key(self.task, problem)) == side:
                    if key not in taken and self._may_take(key, side):
                        taken.add(key)
                        fruitless = 0
                        yield problem
                    break
