"""One answer, graded and audited: a row of `samples.jsonl`."""

from typing import Any, NamedTuple

from secot.records.evaluation import Attempt, Conditions, Cost, Sample
from secot.tasks import grade
from secot.tasks.base import Task, Verdict
from secot.traces.audit import audit, guess_format
from secot.traces.format import BACKTRACK, DEAD, TERMINAL, TraceFormat
from secot.traces.parser import parse_trace, plain_steps

NO_GOAL = "no goal found"


class Item(NamedTuple):
    id: str
    split: str
    problem: Any
    in_mix: bool | None = True
    """False for a problem that was drawn from the split of the largest problems."""


class Grader(NamedTuple):
    task: Task[Any]
    trace_format: TraceFormat | None
    """None if the format must be told from the text."""
    proposed: bool = False

    def sample(
        self, item: Item, completion: str, cut_off: bool, cost: Cost, conditions: Conditions
    ) -> Sample:
        task, problem = self.task, item.problem
        trace_format = self.trace_format or guess_format(task, problem, completion)
        verdict = self._verdict(problem, completion, cut_off, trace_format.tree_mode)
        answer = "" if cut_off else task.find_answer(completion) or ""
        return Sample(
            id=item.id,
            split=item.split,
            problem=task.dump(problem),
            completion=completion,
            correct=verdict.failure is None,
            failure=verdict.failure,
            detail=verdict.detail,
            scores=dict(task.other_scores(problem, answer, self._actions(completion))),
            mistake=audit(task, problem, completion, verdict, trace_format, self.proposed),
            features=dict(task.features(problem)),
            cost=cost,
            conditions=conditions,
        )

    def attempt(self, problem: Any, completion: str, cut_off: bool) -> Attempt:
        failure = grade(self.task, problem, completion, cut_off).failure
        return Attempt(completion=completion, correct=failure is None, failure=failure)

    @property
    def _tree_mode(self) -> bool:
        return self.trace_format is not None and self.trace_format.tree_mode

    def _verdict(self, problem: Any, completion: str, cut_off: bool, tree_mode: bool) -> Verdict:
        verdict = grade(self.task, problem, completion, cut_off)
        if verdict.failure and tree_mode and not cut_off and TERMINAL not in completion:
            return Verdict(NO_GOAL, "the frontier ran empty before any branch reached the goal")
        return verdict

    def _actions(self, completion: str) -> list[str]:
        """Those that the trace keeps: no dead end, and nothing that it only retraces."""
        written = parse_trace(completion, self._tree_mode) or plain_steps(completion)
        steps = [step for step in written if step.heading != BACKTRACK]
        return [line.action for step in steps for line in step.lines if line.marker != DEAD]
