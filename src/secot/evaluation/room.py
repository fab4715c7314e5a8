"""How many tokens a reply really has, and whether the solver's own trace would fit in them.

Where it would not, even a model that had learned the traces perfectly is cut off. Long formats lose
more problems this way than short ones, so a comparison must say how many.
"""

from typing import Any

from secot.errors import UserError
from secot.models.codec import Codec
from secot.tasks.base import Task
from secot.traces.format import TraceFormat
from secot.traces.parser import split_blocks
from secot.traces.writer import gold_completion


def reply_budget(asked: int, context: int, prompt_tokens: int) -> int:
    return max(0, min(asked, context - prompt_tokens))


def solver_trace(task: Task[Any], problem: Any, form: TraceFormat) -> str:
    """Where a search cannot be written without a model, its gold chain is the least it holds."""
    try:
        return gold_completion(task, problem, form)
    except UserError:
        return gold_completion(task, problem, TraceFormat(trace="cot").resolve(task))


def blocks_fit(codec: Codec, trace: str, room: int, total_budget: int, block_budget: int) -> bool:
    """For tree mode, where each block alone shares the context's `room` with its header."""
    spent = 0
    for header, body in split_blocks(trace):
        written = len(codec.encode_short(body))
        if written > min(block_budget, room - len(codec.encode_short(header))):
            return False
        spent += written
    return spent <= total_budget
