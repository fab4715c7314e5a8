"""An exhaustive SE-CoT against the true search. It has one right form, so the two walk in step.

The trace never says which state it expands; it only lists that state's branches. Where the lines
are not those of the state that is due, we first ask whether they are the right branches of another
state. Only if they are nobody's is a single line to blame.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from secot.search.tree import Expansion, Space
from secot.traces.audit.backtrack import backtrack_mistakes, edges_of
from secot.traces.audit.frontier import History
from secot.traces.audit.lines import Auditor, Mistake, end_of, past_the_goal
from secot.traces.format import BACKTRACK
from secot.traces.parser import Line, TraceStep
from secot.traces.writer import gold_tree


def search_mistakes(auditor: Auditor, space: Space, steps: list[TraceStep]) -> Iterator[Mistake]:
    reader = _Reader(auditor, space, [step for step in steps if step.heading != BACKTRACK])
    written, true = reader.steps, reader.tree.steps
    for number in range(1, min(len(written), len(true)) + 1):
        yield from reader.read_step(number)
    if len(written) > len(true):
        yield past_the_goal(len(true) + 1, written[len(true)].start, written[len(true)].end)
    elif len(written) < len(true):
        last = written[-1] if written else steps[0]
        yield from auditor.stopped_early(len(written) + 1, last, true[len(written)][0].state)
    elif auditor.trace_format.backtrack:
        yield from backtrack_mistakes(auditor, steps, edges_of(reader.tree))


class _Reader:
    def __init__(self, auditor: Auditor, space: Space, steps: list[TraceStep]) -> None:
        self.auditor, self.space, self.steps = auditor, space, steps
        self.tree = gold_tree(auditor.task, auditor.problem, auditor.trace_format)
        self.history = History(auditor, self.tree.root)

    def read_step(self, number: int) -> Iterator[Mistake]:
        step, expansions = self.steps[number - 1], self.tree.steps[number - 1]
        at = 0
        for index, due in enumerate(expansions):
            lines = step.lines[at : at + len(due.branches)]
            if due.branches and self.auditor.fit(lines, due.branches) < 1:
                yield from self._departure(number, at, due, expansions[index + 1 :])
                return  # It was no mistake, so the trace was cut off here.
            yield from self.auditor.wrong_branches(number, step, lines, due.branches)
            self.history.add(due.state, due.branches)
            at += len(lines)
        if at < len(step.lines):
            yield self._surplus(number, step.lines[at:])

    def _departure(
        self, number: int, at: int, due: Expansion, waiting: Sequence[Expansion]
    ) -> Iterator[Mistake]:
        """From line `at` on, the step does not hold the branches of `due`."""
        auditor, step = self.auditor, self.steps[number - 1]
        rest, torn = step.lines[at:], self._is_torn(step)
        if not rest:
            if not torn:
                yield self._passed_over(number, due)
            return
        due_fit = auditor.fit(rest, due.branches, torn)
        if other := self._expanded_instead(rest, torn, due_fit, waiting):
            place = _span(rest, other)
            if self.history.is_waiting(other.state) and self._is_dropped(number, at, due):
                yield self.history.dropped(number, *place, due.state)
            yield self.history.wrong_state(number, *place, other.state, due.state)
        following = next((each.branches for each in waiting if each.branches), ())
        yield from auditor.wrong_branches(number, step, rest, due.branches, following)

    def _passed_over(self, number: int, due: Expansion) -> Mistake:
        """The step ends, and `due` has not had its turn."""
        step = self.steps[number - 1]
        if not self._is_expanded_later(number, len(step.lines), due):
            return self.history.dropped(number, *end_of(step), due.state)
        detail = f"{due.state} was due, and is put off to a later step"
        return Mistake(number, "frontier out of order", detail, *end_of(step), due.state, due.state)

    def _surplus(self, number: int, rest: Sequence[Line]) -> Mistake:
        """Every state of the step has been expanded, and lines remain."""
        other = self._expanded_instead(rest, self._is_torn(self.steps[number - 1]), 0, ())
        if other is None:
            return self.auditor.extra_branch(number, rest[0])
        if number == len(self.tree.steps):
            return past_the_goal(number, *_span(rest, other))
        return self.history.wrong_state(number, *_span(rest, other), other.state, None)

    def _expanded_instead(
        self, lines: Sequence[Line], torn: bool, due_fit: float, waiting: Sequence[Expansion]
    ) -> Expansion | None:
        """Of states with equal branches, the first is taken, so the likeliest come first."""
        in_tree = (b.state for step in self.tree.steps for each in step for b in each.branches)
        known = chain((each.state for each in waiting), reversed(self.history.listed), in_tree)
        return self.auditor.expanded_instead(self.space, lines, torn, due_fit, known)

    def _is_torn(self, step: TraceStep) -> bool:
        return self.auditor.cut_off and step is self.steps[-1] and not step.closed

    def _is_dropped(self, number: int, at: int, due: Expansion) -> bool:
        """A depth-first search may leave any state waiting for good, and a torn step may yet come
        to it."""
        if self.auditor.trace_format.depth_first or self._is_torn(self.steps[number - 1]):
            return False
        return not self._is_expanded_later(number, at, due)

    def _is_expanded_later(self, number: int, at: int, due: Expansion) -> bool:
        later = [line for step in self.steps[number - 1 :] for line in step.lines][at:]
        size = len(due.branches)
        return any(
            self.auditor.fit(later[index : index + size], due.branches) == 1
            for index, line in enumerate(later)
            if self.auditor.same(line, due.branches[0])
        )


def _span(lines: Sequence[Line], expansion: Expansion) -> tuple[int, int]:
    return lines[0].start, lines[: len(expansion.branches)][-1].end
