"""A mistake, and what every reader of the audit needs: written lines held against true branches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from secot.search.tree import Branch, Expansion, Space
from secot.tasks.base import Task
from secot.traces.format import DEAD, STEP_END, TERMINAL, TraceFormat
from secot.traces.parser import Line, TraceStep
from secot.traces.writer import marker_of, shows_state


@dataclass(frozen=True)
class Mistake:
    step: int | None
    """Counted from 1: a step of the trace, a tree-mode block, or a move of a direct answer."""
    kind: str
    detail: str
    start: int
    """The wrong text's place in the completion."""
    end: int
    state: str | None = None
    """The state that the model wrote or expanded there, or the one that it left out."""
    due: str | None = None
    """The state that should have come at that place."""


@dataclass
class Auditor:
    """One problem and format, and what is known of the completion before it is read."""

    task: Task[Any]
    problem: Any
    trace_format: TraceFormat
    proposed: bool
    failed: bool
    cut_off: bool
    """The budget ran out inside the steps, so what is missing at their end is no mistake."""

    @cached_property
    def space(self) -> Space | None:
        return self.task.space(self.problem, self.trace_format.search_direction)

    @cached_property
    def shows_state(self) -> bool:
        return shows_state(self.task, self.trace_format)

    @property
    def noun(self) -> str:
        return self.task.state_noun

    # One line

    def same(self, line: Line, branch: Branch) -> bool:
        """Whether a line spells this branch, whatever its marker."""
        if line.action != branch.action and (
            self.task.meaning(line.action) != self.task.meaning(branch.action)
        ):
            return False
        if not self.shows_state or line.state == branch.state:
            return True
        return self.task.state_distance(line.state or "", branch.state) == 0

    def text(self, item: Line | Branch) -> str:
        return f"{item.action} {item.state}" if self.shows_state and item.state else item.action

    def state_of(self, line: Line) -> str | None:
        return line.action if self.task.state_style == "action" else line.state

    def false_by_itself(self, number: int, line: Line) -> Iterator[Mistake]:
        """As wrong arithmetic is. A line that the model itself flags as dead may be false."""
        verdict = self.task.step_mistake(line.action)
        if verdict.failure and line.marker != DEAD:
            yield Mistake(number, verdict.failure, verdict.detail, line.start, line.end)

    def wrong_marker(self, number: int, line: Line, branch: Branch) -> Iterator[Mistake]:
        """For a line that spells `branch`."""
        marker = marker_of(branch, self.trace_format)
        if line.marker == marker or (line.marker == DEAD and branch.status == "dead"):
            return
        if line.marker == STEP_END:
            kind = "missing marker"
        elif TERMINAL in (line.marker, marker):
            kind = "missed goal" if marker == TERMINAL else "false goal"
        elif marker != DEAD:
            kind = "false dead end"
        else:
            kind = (
                f"missed {branch.reason}" if branch.status == "dead" else f"revisited {self.noun}"
            )
        detail = f"{self.text(line)} ends in {line.marker}, expected {marker}"
        yield Mistake(number, kind, detail, line.start, line.end, branch.state)

    # The lines that expand one state

    def fit(self, lines: Sequence[Line], branches: Sequence[Branch], torn: bool = False) -> float:
        """The share of `branches` that the first lines spell. `torn` lines were cut off."""
        expected = min(len(lines), len(branches)) if torn else len(branches)
        return sum(map(self.same, lines, branches)) / expected if expected else 0

    def expanded_instead(
        self, space: Space, lines: Sequence[Line], torn: bool, due_fit: float, known: Iterable[str]
    ) -> Expansion | None:
        """The state whose branches the lines are, if they fit it better than the due one.

        A trace does not say which state it expands, so we try the `known` states. Where moves can
        be undone, a state that nobody listed is found among the branches of those written.
        """
        written = filter(None, map(self.state_of, lines[:_LINES_TRACED_BACK]))
        nearby = [branch.state for state in written for branch in space.moves(state)]
        best, best_fit = None, max(due_fit, 0.5)
        for state in dict.fromkeys([*known, *nearby]):
            branches = space.moves(state)
            if (fit := self.fit(lines, branches, torn)) > best_fit:
                best, best_fit = Expansion(state, branches), fit
        return best

    def wrong_branches(
        self,
        number: int,
        step: TraceStep,
        lines: Sequence[Line],
        branches: Sequence[Branch],
        following: Sequence[Branch] = (),
    ) -> Iterator[Mistake]:
        """`lines` should begin with `branches`, after which the step goes on with `following`."""
        for index, (line, branch) in enumerate(zip(lines, branches, strict=False)):
            if self.same(line, branch):
                yield from self.wrong_marker(number, line, branch)
                continue
            yield from self.false_by_itself(number, line)
            later_lines = lines[index + 1 : len(branches) + 1]
            belongs_later = any(self.same(line, other) for other in branches[index + 1 :])
            starts_next = bool(following) and self.same(line, following[0])
            state = self.state_of(line)
            if belongs_later and any(self.same(other, branch) for other in later_lines):
                kind = "branches out of order"
            elif belongs_later or starts_next:
                kind, state = "missing branch", branch.state
            elif later_lines and self.same(later_lines[0], branch):
                kind = "extra branch"
            else:
                kind = f"wrong next {self.noun}"
            detail = f"wrote {self.text(line)}, expected {self.text(branch)}"
            yield Mistake(number, kind, detail, line.start, line.end, state, branch.state)
        if len(lines) < len(branches) and (step.closed or not self.cut_off):
            branch = branches[len(lines)]
            detail = f"the step ends without {self.text(branch)}"
            place = end_of(step)
            yield Mistake(number, "missing branch", detail, *place, branch.state, branch.state)

    def extra_branch(self, number: int, line: Line) -> Mistake:
        detail = f"wrote {self.text(line)}, where the step should end"
        return Mistake(number, "extra branch", detail, line.start, line.end, self.state_of(line))

    # The end of a search

    def stopped_early(self, number: int, last: TraceStep, due: str | None) -> Iterator[Mistake]:
        if not self.cut_off:
            detail = "the trace ends before it reaches the goal"
            yield Mistake(number, "stopped early", detail, *end_of(last), due, due)


_LINES_TRACED_BACK = 4


def end_of(step: TraceStep) -> tuple[int, int]:
    """The place of something that a step lacks: its last line and its closing marker."""
    return step.lines[-1].start if step.lines else step.start, step.end


def past_the_goal(number: int, start: int, end: int) -> Mistake:
    return Mistake(number, "missed goal", "the search goes on after the goal", start, end)
