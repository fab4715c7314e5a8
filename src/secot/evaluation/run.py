"""`secot eval`: a model answers problems by one method, and every answer is graded and kept."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from secot.decoding.driver import Search, drive
from secot.decoding.greedy import Answer, DraftRecord, answer_of, check_draft, finish, sample
from secot.decoding.resumable import resumably
from secot.decoding.stepper import Stepper
from secot.decoding.thoughts import ThoughtSettings, tree_of_thoughts
from secot.decoding.tree import decode_tree
from secot.engines.base import Engine, Request
from secot.engines.opening import open_engine
from secot.errors import UserError
from secot.evaluation.room import Limits, Room, room_for
from secot.evaluation.samples import Item, describe_task, graded_row, print_summary, summarise
from secot.evaluation.setup import Setup, SetupSettings
from secot.files import Row, read_json, stable_hash, write_json, write_rows
from secot.models.codec import Ids
from secot.models.provenance import training_keys
from secot.records.runs import open_run, staged
from secot.tasks import content_key, grade
from secot.tasks.base import UNPARSABLE

__all__ = ["EvalSettings", "evaluate", "print_summary"]

_TRIAL_PROBLEMS = 8
_METRICS = {
    "single": "success of one answer",
    "pass@k": "success of the first of {samples} samples",
    "self-consistency": "success of the majority of {samples} samples",
    "tot": "success of the one best path",
}


class EvalSettings(SetupSettings):
    """Evaluate a model."""

    method: Literal["single", "self-consistency", "pass@k", "tot"] = "single"
    """One answer, the majority of several, whether any of k is right, or Tree of Thoughts."""
    samples: int = Field(default=8, ge=1, le=4096)
    """Per problem, for self-consistency and pass@k."""
    temperature: float | None = Field(default=None, ge=0, le=100)
    """By default a single answer is greedy, and the other methods sample at 0.8."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """The budget of one answer (default: 16,384, and 200,000 over all blocks in tree mode)."""
    budget_ratio: float | None = Field(default=None, ge=1)
    """Also cut a reply off at this multiple of the solver's trace, so that a loop costs little."""
    block_tokens: int = Field(default=1024, ge=1)
    """The budget of one expansion, in tree mode."""
    tot: ThoughtSettings = ThoughtSettings()
    """Settings of Tree of Thoughts, as in --tot.breadth 3."""
    draft: bool = True
    """Speed greedy decoding up by checking the solver's trace. The text stays the model's own."""
    chunk: int = Field(default=512, ge=1)
    """Problems between saves."""

    free_on_resume = SetupSettings.free_on_resume | {"draft", "chunk"}

    @property
    def sampling_temperature(self) -> float:
        default = 0 if self.method == "single" else 0.8
        return default if self.temperature is None else self.temperature

    def limits(self, context: int, tree_mode: bool) -> Limits:
        budget = self.max_new_tokens or (200_000 if tree_mode else 16_384)
        return Limits(context, budget, self.block_tokens, self.budget_ratio)

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.method != "single" and not self.sampling_temperature:
            raise ValueError(f"{self.method} needs a temperature above 0")
        return self


class _Posed(NamedTuple):
    """A problem as the model meets it."""

    item: Item
    prompt: Ids
    room: Room


class Evaluator:
    def __init__(self, settings: EvalSettings, setup: Setup, context: int) -> None:
        self.settings, self.setup = settings, setup
        self.task, self.codec, self.trace_format = setup.task, setup.codec, setup.trace_format
        self.limits = settings.limits(context, setup.trace_format.tree_mode)
        self.proposed = bool(setup.record.get("proposed"))
        self.drafts = DraftRecord()
        self.trained_on = training_keys(settings.model) if setup.record else set()

    @property
    def _drafting(self) -> bool:
        """Only a model that has learned our traces can be expected to write one."""
        greedy = self.settings.method == "single" and not self.settings.sampling_temperature
        known = (
            self.setup.record.get("format")
            and not self.proposed
            and not self.trace_format.tree_mode
        )
        return bool(self.settings.draft and greedy and known and self.drafts.pays)

    @cached_property
    def _stepper(self) -> Stepper:
        step_tokens = self.settings.tot.step_tokens
        return Stepper(
            self.codec,
            self.task,
            self.trace_format,
            self.settings.sampling_temperature,
            step_tokens,
        )

    def rows(self, engine: Engine, items: Sequence[Item]) -> list[Row]:
        problems = [self._pose(item) for item in items]
        results = drive(engine, [self._answers(n, posed) for n, posed in enumerate(problems)])
        return [
            self._row(posed, answers, asdict(cost))
            for posed, (answers, cost) in zip(problems, results, strict=True)
        ]

    def _pose(self, item: Item) -> _Posed:
        prompt = self.setup.prompt_ids(item.problem)
        if len(prompt) >= self.limits.context:
            raise UserError(
                f"the prompt of {item.id} has {len(prompt):,} tokens, but the model's context "
                f"holds {self.limits.context:,}"
            )
        room = room_for(
            self.codec, self.task, item.problem, self.trace_format, len(prompt), self.limits
        )
        return _Posed(item, prompt, room)

    def _answers(self, place: int, posed: _Posed) -> Search[list[Answer]]:
        settings, codec = self.settings, self.codec
        item, prompt, (budget, _, gold) = posed
        seed = stable_hash(settings.seed, item.id, prompt)
        if self.trace_format.tree_mode:
            spell = partial(self.task.read_answer, direction=self.trace_format.search_direction)
            style, block = self.task.state_style, settings.block_tokens
            return [(yield from decode_tree(codec, prompt, style, spell, budget, block))]
        if settings.method == "tot":
            value = "likelihood" if self.setup.record.get("from_scratch") else "judge"
            tot = settings.tot.model_copy(update={"value": settings.tot.value or value})
            messages = self.task.prompt(item.problem)
            search = tree_of_thoughts(self._stepper, messages, prompt, tot, budget, seed)
            return [(yield from search)]
        request = Request(prompt, (), budget, codec.stop_ids, settings.sampling_temperature)
        if self._drafting:
            begun: Ids = ()
            # The first few show whether drafts pay, then the rest follow. All decode together.
            for my_turn in (place < _TRIAL_PROBLEMS, place >= _TRIAL_PROBLEMS):
                if my_turn and self._drafting:
                    draft = gold[: self.limits.context - len(prompt) - 1]
                    begun = yield from check_draft(request, draft, self.drafts)
                else:
                    yield []
            return [answer_of(codec, (yield from finish(request, begun)))]
        count = 1 if settings.method == "single" else settings.samples
        seeds = (stable_hash(seed, n) for n in range(count))
        return (yield from sample(codec, [request._replace(seed=seed) for seed in seeds]))

    def _row(self, posed: _Posed, answers: list[Answer], cost: Row) -> Row:
        item, method, chosen = posed.item, self.settings.method, answers[0]
        if method == "self-consistency":
            found = [(a, self.task.find_answer(a.text)) for a in answers if not a.cut_off]
            readable = [
                (answer, text)
                for answer, text in found
                if text and self.task.check(item.problem, text).failure != UNPARSABLE
            ]
            ballots = [(answer, self.task.vote(text)) for answer, text in readable]
            votes = Counter(vote for _, vote in ballots)
            chosen = max(ballots, key=lambda ballot: votes[ballot[1]])[0] if ballots else chosen
        # Without a record, the format of a model's text is whatever the audit makes of it.
        trace_format = (
            self.trace_format if self.setup.record.get("format") or method == "tot" else None
        )
        row = (
            graded_row(self.task, item, chosen.text, chosen.cut_off, trace_format, self.proposed)
            | cost
        )
        if method == "single" and not self.trace_format.tree_mode:  # A draft changes no count.
            prompt_tokens = len(posed.prompt)
            row |= {"calls": 1, "prompt_tokens": prompt_tokens, "completion_tokens": chosen.tokens}
        if method in ("self-consistency", "pass@k"):
            verdicts = (grade(self.task, item.problem, a.text, a.cut_off) for a in answers)
            row["attempts"] = [
                {"completion": a.text, "correct": not verdict.failure, "failure": verdict.failure}
                for a, verdict in zip(answers, verdicts, strict=True)
            ]
        if self.setup.record:  # What any other model was trained on is unknown.
            row["seen_in_training"] = content_key(self.task, item.problem) in self.trained_on
        return row | {"budget": posed.room.budget, "fits": posed.room.fits}

    def with_room(self, item: Item, row: Row) -> Row:
        """A row that 0.1.0 saved for resuming does not say what room it had."""
        if "fits" in row:
            return row
        posed = self._pose(item)
        return row | {"budget": posed.room.budget, "fits": posed.room.fits}


def evaluate(settings: EvalSettings) -> Row:
    """Write `samples.jsonl` and `summary.json`, and return the summary."""
    settings = staged(settings, "eval")
    setup = Setup.of(settings, None, untrained_shots=2 if settings.method == "tot" else 0)
    trained = (setup.record.get("format") or {}).get("trace")
    if setup.trace_format.tree_mode and (
        trained != "se-cot-tree" or settings.sampling_temperature or setup.shots
    ):
        raise UserError("tree mode decodes greedily, without shots, from a se-cot-tree checkpoint")
    if settings.method == "tot" and (
        setup.trace_format.trace != "cot" or trained not in (None, "cot")
    ):
        raise UserError("tot proposes steps in the cot format; use a cot or a pretrained model")
    if settings.budget_ratio and (setup.trace_format.tree_mode or settings.method == "tot"):
        raise UserError("budget_ratio applies to whole replies, and not to tree mode or tot")
    metric = _METRICS[settings.method].format(samples=settings.samples)
    if settings.budget_ratio:
        metric += f", at most {settings.budget_ratio:g} times as long as the solver's"
    with open_run(settings.out, "eval", settings, setup.inputs) as run:
        if run.finished:
            return dict(read_json(settings.out / "summary.json"))
        journal = settings.out / ".journal.jsonl"
        with open_engine(settings.model, settings) as engine:
            evaluator = Evaluator(settings, setup, engine.context)
            saving = journal, settings.chunk, settings.save_minutes
            rows = resumably(engine, setup.items, evaluator.rows, *saving, "eval")
        rows = list(map(evaluator.with_room, setup.items, rows))
        record = setup.record
        facts = {
            "name": settings.name,
            "method": _method_label(settings, setup),
            **describe_task(setup.task_name, setup.task, record.get("training_range")),
            "metric": metric,
            "max_new_tokens": max(row["budget"] for row in rows),
            "budget": {
                "asked": evaluator.limits.budget,
                "least": min(row["budget"] for row in rows),
            },
            "model": settings.model,
            "seeds": [record.get("seed"), settings.seed],
            "format": record["format"] if trained else None,
            "proposed": evaluator.proposed,
            "step": record.get("step"),
            "validation": record.get("validation", []),
            "decoding": {
                "engine": engine.name,
                "context": engine.context,
                "temperature": settings.sampling_temperature,
                "top_p": 1,
                "repetition_penalty": 1,
                "stop_ids": list(setup.codec.stop_ids),
                "shots": setup.shots,
                "draft": asdict(evaluator.drafts),
            },
        }
        summary = summarise(rows, facts)
        write_rows(settings.out / "samples.jsonl", rows)
        write_json(settings.out / "summary.json", summary)
        run.scratch.append(journal)
        return summary


def _method_label(settings: EvalSettings, setup: Setup) -> str:
    words = [setup.record.get("method")]
    if setup.shots or not setup.record:
        words.append(f"{setup.shots}-shot")
    words.append(settings.method if settings.method != "single" else None)
    return ", ".join(filter(None, words))
