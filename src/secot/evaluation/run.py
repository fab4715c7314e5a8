"""`secot eval`: a model answers problems by one method, and every answer is graded and kept.

The methods are those of the SES paper's comparison: one answer, self-consistency, pass@k and Tree
of Thoughts. Tree mode is ours. `setup` finds the task and the problems, `evaluator` or `by_chat`
gets the answers, `judge` grades them, and `summary` counts them.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from secot.decoding.resumable import resumably
from secot.engines.opening import open_engine
from secot.evaluation.by_chat import answer_by_chat, chat_questions
from secot.evaluation.evaluator import Evaluator
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Questions, Setup
from secot.evaluation.summary import print_summary, summarise
from secot.files import Journal, Row, write_rows
from secot.models.provenance import training_of
from secot.records.evaluation import SAMPLES, Budget, Decoding, Drafts, Procedure, Sample, Summary
from secot.records.runs import open_run

__all__ = ["EvalSettings", "Evaluator", "evaluate", "print_summary"]


def evaluate(settings: EvalSettings) -> Row:
    """Write `samples.jsonl` and `summary.json`, and return the summary."""
    if settings.engine == "chat":
        asked = chat_questions(settings)
    else:
        asked = Setup.of(settings, None, untrained_shots=2 if settings.method == "tot" else 0)
    learned = asked.origin.format
    if learned and settings.trace not in (None, learned.trace) and not asked.shots:
        print(f"without --shots, the model writes {learned.trace} and not --trace", file=sys.stderr)
        asked.trace_format = asked.origin.steps_format(asked.task)
    settings.refuse_unsuited(learned, asked.trace_format, asked.shots)
    with open_run(settings.out, "eval", settings, asked.inputs) as run:
        if run.finished:
            return Summary.read(run.folder).dump()
        journal = run.folder / ".journal.jsonl"
        if isinstance(asked, Setup):
            samples, decoding = _answer_by_tokens(settings, asked, journal)
        else:
            samples, decoding = answer_by_chat(settings, asked, journal)
        procedure = _procedure(settings, asked, samples, decoding)
        summary = summarise(samples, asked.task, asked.origin, procedure)
        write_rows(run.folder / SAMPLES, (sample.dump() for sample in samples))
        summary.write(run.folder)
        run.temporary.append(journal)
        return summary.dump()


def _answer_by_tokens(
    settings: EvalSettings, setup: Setup, journal: Path
) -> tuple[list[Sample], Decoding]:
    with open_engine(settings.model, settings) as engine:
        evaluator = Evaluator(settings, setup, engine.context)
        _forget_answers_to_other_prompts(evaluator, journal)
        saving = journal, settings.chunk, settings.save_minutes
        rows = resumably(engine, setup.items, evaluator.rows, *saving, "eval")
    options = settings.tot.model_dump() if settings.method == "tot" else {}
    if setup.trace_format.tree_mode:
        options = {"block_tokens": settings.block_tokens}
    decoding = Decoding(
        engine=engine.name,
        context=engine.context,
        temperature=settings.sampling_temperature,
        stop_ids=list(setup.codec.stop_ids),
        shots=setup.shots,
        search=options,
        draft=Drafts(**asdict(evaluator.drafts)),
    )
    return list(map(evaluator.from_journal, setup.items, rows)), decoding


def _forget_answers_to_other_prompts(evaluator: Evaluator, journal: Path) -> None:
    """0.1.0 filled some chat templates in otherwise, and one score must not mix the two."""
    settings, setup = evaluator.settings, evaluator.setup
    if settings.method == "tot" or setup.trace_format.tree_mode:
        return
    for item, row in zip(setup.items, Journal(journal).rows[:1], strict=False):
        due = settings.answers_each * len(setup.prompt_ids(item.problem))
        if Sample.of(row).cost.prompt_tokens != due:
            print("the saved answers are to other prompts, so all are asked again", file=sys.stderr)
            journal.unlink()


def _procedure(
    settings: EvalSettings, asked: Questions, samples: list[Sample], decoding: Decoding
) -> Procedure:
    budgets = [s.conditions.budget for s in samples if s.conditions.budget is not None]
    wanted = settings.budget(asked.trace_format.tree_mode)
    checkpoint = asked.checkpoint
    return Procedure(
        name=settings.name,
        method=_method_label(settings, asked),
        metric=settings.metric,
        max_new_tokens=max(budgets, default=None),
        budget=Budget(asked=wanted, least=min(budgets)) if budgets else None,
        model=settings.model,
        model_hash=asked.inputs["model"],
        seed=settings.seed,
        decoding=decoding.but(shots_format=asked.trace_format if asked.shots else None),
        checkpoint=checkpoint,
        training=training_of(settings.model, checkpoint) if checkpoint else None,
    )


def _method_label(settings: EvalSettings, asked: Questions) -> str:
    words = [asked.checkpoint.method] if asked.checkpoint else []
    if asked.origin.round:
        words.append(f"round {asked.origin.round}")
    if asked.shots or not asked.checkpoint:
        words.append(f"{asked.shots}-shot")
    if settings.method != "single":
        words.append(settings.method)
    return ", ".join(words)
