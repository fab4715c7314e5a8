"""`secot show`: a problem, its trace and the first wrong step, drawn in the terminal."""

import sys
from itertools import islice
from pathlib import Path

from pydantic import Field
from rich.console import Console
from rich.text import Text

from secot.errors import UserError, printable
from secot.evaluation.samples import Grader, Item
from secot.evaluation.saved import recorded_beside, regrade
from secot.files import Row, read_rows
from secot.records.evaluation import Sample
from secot.records.origin import resolve
from secot.reporting.failures import drawn, excerpt
from secot.settings import Settings
from secot.tasks import BUILT_IN, load_task, parse_problem
from secot.tasks.base import Picture
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion

_CELLS = {
    "open": (".", "dim"),
    "wall": ("#", ""),
    "pit": ("O", "yellow"),
    "start": ("S", "bold green"),
    "goal": ("G", "bold green"),
    "path": ("*", "cyan"),
}
_WRONG = "bold white on red"


class ShowSettings(Settings):
    """Draw one row of a data set, an evaluation, or a file of answers or problems."""

    file: Path
    """A JSONL file, or the folder of a data set or an evaluation."""
    row: int = Field(default=1, ge=1)
    """Counted from 1, as in error messages and reports."""
    task: str | None = None
    """By default, the task that the folder records, or the built-in one that reads the row."""
    context: int | None = Field(default=None, ge=1)
    """Show only this many characters on each side of the mistake."""

    positional = "file"


def show(settings: ShowSettings) -> None:
    path = settings.file
    if path.is_dir():
        files = (path / name for name in ("samples.jsonl", "train.jsonl"))
        path = next(
            (file for file in (*files, *sorted(path.glob("*.jsonl"))) if file.exists()), path
        )
    recorded = recorded_beside(path).origin
    resolved = (
        resolve([recorded], settings.task, source=path) if recorded or settings.task else None
    )
    rows = resolved.task.read(path) if resolved else read_rows(path)
    where, row = next(islice(rows, settings.row - 1, None), ("", None))
    if row is None:
        raise UserError(f"{path} has fewer than {settings.row:,} rows")
    origin, task = resolved or resolve([], _reader_of(row.get("problem", row), where))
    if "completion" not in row:
        problem = parse_problem(task, row.get("problem", row), where)
        trace_format = TraceFormat(trace="se-cot" if task.space(problem) else "cot").resolve(task)
        row = {
            "problem": task.dump(problem),
            "completion": gold_completion(task, problem, trace_format),
        }
        where += ", with the solver's trace"
    grader = Grader(task, origin.format, origin.proposed)
    graded = regrade(grader, row, where, Item("", "", None), ours=False)
    problem = task.parse(graded.problem)
    picture, wrong = drawn(task, problem, graded)
    before, mistaken, after = map(printable, excerpt(graded, settings.context or sys.maxsize))
    console = Console(soft_wrap=True, highlight=False)
    console.print(Text(printable(f"{where}\n"), "bold"))
    console.print(Text(printable(task.prompt(problem)[-1]["content"]) + "\n"))
    marked = f">>> {mistaken} <<<" if graded.mistake else ""
    console.print(Text.assemble(before, (marked, _WRONG), after, "\n"))
    if picture:
        console.print(_grid(picture, wrong))
    console.print(Text(printable(_verdict(graded)), "bold"))


def _reader_of(problem: Row, where: str) -> str:
    for name in BUILT_IN:
        try:
            parse_problem(load_task(name), problem, where)
        except UserError:
            continue
        return name
    raise UserError(f"{where}: no built-in task reads this problem; give --task to learn why")


def _grid(picture: Picture, wrong: tuple[int, int] | None) -> Text:
    text = Text()
    for y, line in enumerate(picture.rows):
        for x, (_, kind) in enumerate(line):
            symbol, style = _CELLS[kind]
            text.append(*((f"[{symbol}]", _WRONG) if (x, y) == wrong else (f" {symbol} ", style)))
        text.append("\n")
    corners = f"{picture.rows[-1][0][0]} to {picture.rows[0][-1][0]}"
    text.append(f"{corners}: S start, G goal, # wall, O pit, * answer, [ ] first mistake\n", "dim")
    return text


def _verdict(sample: Sample) -> str:
    lines = ["correct" if sample.correct else f"not correct: {sample.failure}"]
    lines[0] += f" ({sample.detail})" if sample.detail else ""
    if mistake := sample.mistake:
        step = f" at step {mistake.step}" if mistake.step else ""
        lines.append(f"first mistake{step}: {mistake.kind} ({mistake.detail})")
    return "\n".join(lines)
