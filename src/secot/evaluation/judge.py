"""From a model's answers to one problem to its sample: choose one by the method, and grade it."""

from collections import Counter
from collections.abc import Sequence

from secot.decoding.greedy import Answer
from secot.evaluation.samples import Grader, Item
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Questions
from secot.models.provenance import training_keys
from secot.records.evaluation import Conditions, Cost, Sample
from secot.tasks import content_key
from secot.tasks.base import UNPARSABLE


class Judge:
    def __init__(self, settings: EvalSettings, asked: Questions) -> None:
        self.method, self.task = settings.method, asked.task
        self.trained_on = training_keys(settings.model) if asked.checkpoint else None
        written = asked.origin.format
        if settings.method == "tot" or (written and asked.shots):
            written = asked.trace_format
        self.grader = Grader(self.task, written, asked.origin.proposed)

    def sample(
        self, item: Item, answers: Sequence[Answer], cost: Cost, conditions: Conditions
    ) -> Sample:
        chosen = self.majority(item, answers) if self.method == "self-consistency" else answers[0]
        conditions = conditions.but(in_mix=item.in_mix)
        if self.trained_on is not None:
            seen = content_key(self.task, item.problem) in self.trained_on
            conditions = conditions.but(seen_in_training=seen)
        graded = self.grader.sample(item, chosen.text, chosen.cut_off, cost, conditions)
        if self.method in ("self-consistency", "pass@k"):
            return graded.but(
                attempts=[self.grader.attempt(item.problem, a.text, a.cut_off) for a in answers]
            )
        return graded

    def majority(self, item: Item, answers: Sequence[Answer]) -> Answer:
        """An answer that is cut off or unreadable has no vote."""
        ballots = []
        for answer in answers:
            text = None if answer.cut_off else self.task.find_answer(answer.text)
            if text and self.task.check(item.problem, text).failure != UNPARSABLE:
                ballots.append((answer, self.task.ballot(item.problem, text)))
        votes = Counter(vote for _, vote in ballots)
        return max(ballots, key=lambda ballot: votes[ballot[1]])[0] if ballots else answers[0]
