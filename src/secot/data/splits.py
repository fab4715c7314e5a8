"""Which problems go into which split.

A drawn problem belongs to training, validation or test by a hash of its content alone. Splits are
therefore disjoint across seeds too: any test set is held out from any training set.
"""

from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import Any

from secot.errors import UserError
from secot.files import stable_hash
from secot.tasks import content_key
from secot.tasks.base import Task

MAX_COUNT = 10_000_000
_TRIES_PER_SIZE = 100
_SIZES_TO_TRY = 200


def side_of(split: str) -> str:
    return next((side for side in ("train", "validation") if split.startswith(side)), "test")


def owner(key: int) -> str:
    """The side that a problem belongs to, from its `content_key`."""
    return {0: "test", 1: "validation"}.get(key % 8, "train")


def check_count(task: Task[Any], split: str, count: int) -> None:
    if split not in (splits := task.split_sizes()):
        raise UserError(f"unknown split {split!r}; this task has {', '.join(splits)}")
    pool = task.pool(split)
    most = min(task.capacity(split) if pool is None else len(pool), MAX_COUNT)
    if not 0 <= count <= most:
        raise UserError(f"{count:,} {split} problems were asked for; at most {most:,.0f} exist")


def draw_problem(task: Task[Any], split: str, seed: int, index: int) -> tuple[Any, int]:
    """A problem, and how many sizes were passed over because other splits hold all of theirs."""
    random = Random(stable_hash(seed, split, index))
    for passed in range(_SIZES_TO_TRY):
        for problem in islice(task.draw(split, random), _TRIES_PER_SIZE):
            if owner(content_key(task, problem)) == side_of(split):
                return problem, passed
    raise UserError(f"the task has too few different problems to hold out a {split} split")


def split_problems(
    task: Task[Any], split: str, seed: int, indices: range
) -> Iterator[tuple[Any, int]]:
    pool = task.pool(split)
    for index in indices:
        yield draw_problem(task, split, seed, index) if pool is None else (pool[index], 0)
