"""`secot eval`: a model answers problems by one method, and every answer is graded and kept.

The methods are those of the SES paper's comparison: one answer, self-consistency, pass@k and Tree
of Thoughts. Tree mode is ours. `setup` finds the task and the problems, `evaluator` makes the
samples, and `summary` counts them.
"""

from dataclasses import asdict

from secot.decoding.resumable import resumably
from secot.engines.base import Engine
from secot.engines.opening import open_engine
from secot.errors import UserError
from secot.evaluation.evaluator import Evaluator
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Setup
from secot.evaluation.summary import print_summary, summarise
from secot.files import Row, write_rows
from secot.models.provenance import training_of
from secot.records.evaluation import SAMPLES, Budget, Decoding, Drafts, Procedure, Sample, Summary
from secot.records.runs import open_run, staged

__all__ = ["EvalSettings", "Evaluator", "evaluate", "print_summary"]


def evaluate(settings: EvalSettings) -> Row:
    """Write `samples.jsonl` and `summary.json`, and return the summary."""
    settings = staged(settings, "eval")
    setup = Setup.of(settings, None, untrained_shots=2 if settings.method == "tot" else 0)
    _refuse_unsuited_method(settings, setup)
    with open_run(settings.out, "eval", settings, setup.inputs) as run:
        if run.finished:
            return Summary.read(settings.out).dump()
        journal = settings.out / ".journal.jsonl"
        with open_engine(settings.model, settings) as engine:
            evaluator = Evaluator(settings, setup, engine.context)
            saving = journal, settings.chunk, settings.save_minutes
            rows = resumably(engine, setup.items, evaluator.rows, *saving, "eval")
        samples = list(map(evaluator.from_journal, setup.items, rows))
        procedure = _procedure(evaluator, engine, samples)
        summary = summarise(samples, setup.task, setup.origin, procedure)
        write_rows(settings.out / SAMPLES, (sample.dump() for sample in samples))
        summary.write(settings.out)
        run.temporary.append(journal)
        return summary.dump()


def _refuse_unsuited_method(settings: EvalSettings, setup: Setup) -> None:
    learned = setup.origin.format.trace if setup.origin.format else None
    tree_mode, searches = setup.trace_format.tree_mode, settings.method == "tot"
    if tree_mode and (learned != "se-cot-tree" or settings.sampling_temperature or setup.shots):
        raise UserError("tree mode decodes greedily, without shots, from a se-cot-tree checkpoint")
    if searches and (setup.trace_format.trace != "cot" or learned not in (None, "cot")):
        raise UserError("tot proposes steps in the cot format; use a cot or a pretrained model")
    if settings.budget_ratio and (tree_mode or searches):
        raise UserError("budget_ratio applies to whole replies, and not to tree mode or tot")
    if not tree_mode:
        settings.refuse_given("block_tokens", "outside tree mode")


def _procedure(evaluator: Evaluator, engine: Engine, samples: list[Sample]) -> Procedure:
    settings, setup = evaluator.settings, evaluator.setup
    budgets = [sample.conditions.budget or 0 for sample in samples]
    search = settings.tot.model_dump() if settings.method == "tot" else {}
    if setup.trace_format.tree_mode:
        search = {"block_tokens": settings.block_tokens}
    return Procedure(
        name=settings.name,
        method=_method_label(settings, setup),
        metric=settings.metric,
        max_new_tokens=max(budgets),
        budget=Budget(asked=evaluator.limits.budget, least=min(budgets)),
        model=settings.model,
        model_hash=setup.inputs["model"],
        seed=settings.seed,
        decoding=Decoding(
            engine=engine.name,
            context=engine.context,
            temperature=settings.sampling_temperature,
            stop_ids=list(setup.codec.stop_ids),
            shots=setup.shots,
            shots_format=setup.trace_format if setup.shots else None,
            search=search,
            draft=Drafts(**asdict(evaluator.drafts)),
        ),
        checkpoint=setup.checkpoint,
        training=training_of(settings.model, setup.checkpoint) if setup.checkpoint else None,
    )


def _method_label(settings: EvalSettings, setup: Setup) -> str:
    words = [setup.checkpoint.method] if setup.checkpoint else []
    if setup.shots or not setup.checkpoint:
        words.append(f"{setup.shots}-shot")
    if settings.method != "single":
        words.append(settings.method)
    return ", ".join(words)
