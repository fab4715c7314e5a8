"""The audit: a model's trace read against the true search, up to its first mistake.

It explains a verdict and never changes it. It reads the steps first, in one of four ways:

| Trace | Is right if | Module |
| --- | --- | --- |
| An exhaustive SE-CoT | it equals the true search, line by line | `search` |
| Tree mode | each block holds the true branches of its heading | `blocks` |
| A CoT, or a narrowed search | each line follows from the step before | `moves` |
| Of a task that cannot list its moves | each line holds by itself | here |

If the steps are right and the verdict is not, the mistake lies in the final answer (`answer`).
Each reader yields mistakes in the order of the text, and only the first is ever taken. So whatever
is costly, such as finding which state a model expanded, happens once.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from secot.tasks.base import UNPARSABLE, Task, Verdict
from secot.traces.audit.answer import answer_mistake
from secot.traces.audit.blocks import block_mistakes
from secot.traces.audit.guess import guess_format
from secot.traces.audit.lines import Auditor, Mistake
from secot.traces.audit.moves import move_mistakes
from secot.traces.audit.search import search_mistakes
from secot.traces.format import TERMINAL, TraceFormat
from secot.traces.parser import TraceStep, parse_trace, plain_steps

__all__ = ["Mistake", "audit", "guess_format"]


def audit(
    task: Task[Any],
    problem: Any,
    completion: str,
    verdict: Verdict,
    trace_format: TraceFormat | None = None,
    proposed: bool = False,
) -> Mistake | None:
    """The first mistake. `proposed` says that the model learned from bootstrapped traces."""
    trace_format = trace_format or guess_format(task, problem, completion)
    is_direct = trace_format.trace == "direct"
    steps = [] if is_direct else parse_trace(completion, trace_format.tree_mode)
    auditor = Auditor(
        task,
        problem,
        trace_format,
        proposed,
        failed=not verdict.correct,
        cut_off=verdict.failure == "cut off" and "</think>" not in completion,
    )
    if mistake := next(_step_mistakes(auditor, steps, completion), None):
        return mistake
    if verdict.correct:
        return None
    if verdict.failure == "cut off":
        end = len(completion)
        return Mistake(len(steps) or None, "cut off", verdict.detail, end, end)
    mistake = answer_mistake(task, problem, completion, verdict)
    if steps and auditor.space and verdict.failure != UNPARSABLE and _claims_a_goal(steps):
        detail = f"the trace is right, but not the answer: {mistake.detail or mistake.kind}"
        return replace(mistake, step=len(steps) + 1, kind="miscopied answer", detail=detail)
    return mistake


def _step_mistakes(auditor: Auditor, steps: list[TraceStep], completion: str) -> Iterator[Mistake]:
    trace_format, space = auditor.trace_format, auditor.space
    if space is None:
        for number, step in enumerate(steps or plain_steps(completion), 1):
            for line in step.lines:
                yield from auditor.false_by_itself(number, line)
    elif not steps:
        return
    elif trace_format.tree_mode:
        yield from block_mistakes(auditor, space, steps)
    elif trace_format.searches and not trace_format.search_width and not auditor.proposed:
        yield from search_mistakes(auditor, space, steps)
    else:
        yield from move_mistakes(auditor, space, steps)


def _claims_a_goal(steps: list[TraceStep]) -> bool:
    return any(line.marker == TERMINAL for step in steps for line in step.lines)
