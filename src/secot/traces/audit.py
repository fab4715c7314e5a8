"""The audit: a model's trace read against the true search, up to its first wrong step.

An exhaustive SE-CoT has one right form and is compared line by line. A CoT or a narrowed search has
many, so each of its lines need only follow from the step before. The audit explains a verdict and
never changes it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from secot.search.breadth_first import breadth_first
from secot.search.tree import Branch, Expansion, Space
from secot.tasks.base import UNPARSABLE, Task, Verdict
from secot.traces.format import BACKTRACK, DEAD, STEP_END, TERMINAL, TraceFormat
from secot.traces.parser import Line, TraceStep, parse_trace, plain_steps
from secot.traces.writer import gold_completion, gold_tree, marker_of, retrace, shows_state


@dataclass(frozen=True)
class Mistake:
    step: int | None
    """Counted from 1: a depth, a tree-mode block, or a move of a direct answer."""
    kind: str
    detail: str
    start: int
    """The wrong text's place in the completion."""
    end: int
    state: str | None = None


def audit(
    task: Task[Any],
    problem: Any,
    completion: str,
    verdict: Verdict,
    trace_format: TraceFormat | None = None,
    proposed: bool = False,
) -> Mistake | None:
    """The first mistake. `proposed` says that the model learned from bootstrapped traces."""
    trace_format = trace_format or guess_format(task, problem, completion)
    steps = (
        parse_trace(completion, trace_format.tree_mode) if trace_format.trace != "direct" else []
    )
    reader = _Audit(task, problem, trace_format, verdict, "</think>" not in completion)
    read = steps or ([] if reader.space else plain_steps(completion))
    if read and (mistake := next(reader.mistakes(read, proposed), None)):
        return mistake
    if verdict.failure is None:
        return None
    if verdict.failure == "cut off":
        return Mistake(
            len(steps) or None, "cut off", verdict.detail, len(completion), len(completion)
        )
    place = max(completion.rfind("<answer>"), 0), len(completion)
    if steps and reader.space and verdict.failure != UNPARSABLE:
        detail = f"the trace is right, but the answer {verdict.failure}: {verdict.detail}"
        return Mistake(len(steps) + 1, "miscopied answer", detail, *place, verdict.state)
    return Mistake(verdict.step, verdict.failure, verdict.detail, *place, verdict.state)


def guess_format(task: Task[Any], problem: Any, completion: str) -> TraceFormat:
    """The format of text that comes without a record of one."""
    steps = parse_trace(completion)
    if not steps:
        return TraceFormat(trace="direct").resolve(task)
    tree_mode = not steps[0].heading and [line.marker for line in steps[0].lines] in (
        [],
        [STEP_END],
    )
    steps = parse_trace(completion, tree_mode)
    searching = [step for step in steps if step.heading != BACKTRACK]
    first = {(line.action, line.state) for step in steps[: 1 + tree_mode] for line in step.lines}

    def fit(direction: Any) -> int:
        space = task.space(problem, direction)
        return sum((b.action, b.state) in first for b in space.moves(space.root)) if space else 0

    branches = any(len(step.lines) > 1 for step in searching)
    trace_format = TraceFormat(
        trace="se-cot-tree" if tree_mode else "se-cot" if branches else "cot",
        direction=max(task.directions, key=fit),
        marked=tree_mode or (branches and DEAD in completion),
        backtrack=not tree_mode and len(searching) < len(steps),
    ).resolve(task)
    if (
        trace_format.trace != "se-cot"
        or trace_format.search_width
        or not task.space(problem, trace_format.search_direction)
    ):
        return trace_format

    def steps_alike(order: TraceFormat) -> int:
        gold = parse_trace(gold_completion(task, problem, order))
        return sum(
            [line[:2] for line in own.lines] == [line[:2] for line in due.lines]
            for own, due in zip(searching, gold, strict=False)
        )

    alike, other = steps_alike(trace_format), trace_format.model_copy(update={"depth_first": True})
    return other if alike < len(searching) and steps_alike(other) > alike else trace_format


class _Audit:
    """Each method yields mistakes in the order of the text; only the first is ever taken."""

    def __init__(
        self,
        task: Task[Any],
        problem: Any,
        trace_format: TraceFormat,
        verdict: Verdict,
        unfinished: bool,
    ) -> None:
        self.task, self.problem, self.trace_format = task, problem, trace_format
        self.failed = verdict.failure is not None
        self.cut_off = unfinished and verdict.failure == "cut off"
        self.space = task.space(problem, trace_format.search_direction)
        self.noun = task.state_noun
        self.shows_state = shows_state(task, trace_format)

    def mistakes(self, steps: list[TraceStep], proposed: bool) -> Iterator[Mistake]:
        if self.space is None:
            for number, step in enumerate(steps, 1):
                for line in step.lines:
                    yield from self._on_its_own(number, line)
        elif self.trace_format.tree_mode:
            yield from self._blocks(self.space, steps, proposed)
        elif self.trace_format.searches and not self.trace_format.search_width and not proposed:
            yield from self._against_search(self.space, steps)
        else:
            yield from self._legal_moves(self.space, steps, proposed)

    def _same(self, line: Line, branch: Branch) -> bool:
        if line.action != branch.action and (
            self.task.meaning(line.action) != self.task.meaning(branch.action)
        ):
            return False
        if not self.shows_state or line.state == branch.state:
            return True
        return self.task.state_distance(line.state or "", branch.state) == 0

    def _text(self, item: Line | Branch) -> str:
        return f"{item.action} {item.state}" if self.shows_state and item.state else item.action

    def _on_its_own(self, number: int, line: Line) -> Iterator[Mistake]:
        verdict = self.task.step_mistake(line.action)
        if verdict.failure and line.marker != DEAD:
            yield Mistake(number, verdict.failure, verdict.detail, line.start, line.end)

    def _expansion(
        self, number: int, step: TraceStep, lines: Sequence[Line], expansion: Expansion
    ) -> Iterator[Mistake]:
        """The lines that claim to expand one state, against its true branches."""
        for line, branch in zip(lines, expansion.branches, strict=False):
            place = line.start, line.end, branch.state
            if not self._same(line, branch):
                yield from self._on_its_own(number, line)
                skipped = any(self._same(line, other) for other in expansion.branches)
                detail = f"wrote {self._text(line)}, expected {self._text(branch)}"
                kind = "missing branch" if skipped else f"wrong next {self.noun}"
                yield Mistake(number, kind, detail, *place)
            elif line.marker != (marker := marker_of(branch, self.trace_format)):
                if TERMINAL in (line.marker, marker):
                    kind = "missed goal" if marker == TERMINAL else "false goal"
                else:
                    kind = self._wrongly_kept(branch) if marker == DEAD else "false dead end"
                detail = f"{self._text(line)} ends in {line.marker}, expected {marker}"
                yield Mistake(number, kind, detail, *place)
        if len(lines) < len(expansion.branches) and (step.closed or not self.cut_off):
            branch = expansion.branches[len(lines)]
            detail = f"expected {self._text(branch)}"
            yield Mistake(number, "missing branch", detail, step.start, step.end, branch.state)

    def _wrongly_kept(self, branch: Branch) -> str:
        return f"missed {branch.reason}" if branch.status == "dead" else f"revisited {self.noun}"

    def _blocks(self, space: Space, steps: list[TraceStep], proposed: bool) -> Iterator[Mistake]:
        root, *blocks = steps
        if root.heading != space.root:
            detail = f"the search starts at {root.heading}, expected {space.root}"
            yield Mistake(1, "wrong root", detail, root.start, root.end, space.root)
        for number, step in enumerate([] if proposed else blocks, 2):
            expansion = Expansion(step.heading, space.moves(step.heading))
            yield from self._expansion(number, step, step.lines, expansion)
            for line in step.lines[len(expansion.branches) :]:
                yield Mistake(number, "extra branch", self._text(line), line.start, line.end)

    def _against_search(self, space: Space, steps: list[TraceStep]) -> Iterator[Mistake]:
        tree = gold_tree(self.task, self.problem, self.trace_format)
        search = [step for step in steps if step.heading != BACKTRACK]
        listed: list[Branch] = []
        for number, (step, expansions) in enumerate(zip(search, tree.steps, strict=False), 1):
            at = 0
            for index, expansion in enumerate([*expansions, None]):
                lines = step.lines[at : at + len(expansion.branches) if expansion else None]
                if not lines and (expansion is None or (self.cut_off and not step.closed)):
                    break
                if expansion is None or self._fit(lines, expansion.branches) < 1:
                    yield from self._frontier(space, number, step, at, expansions[index:], listed)
                if expansion:
                    yield from self._expansion(number, step, lines, expansion)
                at += len(lines)
            listed = [branch for expansion in expansions for branch in expansion.branches]
        if len(search) > len(tree.steps):
            step = search[len(tree.steps)]
            detail = "the search goes on after the goal"
            yield Mistake(len(tree.steps) + 1, "missed goal", detail, step.start, step.end)
        elif len(search) < len(tree.steps):
            yield from self._stopped_early(steps, len(search), tree.steps[len(search)][0].state)
        elif self.trace_format.backtrack:
            yield from self._backtrack(steps, retrace(tree))

    def _fit(self, lines: Sequence[Line], branches: Sequence[Branch]) -> float:
        return sum(map(self._same, lines, branches)) / len(branches) if branches else 1

    def _frontier(
        self,
        space: Space,
        number: int,
        step: TraceStep,
        at: int,
        due: Sequence[Expansion],
        listed: Sequence[Branch],
    ) -> Iterator[Mistake]:
        """Name the state that the model expanded in place of the one that was due.

        An unmarked trace shows a missed wall only here, a step after the wall was listed.
        """
        rest = step.lines[at:]
        place = (rest[0].start, rest[0].end) if rest else (step.start, step.end)
        fits = {b.state: self._fit(rest, m) for b in listed if (m := space.moves(b.state))}
        taken = max(fits, key=fits.__getitem__, default="")
        own_fit = self._fit(rest, due[0].branches) if due else 0
        if fits.get(taken, 0) > max(own_fit, 0.5):
            if taken not in [expansion.state for expansion in due]:
                branch = next(b for b in listed if b.state == taken)
                detail = f"{taken} should not be expanded here"
                yield Mistake(number, self._wrongly_kept(branch), detail, *place, taken)
            if any(self._fit(rest[i:], due[0].branches) == 1 for i in range(len(rest))):
                detail = f"{taken} is expanded before {due[0].state}"
                yield Mistake(number, "frontier out of order", detail, *place, taken)
        elif not due:
            yield Mistake(number, "extra branch", self._text(rest[0]), *place, rest[0].state)
        elif rest:
            return
        detail = f"{due[0].state} is never expanded"
        yield Mistake(number, f"dropped frontier {self.noun}", detail, *place, due[0].state)

    def _stopped_early(
        self, steps: list[TraceStep], done: int, state: str | None
    ) -> Iterator[Mistake]:
        if not self.cut_off:
            last, detail = steps[max(done - 1, 0)], "the trace ends before it reaches the goal"
            yield Mistake(done + 1, "stopped early", detail, last.start, last.end, state)

    def _backtrack(self, steps: list[TraceStep], path: Sequence[Branch]) -> Iterator[Mistake]:
        step = next((step for step in steps if step.heading == BACKTRACK), None)
        number = steps.index(step) + 1 if step else len(steps) + 1
        lines = step.lines if step else []
        for line, branch in zip(lines, path, strict=False):
            if not self._same(line, branch):
                detail = f"wrote {self._text(line)}, expected {self._text(branch)}"
                yield Mistake(number, "wrong backtrack", detail, line.start, line.end, branch.state)
        if len(lines) > len(path) or (len(lines) < len(path) and not self.cut_off):
            detail = f"it has {len(lines)} moves, expected {len(path)}"
            yield Mistake(number, "wrong backtrack", detail, steps[-1].start, steps[-1].end)

    def _legal_moves(
        self, space: Space, steps: list[TraceStep], proposed: bool
    ) -> Iterator[Mistake]:
        gold = self.task.gold(self.problem, self.trace_format.search_direction)
        search = [step for step in steps if step.heading != BACKTRACK]
        states, taken = [space.root], list[Branch]()
        for number, step in enumerate(search, 1):
            legal = [branch for state in states for branch in space.moves(state)]
            found: list[Branch] = []
            for line in step.lines:
                matches = [branch for branch in legal if self._same(line, branch)]
                place = line.start, line.end, line.state
                if not matches and not proposed:
                    yield from self._on_its_own(number, line)
                    detail = f"{self._text(line)} does not follow from the step before"
                    yield Mistake(number, "illegal move", detail, *place)
                elif not self.trace_format.searches and matches[0].status == "dead":
                    yield Mistake(number, self._wrongly_kept(matches[0]), self._text(line), *place)
                found += matches
            if goal := next((branch for branch in found if branch.status == "goal"), None):
                if self.trace_format.backtrack and not self.trace_format.searches:
                    tree = gold_tree(self.task, self.problem, self.trace_format)
                    yield from self._backtrack(steps, retrace(tree._replace(path=[*taken, goal])))
                return
            states = list(dict.fromkeys(b.state for b in found if b.status == "live"))
            taken += found[:1]
            on_gold = number <= len(gold) and gold[number - 1].state in states
            if self.failed and step.closed and not on_gold:
                trees = (breadth_first(space, state) for state in states)
                if not any(tree and number + len(tree.path) <= len(gold) for tree in trees):
                    detail = "no shortest solution goes on from this step"
                    state = states[0] if states else None
                    yield Mistake(number, "wrong turn", detail, step.start, step.end, state)
        yield from self._stopped_early(steps, len(search), states[0] if states else None)
