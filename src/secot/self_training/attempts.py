"""A model answers validation problems, to be measured, and then new ones, to learn from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from secot.decoding.resumable import resumably
from secot.engines.base import Engine
from secot.evaluation.evaluator import Evaluator
from secot.evaluation.samples import Item
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Setup, refuse_unrepresentable
from secot.evaluation.statistics import rate
from secot.files import Row
from secot.records.evaluation import Attempt, Sample
from secot.records.rounds import Round, Sampling, SizeRate
from secot.self_training import frontier
from secot.self_training.problems import Problems
from secot.self_training.settings import RoundSettings


@dataclass
class Attempts:
    settings: RoundSettings
    setup: Setup
    engine: Engine
    problems: Problems
    validation: dict[int, list[Item]]
    """By size."""
    work: Path
    """The folder for what a killed round resumes from."""

    def measure(self, model_hashes: list[str]) -> Round:
        """Greedy answers to validation problems, from the smallest size up."""
        origin, sizes = self.setup.origin, list(self.validation)
        known_up_to = max((high for _, high in (origin.training_range or {}).values()), default=0)
        measured: list[SizeRate] = []
        mistakes = Counter[str]()
        while batch := frontier.sizes_to_measure_next(
            sizes, measured, known_up_to, self.settings.in_reach
        ):
            items = [item for size in batch for item in self.validation[size]]
            label = f"measure to size {batch[-1]}" if self.problems.axes else "measure"
            samples = {s.id: s for s in self._answer(self.settings.greedy(), items, label)}
            for size in batch:
                verdicts = [samples[item.id].correct for item in self.validation[size]]
                measured.append(SizeRate(size=size, success=rate(sum(verdicts), len(verdicts))))
            failed = (sample for sample in samples.values() if not sample.correct)
            mistakes.update(s.mistake.kind if s.mistake else str(s.failure) for s in failed)
        return Round(
            number=origin.round,
            model_hashes=model_hashes,
            training_range=origin.training_range,
            validation=measured,
            score=frontier.score(sizes, measured),
            mistakes=dict(mistakes.most_common()),
        )

    def sample(self, sizes: Sequence[int], seed: int) -> tuple[list[Row], Sampling]:
        """Each problem's first accepted sample, so that an easy problem weighs no more."""
        items: list[Item] = []
        for done, size in enumerate(sizes):  # What a small size cannot fill goes to the larger.
            share = (self.settings.count - len(items)) // (len(sizes) - done)
            items += self.problems.of_size(size, "train", share, seed)
        setup = self.setup  # A worked example's solution stands in every prompt.
        items = [i for i in items if setup.task.prompt(i.problem)[-1] not in setup.examples]
        answering = self.settings.sampling(self.setup.trace_format.tree_mode, seed)
        samples = self._answer(answering, items, "sample")
        accepted = []
        for sample in samples:
            written: Sequence[Attempt | Sample] = sample.attempts or [sample]
            if right := [each for each in written if each.correct]:
                name = f"round-{self.setup.origin.round + 1}-{sample.id}"
                row = {"id": name, "problem": sample.problem, "completion": right[0].completion}
                accepted.append(row)
        return accepted, Sampling(
            sizes=list(sizes),
            problems=len(items),
            samples=len(items) * answering.answers_each,
            tokens=sum(int(sample.cost.completion_tokens or 0) for sample in samples),
            accepted=len(accepted),
            replayed=0,
        )

    def _answer(self, answering: EvalSettings, items: Sequence[Item], label: str) -> list[Sample]:
        setup = self.setup
        refuse_unrepresentable(items, setup.task, setup.codec, setup.checkpoint)
        evaluator = Evaluator(answering, setup, self.engine.context)
        journal = self.work / f"{label.replace(' ', '-')}.jsonl"
        saving = journal, answering.chunk, answering.save_minutes
        return list(map(Sample.of, resumably(self.engine, items, evaluator.rows, *saving, label)))
