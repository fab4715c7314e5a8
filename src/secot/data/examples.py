"""Worked examples for a prompt. They come from the training split, and never from the problems."""

from collections.abc import Collection, Sequence
from typing import Any

from secot.data.splits import split_problems
from secot.errors import UserError
from secot.tasks import content_key
from secot.tasks.base import Message, Task
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion

_CANDIDATES = 1000


def training_examples(task: Task[Any], count: int, seed: int, avoid: Collection[int]) -> list[Any]:
    """`count` different problems, none of whose content keys is in `avoid`."""
    found: dict[int, Any] = {}
    pool = task.pool("train") if count else ()
    size = _CANDIDATES if pool is None else len(pool)
    for offset in range(size):
        index = (seed * count + offset) % size
        [(problem, _)] = split_problems(task, "train", seed, range(index, index + 1))
        if (key := content_key(task, problem)) not in avoid:
            found[key] = problem
        if len(found) == count:
            break
    if len(found) < count:
        raise UserError(f"shots: the training split has only {len(found)} other problems")
    return list(found.values())


def as_turns(task: Task[Any], problems: Sequence[Any], trace_format: TraceFormat) -> list[Message]:
    return [
        message
        for problem in problems
        for message in (
            *task.prompt(problem),
            {"role": "assistant", "content": gold_completion(task, problem, trace_format)},
        )
    ]
