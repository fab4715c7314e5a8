"""One graded sample in the terminal: the picture, the verdict, the problem, and then the trace.

`secot show` and `secot solve` both print this. Colour only adds emphasis: every mark is a symbol.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import Field
from rich.console import Console
from rich.text import Text

from secot.errors import printable
from secot.records.evaluation import CUT_OFF, Sample
from secot.reporting.terminal_grid import WRONG, draw_grid
from secot.reporting.terminal_tree import draw_tree
from secot.settings import Settings
from secot.tasks.base import Task
from secot.traces.audit import Mistake, guess_format
from secot.traces.format import TraceFormat
from secot.traces.replay import replay

Span = tuple[int, int]

_SHORT_LINES, _LINE_CHARS = 24, 160
"""A text of this many lines is shown whole. A very long line counts as several."""
_PROMPT_CHARS, _PICTURED_PROMPT_CHARS = 2000, 240


class ViewSettings(Settings):
    full: bool = False
    """Show the whole prompt, trace and tree. By default long ones are shortened."""
    context: int | None = Field(default=None, ge=1)
    """Show only this many characters on each side of the mistake."""


class Shown(NamedTuple):
    task: Task[Any]
    problem: Any
    sample: Sample
    trace_format: TraceFormat | None
    """None if it must be told from the text."""


def print_sample(
    shown: Shown, view: ViewSettings, notes: Sequence[str], no_verdict: str | None = None
) -> None:
    """`no_verdict` says why the answer could not be judged."""
    task, problem, sample, trace_format = shown
    console = Console(highlight=False)
    trace_format = trace_format or guess_format(task, problem, sample.completion)
    search = replay(task, problem, sample.completion, trace_format.resolve(task))
    answer = None if sample.failure == CUT_OFF else task.find_answer(sample.completion)
    picture = task.picture(problem, answer or "")
    if picture:
        drawing = draw_grid(picture, search, trace_format.searches, sample.mistake, console.width)
    else:
        drawing = draw_tree(search, task.state_style, sample.mistake, view.full)
    prompt = task.prompt(problem)[-1]["content"]
    most = len(prompt) if view.full else _PICTURED_PROMPT_CHARS if picture else _PROMPT_CHARS
    spans = _spans(sample, view)
    parts = [
        drawing,
        _verdict(sample, answer, no_verdict) + Text(printable("\n".join(["", *notes])), "dim"),
        Text.assemble(("Prompt:\n", "bold"), _excerpt(prompt, _both_ends(prompt, most))),
        Text.assemble(("Reply:\n", "bold"), _excerpt(sample.completion, spans, sample.mistake)),
    ]
    text = Text("\n\n").join(part for part in parts if part)
    # An ASCII terminal gets question marks for a model's other letters, and no traceback.
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(text, soft_wrap=True)


def _verdict(sample: Sample, answer: str | None, no_verdict: str | None) -> Text:
    if not sample.correct:
        detail = f" ({sample.detail})" if sample.detail else ""
        lines = [(f"not correct: {sample.failure}{detail}", "bold red")]
    elif no_verdict:
        lines = [(f"no verdict: {no_verdict}", "bold")]
    else:
        lines = [("correct", "bold green")]
    if mistake := sample.mistake:
        step = f" at step {mistake.step}" if mistake.step else ""
        lines.append((f"first mistake{step}: {mistake.kind}", "bold"))
        if mistake.detail != sample.detail:
            lines.append((f"  {mistake.detail}", ""))
    if answer:
        lines.append((f"answer: {' '.join(answer.split())}", ""))
    return Text("\n").join(Text(printable(_capped(line)), style) for line, style in lines)


def _capped(line: str, most: int = 600) -> str:
    return line if len(line) <= most else f"{line[:most]} [{len(line) - most:,} characters more]"


def _both_ends(text: str, most: int) -> list[Span]:
    if len(text) <= most:
        return [(0, len(text))]
    return [(0, most // 3), (len(text) - most // 3, len(text))]


def _spans(sample: Sample, view: ViewSettings) -> list[Span]:
    """The parts of a completion to show: its mistake or else its opening, and its answer."""
    text, mistake = sample.completion, sample.mistake
    start, end = (mistake.start, mistake.end) if mistake else (0, 0)
    if view.context and not view.full:
        shown_end = min(end, start + view.context)
        return [(max(start - view.context, 0), shown_end + view.context)]
    lines = [line.start() for line in re.finditer(rf".{{1,{_LINE_CHARS}}}\n?|\n", text)]
    if view.full or len(lines) <= _SHORT_LINES:
        return [(0, len(text))]
    first, last = (sum(begins <= at for begins in lines) - 1 for at in (start, max(end - 1, 0)))
    after = min(last, first + 8) + (3 if mistake else 11)
    lines.append(len(text))
    return [(lines[max(first - 5, 0)], lines[min(after, len(lines) - 1)]), (lines[-5], len(text))]


def _excerpt(text: str, spans: Sequence[Span], mistake: Mistake | None = None) -> Text:
    """The spans of a text, with a count of whatever lies between them."""
    shown, at = Text(), 0
    for start, end in [*spans, (len(text), len(text))]:
        start, end = max(start, at), min(end, len(text))
        if start > at:
            shown.append("" if shown.plain.endswith("\n") or not shown else "\n")
            shown.append(f"[{start - at:,} characters left out; --full shows all]\n", "dim")
        if start < end:
            shown.append(_marked(text, start, end, mistake))
        at = max(at, start, end)
    shown.rstrip()
    return shown


def _marked(text: str, start: int, end: int, mistake: Mistake | None) -> Text:
    if mistake is None or mistake.end <= start or mistake.start >= end:
        return Text(printable(text[start:end]))
    left, right = max(mistake.start, start), min(mistake.end, end)
    wrong = f">>> {printable(text[left:right])} <<<"
    return Text.assemble(printable(text[start:left]), (wrong, WRONG), printable(text[right:end]))
