"""A batch of problems becomes graded samples: pose each, decode by the method, choose and grade."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import NamedTuple

from secot.decoding.drafts import HeadStart
from secot.decoding.driver import Cost as Spent
from secot.decoding.driver import Search, drive
from secot.decoding.greedy import Answer, sample
from secot.decoding.stepper import Stepper
from secot.decoding.thoughts import tree_of_thoughts
from secot.decoding.tree import decode_tree
from secot.engines.base import DraftRecord, Engine, Request
from secot.errors import UserError
from secot.evaluation.judge import Judge
from secot.evaluation.room import Room, room_for
from secot.evaluation.samples import Item
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Setup
from secot.evaluation.tree_drafts import tree_drafts
from secot.files import Row, stable_hash
from secot.models.codec import Ids
from secot.records.evaluation import CUT_OFF, Attempt, Conditions, Cost, Sample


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
        self.drafts = DraftRecord()
        self.judge = Judge(settings, setup)

    def rows(self, engine: Engine, items: Sequence[Item]) -> list[Row]:
        """The samples, as the journal stores them."""
        problems = [self._pose(item) for item in items]
        before = engine.drafted()
        if self._checks_in_advance(engine):
            results = self._with_head_start(engine, problems)
        else:
            results = drive(engine, [self._decode(posed, self._drafting) for posed in problems])
        self.drafts += engine.drafted() - before
        return [
            self._grade(posed, answers, Cost(**asdict(cost))).dump()
            for posed, (answers, cost) in zip(problems, results, strict=True)
        ]

    def from_journal(self, item: Item, row: Row) -> Sample:
        """A row that an earlier release saved is graded again, so that one rule judges all."""
        saved = Sample.of(row)
        if saved.conditions.in_mix is not None:
            return saved
        posed = self._pose(item)
        written: Sequence[Attempt | Sample] = saved.attempts or [saved]
        texts = [(each.completion, each.failure == CUT_OFF) for each in written]
        tokens = int(saved.cost.completion_tokens or 0)
        return self._grade(posed, [Answer(text, cut, tokens) for text, cut in texts], saved.cost)

    # Posing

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

    # Decoding

    def _decode(self, posed: _Posed, drafting: bool = False) -> Search[list[Answer]]:
        settings = self.settings
        seed = stable_hash(settings.seed, posed.item.id, posed.prompt)
        if self.trace_format.tree_mode:
            return [(yield from self._in_tree_mode(posed))]
        if settings.method == "tot":
            return [(yield from self._by_tree_of_thoughts(posed, seed))]
        request = self._request(posed, posed.room.gold if drafting else ())
        seeds = (stable_hash(seed, n) for n in range(settings.answers_each))
        return (yield from sample(self.codec, [request._replace(seed=seed) for seed in seeds]))

    def _request(self, posed: _Posed, draft: Ids) -> Request:
        budget, temperature = posed.room.budget, self.settings.sampling_temperature
        return Request(posed.prompt, (), budget, self.codec.stop_ids, temperature, draft=draft)

    def _in_tree_mode(self, posed: _Posed) -> Search[Answer]:
        spell = partial(self.task.read_answer, direction=self.trace_format.search_direction)
        budgets = posed.room.budget, self.settings.block_tokens
        return decode_tree(self.codec, posed.prompt, self.task.state_style, spell, *budgets)

    def _by_tree_of_thoughts(self, posed: _Posed, seed: int) -> Search[Answer]:
        value = "likelihood" if self.setup.origin.from_scratch else "judge"
        tot = self.settings.tot.model_copy(update={"value": self.settings.tot.value or value})
        messages = self.task.prompt(posed.item.problem)
        return tree_of_thoughts(self._stepper, messages, posed.prompt, tot, posed.room.budget, seed)

    @cached_property
    def _stepper(self) -> Stepper:
        temperature, step_tokens = self.settings.sampling_temperature, self.settings.tot.step_tokens
        return Stepper(self.codec, self.task, self.trace_format, temperature, step_tokens)

    # Drafts

    @property
    def _drafting(self) -> bool:
        """Only a model that has learned the solver's traces can be expected to write one."""
        origin = self.setup.origin
        return self.settings.draft and origin.format is not None and not origin.proposed

    def _checks_in_advance(self, engine: Engine) -> bool:
        """An engine that packs follows the draft of a whole reply by itself, as it decodes."""
        greedy = self.settings.method == "single" and not self.settings.sampling_temperature
        return self._drafting and greedy and (self.trace_format.tree_mode or not engine.packs)

    def _with_head_start(
        self, engine: Engine, problems: Sequence[_Posed]
    ) -> list[tuple[list[Answer], Spent]]:
        head_start = HeadStart(engine)
        checking = head_start.check([self._expected_requests(posed) for posed in problems])
        self.drafts += head_start.record
        searches = [self._decode(posed) for posed in problems]
        results = drive(head_start, searches, head_start.ready)
        for (_, spent), seconds in zip(results, checking, strict=True):
            spent.seconds += seconds
        return results

    def _expected_requests(self, posed: _Posed) -> list[Request]:
        if self.trace_format.tree_mode:
            return tree_drafts(self.setup, posed.item.problem, posed.prompt, self.limits)
        return [self._request(posed, posed.room.gold)]

    # Grading

    def _grade(self, posed: _Posed, answers: list[Answer], cost: Cost) -> Sample:
        conditions = Conditions(budget=posed.room.budget, fits=posed.room.fits)
        return self.judge.sample(posed.item, answers, cost, conditions)
