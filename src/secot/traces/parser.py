"""The one parser: any text becomes steps of lines. It never fails; the audit judges the result."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from secot.tasks.base import StateStyle
from secot.traces.format import BACKTRACK, DEAD, LIVE, STEP_END, THINK

_MARKER = re.compile(r"\[SEP[1-4]\]")
_HEADING = re.compile(rf"\s*(Step \d+|{BACKTRACK}):?[ \t\r]*\n")


class Line(NamedTuple):
    action: str
    state: str | None
    """The state written below the action, if there is one."""
    marker: str
    start: int
    """Where the line begins and ends in the completion."""
    end: int


@dataclass
class TraceStep:
    heading: str
    """`Step 3`, `Backtrack`, or in tree mode the state that the block expands."""
    start: int
    end: int = 0
    lines: list[Line] = field(default_factory=list)
    closed: bool = False


def parse_trace(completion: str, tree_mode: bool = False) -> list[TraceStep]:
    """The steps before `</think>`. Text after the last marker is no line, and is left out."""
    opening = completion.find(THINK.strip())
    at = 0 if opening < 0 else opening + len(THINK.strip())
    closing = completion.find("</think>", at)
    steps: list[TraceStep] = []
    for marker in _MARKER.finditer(completion, at, len(completion) if closing < 0 else closing):
        fresh = not steps or steps[-1].closed
        if tree_mode and fresh:
            at += completion.startswith("\n", at)
            heading = completion[at : marker.start()].partition("\n")[0]
            steps.append(TraceStep(heading.strip(), at))
            at += len(heading)
        elif not tree_mode and (match := _HEADING.match(completion, at, marker.start())):
            steps.append(TraceStep(match[1], match.start(1)))
            at = match.end()
        elif fresh:
            steps.append(TraceStep("", at))
        text = completion[at : marker.start()]
        if text.strip():
            action, _, state = (part.strip() for part in text.strip().partition("\n"))
            start = marker.start() - len(text.lstrip())
            steps[-1].lines.append(Line(action, state or None, marker[0], start, marker.end()))
        steps[-1].closed = marker[0] == STEP_END
        steps[-1].end = at = marker.end()
    return steps


def plain_steps(completion: str) -> list[TraceStep]:
    """Each line of text as a step, with or without markers, as another model might write it."""
    steps = []
    for match in re.finditer(r"\S.*", completion):
        action = _MARKER.sub("", match[0]).strip()
        if action and not re.fullmatch(r"Step \d+:?|</?(think|answer)>", action):
            line = Line(action, None, DEAD if DEAD in match[0] else LIVE, *match.span())
            steps.append(TraceStep("", line.start, line.end, [line], closed=True))
    return steps


def state_after(line: Line, state: str, style: StateStyle) -> str:
    """The state that a line claims to lead to. No rule of the task is asked."""
    if style == "path":
        return f"{state}\n{line.action}" if state else line.action
    return line.state or line.action


def split_blocks(completion: str) -> list[tuple[str, str]]:
    """A tree-mode trace as (what the decoder writes, what the model writes) for each block."""
    root, *blocks = completion.removeprefix(THINK).split(STEP_END)[:-1]
    pairs = [(THINK, root + STEP_END)]
    for block in blocks:
        header, newline, body = block[1:].partition("\n")
        pairs.append((header, newline + body + STEP_END))
    return pairs
