"""The format of a trace that comes without a record of one, told from its text."""

from typing import Any

from secot.tasks.base import Task
from secot.traces.format import BACKTRACK, DEAD, STEP_END, TraceFormat
from secot.traces.parser import parse_trace
from secot.traces.writer import gold_completion


def guess_format(task: Task[Any], problem: Any, completion: str) -> TraceFormat:
    steps = parse_trace(completion)
    if not steps:
        return TraceFormat(trace="direct").resolve(task)
    tree_mode = not steps[0].heading and [line.marker for line in steps[0].lines] in (
        [],
        [STEP_END],
    )
    steps = parse_trace(completion, tree_mode)
    searching = [step for step in steps if step.heading != BACKTRACK]
    first = {(line.action, line.state) for step in steps[: 1 + tree_mode] for line in step.lines}

    def fit(direction: Any) -> int:
        space = task.space(problem, direction)
        return sum((b.action, b.state) in first for b in space.moves(space.root)) if space else 0

    branches = any(len(step.lines) > 1 for step in searching)
    trace_format = TraceFormat(
        trace="se-cot-tree" if tree_mode else "se-cot" if branches else "cot",
        direction=max(task.directions, key=fit),
        marked=tree_mode or (branches and DEAD in completion),
        backtrack=not tree_mode and len(searching) < len(steps),
    ).resolve(task)
    if (
        trace_format.trace != "se-cot"
        or trace_format.search_width
        or not task.space(problem, trace_format.search_direction)
    ):
        return trace_format

    def steps_alike(order: TraceFormat) -> int:
        gold = parse_trace(gold_completion(task, problem, order))
        return sum(
            [line[:2] for line in own.lines] == [line[:2] for line in due.lines]
            for own, due in zip(searching, gold, strict=False)
        )

    alike, other = steps_alike(trace_format), trace_format.model_copy(update={"depth_first": True})
    return other if alike < len(searching) and steps_alike(other) > alike else trace_format
