"""`secot solve`: a model answers one problem, and its search is drawn in the terminal.

The problem takes the road of `secot eval`, so the reply is the same text. Nothing is written.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from secot.engines.opening import open_engine
from secot.engines.settings import EngineSettings
from secot.errors import UserError
from secot.evaluation.evaluator import Evaluator
from secot.evaluation.samples import Item
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Setup
from secot.files import Row, open_text
from secot.models.checkpoints import config_file
from secot.models.provenance import read_checkpoint
from secot.records.evaluation import Sample
from secot.records.origin import Origin, resolve
from secot.reporting.terminal import Shown, ViewSettings, print_sample
from secot.tasks.typed import MAX_TYPED_CHARS, read_typed, task_of_text
from secot.traces.format import Trace


class SolveSettings(ViewSettings, EngineSettings):
    """Answer one problem with a model, and draw its search."""

    file: Path
    """A map (S, G, # wall, O pit, .), numbers, a question or JSON. - reads standard input."""
    model: str
    """A checkpoint's folder, or a Hub model."""
    task: str | None = None
    """By default, the task that the checkpoint was trained on, or the one that the text suits."""
    task_options: dict[str, Any] = Field(default={})
    """Changes to the options that the checkpoint was trained with."""
    trace: Trace | None = None
    """The format of worked examples (default: the checkpoint's, else cot)."""
    shots: int | None = None
    """Worked examples from the training split, in the prompt."""
    temperature: float | None = None
    """By default the answer is greedy."""
    seed: int = 0
    max_new_tokens: int | None = None
    """The budget of the answer (default: 16,384, and 200,000 over all blocks in tree mode)."""
    budget_ratio: float | None = None
    """Also cut the reply off at this multiple of the solver's trace."""
    block_tokens: int = EvalSettings.model_fields["block_tokens"].default
    """The budget of one expansion, in tree mode."""
    as_json: bool = Field(default=False, alias="json")
    """Print the sample as a row of samples.jsonl, and no picture."""

    positional = "file"

    def for_evaluation(self, task: str, has_solver: bool) -> EvalSettings:
        shared = self.model_dump(include=set(EvalSettings.model_fields))
        settings = EvalSettings.of(shared | {"task": task, "out": os.devnull, "draft": has_solver})
        settings.refuse_unused()
        return settings


def solve(settings: SolveSettings) -> Row:
    """Print the search, and return the sample. `correct` is None where there is no verdict."""
    where = "standard input" if str(settings.file) == "-" else str(settings.file)
    text = _read(settings.file, where)
    config_file(settings.model)
    checkpoint = read_checkpoint(settings.model)
    recorded = checkpoint.origin if checkpoint else None
    name = settings.task or (None if recorded else task_of_text(text, where))
    origin, task = resolve([recorded], name, settings.task_options, settings.model)
    try:
        typed = read_typed(task, text, where)
    except UserError as error:
        why = "" if name else f". It was read as {origin.task}, which the model was trained on"
        raise UserError(f"{error}{why}") from None

    evaluation = settings.for_evaluation(origin.task, has_solver=not typed.no_verdict)
    item = Item(f"from {where}", "typed", typed.problem)
    setup = replace(Setup.of(evaluation, None, 0, given=[item]), task=typed.task)
    evaluation.refuse_unsuited(setup.origin.format, setup.trace_format, setup.shots)
    with open_engine(settings.model, evaluation) as engine:
        evaluator = Evaluator(evaluation, setup, engine.context)
        [row] = evaluator.rows(engine, setup.items)

    sample = Sample.of(row)
    row |= {"correct": None} if typed.no_verdict else {}
    if settings.as_json:
        print(json.dumps(row))
    else:
        shown = Shown(typed.task, typed.problem, sample, evaluator.judge.grader.trace_format)
        notes = _notes(sample, origin)
        if recorded and not recorded.is_for(origin.task):
            notes.insert(0, f"the model was trained on another task, {recorded.task}")
        print_sample(shown, settings, notes, typed.no_verdict)
    return row


def _read(file: Path, where: str) -> str:
    if str(file) == "-":
        try:
            text = sys.stdin.buffer.read(4 * MAX_TYPED_CHARS + 4).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{where} is not UTF-8 text") from None
    elif not os.path.exists(file) and " " in str(file):
        raise UserError(f"there is no file {where!r:.60}; to type a problem, pipe it in and give -")
    else:
        with open_text(file) as opened:
            text = opened.read(MAX_TYPED_CHARS + 1)
    if len(text) > MAX_TYPED_CHARS:
        raise UserError(f"{where}: a problem may have at most {MAX_TYPED_CHARS:,} characters")
    if not text.strip():
        raise UserError(f"{where} holds no problem")
    return text.replace("\r\n", "\n")


def _notes(sample: Sample, origin: Origin) -> list[str]:
    """What helps to judge the result."""
    notes = [
        f"its {axis} is {sample.features[axis]:g}, and the model was trained on {low:g} to {high:g}"
        for axis, (low, high) in (origin.training_range or {}).items()
        if axis in sample.features and not low <= sample.features[axis] <= high
    ]
    if sample.conditions.seen_in_training:
        notes.append("the model was trained on this problem")
    if sample.conditions.fits is False:
        notes.append(f"the solver's own trace would not fit in {sample.conditions.budget:,} tokens")
    return [*notes, f"{sample.cost.completion_tokens:,} tokens in {sample.cost.seconds or 0:.1f} s"]
