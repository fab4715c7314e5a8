"""`secot score`: grade saved text from any model. It needs no torch."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field

from secot.errors import UserError
from secot.evaluation.samples import Grader, Item
from secot.evaluation.saved import recorded_beside, regrade
from secot.evaluation.summary import ending_of, print_summary, summarise
from secot.files import Row, atomic, file_hash, read_rows
from secot.progress import progress
from secot.records.evaluation import SAMPLES, Procedure, Sample, Summary
from secot.records.origin import resolve
from secot.records.runs import RunSettings, open_run
from secot.tasks import code_hash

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


def score(settings: ScoreSettings) -> Row:
    """Write `samples.jsonl` and `summary.json`, and return the summary."""
    recorded, earlier = recorded_beside(settings.answers)
    origin, task = resolve([recorded], settings.task, settings.task_options)
    if not (recorded and recorded.is_for(origin.task)):
        earlier = None
    inputs = {"answers": file_hash(settings.answers), **code_hash(task)}
    with open_run(settings.out, "score", settings, inputs) as run:
        if run.finished:
            return Summary.read(run.folder).dump()
        grader, shortened = Grader(task, origin.format, origin.proposed), list[Sample]()
        with atomic(run.folder / SAMPLES) as file, progress("score", None) as bar:
            for index, (where, row) in enumerate(read_rows(settings.answers)):
                unnamed = Item(str(index), settings.answers.stem, None)
                sample = regrade(grader, row, where, unnamed, ours=earlier is not None)
                file.write(json.dumps(sample.dump()) + "\n")
                ending = ending_of(sample.completion)
                shortened.append(sample.model_copy(update={"completion": ending}))
                bar.update()
            if not shortened:
                raise UserError(f"{settings.answers} holds no answers")
        procedure = Procedure(name=settings.name, metric="success of one saved answer")
        if earlier:
            procedure = earlier.but(name=settings.name, method=None)
        summary = summarise(shortened, task, origin, procedure)
        summary.write(run.folder)
        return summary.dump()
