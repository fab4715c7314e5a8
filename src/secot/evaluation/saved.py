"""Saved answers: what the folder around their file says of them, and each row graded anew."""

from pathlib import Path
from typing import NamedTuple

from secot.data.card import origin_beside
from secot.evaluation.samples import Grader, Item
from secot.files import Row
from secot.records.evaluation import (
    CUT_OFF,
    SAMPLES,
    Attempt,
    Conditions,
    Cost,
    Procedure,
    Sample,
    Summary,
)
from secot.records.origin import Origin
from secot.tasks import parse_problem
from secot.traces.messages import saved_answer


class Provenance(NamedTuple):
    """Both are None for a file that secot did not write."""

    origin: Origin | None = None
    procedure: Procedure | None = None


def recorded_beside(path: Path) -> Provenance:
    folder = path.parent
    if path.name == SAMPLES and (folder / Summary.file_name).is_file():
        summary = Summary.read(folder)
        return Provenance(summary.origin, summary.procedure)
    return Provenance(origin_beside(path))


def regrade(grader: Grader, row: Row, where: str, unnamed: Item, ours: bool) -> Sample:
    """`unnamed` has the id and split for a row without them. `ours`: an evaluation wrote it."""
    stated, text, cut_off = saved_answer(row, where)
    problem = parse_problem(grader.task, stated, where)
    item = Item(str(row.get("id", unnamed.id)), str(row.get("split", unnamed.split)), problem)
    cost = Cost.of({k: row[k] for k in Cost.model_fields if type(row.get(k)) in (int, float)})
    # A row that names its split counts in the mix by that. A file's name means nothing.
    conditions = (
        Conditions.of(row, where) if ours else Conditions(in_mix=None if "split" in row else True)
    )
    sample = grader.sample(item, text, cut_off, cost, conditions)
    if not (ours and row.get("attempts")):
        return sample
    saved = [Attempt.of(attempt, where) for attempt in row["attempts"]]
    return sample.but(
        attempts=[grader.attempt(problem, a.completion, a.failure == CUT_OFF) for a in saved]
    )
