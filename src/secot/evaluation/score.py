"""`secot score`: grade saved text from any model. It needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field

from secot.errors import UserError
from secot.evaluation.samples import (
    COSTS,
    Item,
    describe_task,
    graded_row,
    print_summary,
    summarise,
)
from secot.files import Row, file_hash, read_json, read_rows, write_json, write_rows
from secot.progress import progress
from secot.records.runs import RunSettings, open_run, read_versioned, staged
from secot.tasks import code_hash, load_task, parse_problem
from secot.tasks.base import Task
from secot.traces.format import TraceFormat

__all__ = ["ScoreSettings", "print_summary", "score"]


class ScoreSettings(RunSettings):
    """Grade saved answers."""

    task: str
    """gridworld, game24, gsm8k, prontoqa, or my_package.module:MyTask."""
    answers: Path
    """JSONL rows with `problem` and `completion`."""
    out: Path
    """The folder to write."""
    task_options: dict[str, Any] = Field(default={})
    name: str | None = None
    """What a report calls this method (default: the name of the output folder)."""

    free_on_resume = frozenset({"answers"})


def facts_beside(path: Path) -> Row:
    """What the data card or the summary beside one of our own files says of it."""
    card, summary = path.with_name("card.json"), path.with_name("summary.json")
    if path.name == "samples.jsonl" and summary.is_file():
        return read_versioned(summary)
    facts = read_versioned(card) if card.is_file() else {}
    return (
        {**facts, "proposed": bool(facts["bootstrap"])}
        if path.stem in facts.get("splits", ())
        else {}
    )


def regrade(task: Task[Any], row: Row, where: str, item_id: str, split: str, facts: Row) -> Row:
    for key in ("problem", "completion"):
        if key not in row:
            raise UserError(f"{where}: the row lacks the key {key!r}")
    problem = parse_problem(task, row["problem"], where)
    item = Item(str(row.get("id", item_id)), str(row.get("split", split)), problem)
    trace_format = TraceFormat.of(facts["format"]) if facts.get("format") else None
    cut_off = row.get("failure") == "cut off" or row.get("finish_reason") == "length"
    graded = graded_row(
        task,
        item,
        _text(row["completion"], where),
        cut_off,
        trace_format,
        bool(facts.get("proposed")),
    )
    if facts:  # Only the evaluation that made these answers could know.
        graded |= {key: row[key] for key in ("budget", "fits", "seen_in_training") if key in row}
    return graded | {key: row[key] for key in COSTS if type(row.get(key)) in (int, float)}


def _text(completion: Any, where: str) -> str:
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")
    if not isinstance(completion, str):
        raise UserError(f"{where}: completion must be a string or a list of messages")
    return completion


def score(settings: ScoreSettings) -> Row:
    """Write `samples.jsonl` and `summary.json`, and return the summary."""
    settings = staged(settings, "score")
    task = load_task(settings.task)
    known = facts_beside(settings.answers)
    known = known if known.get("task", "").lower() == settings.task.lower() else {}
    task = load_task(settings.task, known.get("task_options", {}) | settings.task_options)
    inputs = {"answers": file_hash(settings.answers), **code_hash(task)}
    with open_run(settings.out, "score", settings, inputs) as run:
        if run.finished:
            return dict(read_json(settings.out / "summary.json"))
        kept: list[Row] = []

        def rows() -> Iterator[Row]:
            with progress("score", None) as bar:
                for index, (where, row) in enumerate(read_rows(settings.answers)):
                    graded = regrade(task, row, where, str(index), settings.answers.stem, known)
                    yield graded
                    kept.append({**graded, "completion": None})
                    bar.update()
            if not kept:
                raise UserError(f"{settings.answers} holds no answers")

        write_rows(settings.out / "samples.jsonl", rows())
        facts = {
            "name": settings.name,
            **describe_task(settings.task, task, known.get("training_range")),
            "metric": "success of one saved answer",
            "max_new_tokens": known.get("max_new_tokens"),
            "budget": known.get("budget"),
            "format": known.get("format"),
            "proposed": bool(known.get("proposed")),
        }
        summary = summarise(kept, facts)
        write_json(settings.out / "summary.json", summary)
        return summary
