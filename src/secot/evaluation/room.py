"""How many tokens a reply really has, and whether the solver's own trace would fit in them.

Where it would not, even a model that had learned the traces perfectly is cut off. Long formats lose
more problems this way than short ones, so a comparison must say how many.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from secot.errors import UserError
from secot.models.codec import Codec, Ids
from secot.tasks.base import Task
from secot.traces.format import TraceFormat
from secot.traces.parser import split_blocks
from secot.traces.writer import gold_completion


class Limits(NamedTuple):
    context: int
    budget: int
    """Of a reply or, in tree mode, of all its blocks."""
    block_tokens: int
    budget_ratio: float | None


class Room(NamedTuple):
    budget: int
    """The one that applies to this problem."""
    fits: bool | None
    """None for a task that has no solver."""
    gold: Ids = ()
    """The solver's trace. Tree mode has its own drafts."""


def solver_trace(task: Task[Any], problem: Any, trace_format: TraceFormat) -> str:
    """Where a search needs a model, its gold chain stands in. Without a solver, it is empty."""
    for each in (trace_format, TraceFormat(trace="cot").resolve(task)):
        with suppress(UserError, NotImplementedError):
            return gold_completion(task, problem, each)
    return ""


def solver_draft(codec: Codec, task: Task[Any], problem: Any, trace_format: TraceFormat) -> Ids:
    """The solver's trace as a reply, to be a request's draft. Without a solver, it is empty."""
    trace = solver_trace(task, problem, trace_format)
    return codec.completion_ids(trace) if trace else ()


def room_for(
    codec: Codec,
    task: Task[Any],
    problem: Any,
    trace_format: TraceFormat,
    prompt: int,
    limits: Limits,
) -> Room:
    """`prompt` is its number of tokens."""
    free = limits.context - prompt
    if trace_format.tree_mode:
        # A trace for training may be narrowed, but the decoder expands every state that it meets.
        trace = solver_trace(task, problem, trace_format.model_copy(update={"search_width": None}))
        return Room(limits.budget, _blocks_fit(codec, trace, free, limits) if trace else None)
    budget = max(0, min(limits.budget, free))
    if not (gold := solver_draft(codec, task, problem, trace_format)):
        if limits.budget_ratio:
            raise UserError("budget_ratio needs the solver's trace, and this task has no solver")
        return Room(budget, None)
    if limits.budget_ratio:
        budget = min(budget, math.ceil(limits.budget_ratio * len(gold)))
    return Room(budget, len(gold) <= budget, gold)


def _blocks_fit(codec: Codec, trace: str, free: int, limits: Limits) -> bool:
    """Each block alone shares the free part of the context with its header."""
    spent = 0
    for header, body in split_blocks(trace):
        written = len(codec.encode_short(body))
        spent += written
        most = min(limits.block_tokens, free - len(codec.encode_short(header)))
        if written > most or spent > limits.budget:
            return False
    return True
