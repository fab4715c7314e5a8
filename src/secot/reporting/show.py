"""`secot show`: one saved row, drawn in the terminal with its trace and its first mistake."""

from itertools import islice
from pathlib import Path

from pydantic import Field

from secot.errors import UserError
from secot.evaluation.samples import Grader, Item
from secot.evaluation.saved import recorded_beside, regrade
from secot.files import read_rows
from secot.records.origin import resolve
from secot.records.run_record import RunRecord, read_run, run_in
from secot.reporting.terminal import Shown, ViewSettings, print_sample
from secot.tasks import parse_problem
from secot.tasks.typed import task_of_row
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion


class ShowSettings(ViewSettings):
    """Draw one row of a data set, an evaluation, or a file of answers or problems."""

    file: Path
    """A JSONL file, or the folder of a data set or an evaluation."""
    row: int = Field(default=1, ge=1)
    """Counted from 1, as in error messages and reports."""
    task: str | None = None
    """By default, the task that the folder records, or the built-in one that reads the row."""

    positional = "file"


def show(settings: ShowSettings) -> None:
    path = settings.file
    if run_in(path):
        _refuse_a_folder_without_rows(path)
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
    origin, task = resolved or resolve([], task_of_row(row.get("problem", row), where))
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
    print_sample(Shown(task, problem, graded, origin.format), settings, [where])


def _refuse_a_folder_without_rows(folder: Path) -> None:
    if RunRecord.read(folder).command == "study":
        raise UserError(f"{folder} is a study; give one of the folders in its evals/ or data/")
    read_run(folder, "data", "eval", "score", "probe")
