"""A CoT or a narrowed search. It has many right forms, so a line need only follow from the step
before.

The steps are followed until one breaks a rule or reaches the goal. A wrong turn breaks no rule and
shows only later, so it is looked for afterwards, among the steps that came before.
"""

from collections import defaultdict
from collections.abc import Iterator

from secot.search.tree import Space
from secot.traces.audit.backtrack import Edge, backtrack_mistakes
from secot.traces.audit.lines import Auditor, Mistake, past_the_goal
from secot.traces.audit.turns import way_on, wrong_turn
from secot.traces.format import BACKTRACK, DEAD, LIVE, TERMINAL
from secot.traces.parser import Line, TraceStep


def move_mistakes(auditor: Auditor, space: Space, steps: list[TraceStep]) -> Iterator[Mistake]:
    search = [step for step in steps if step.heading != BACKTRACK]
    walk = _Walk(auditor, space)
    broken_rule = next(walk.follow(search), None)
    if auditor.failed and not walk.has_solved():
        yield from walk.wrong_turn(search)
    if broken_rule:
        yield broken_rule
    done = len(walk.edges)
    if not walk.at_goal:
        yield from auditor.stopped_early(done + 1, (search or steps)[-1], walk.due())
    elif done < len(search) and not auditor.proposed:
        yield past_the_goal(done + 1, search[done].start, search[done].end)
    elif auditor.trace_format.backtrack and not auditor.proposed:
        yield from backtrack_mistakes(auditor, steps, walk.edges)


class _Walk:
    def __init__(self, auditor: Auditor, space: Space) -> None:
        self.auditor, self.space = auditor, space
        self.gold = auditor.task.gold(auditor.problem, auditor.trace_format.search_direction)
        self.edges: list[list[Edge]] = []
        """The legal moves that each step wrote."""
        self.frontiers = [[space.root]]
        """The live states at first, and after each step that is whole and short of the goal."""
        self.at_goal = False

    def follow(self, steps: list[TraceStep]) -> Iterator[Mistake]:
        for number, step in enumerate(steps, 1):
            legal = _LegalMoves(self.auditor, self.space, self.frontiers[-1])
            can_prune = legal.live > (self.auditor.trace_format.search_width or 0)
            claims_goal = any(line.marker == TERMINAL for line in step.lines)
            taken: dict[Edge, None] = {}
            for line in step.lines:
                matches = legal.spelt_by(line)
                if not self.auditor.proposed:
                    yield from self._broken_rule(number, line, matches, claims_goal, can_prune)
                taken |= dict.fromkeys(matches)
            self.edges.append(list(taken))
            self.at_goal = any(edge.branch.status == "goal" for edge in taken)
            if self.at_goal or (step is steps[-1] and not step.closed):
                return
            live = (edge.branch.state for edge in taken if edge.branch.status == "live")
            self.frontiers.append(list(dict.fromkeys(live)))

    def _broken_rule(
        self, number: int, line: Line, matches: list[Edge], claims_goal: bool, can_prune: bool
    ) -> Iterator[Mistake]:
        auditor, place = self.auditor, (line.start, line.end)
        if not matches:
            yield from auditor.false_by_itself(number, line)
            detail = f"{auditor.text(line)} does not follow from the step before"
            yield Mistake(
                number, "illegal move", detail, *place, auditor.state_of(line), self.due()
            )
        # Where states are hidden, one line can spell moves out of several states.
        branches = {edge.branch.status: edge.branch for edge in matches}
        branch = branches.get("goal") or branches.get("live") or branches["dead"]
        if branch.status == "dead" and not auditor.trace_format.searches:
            detail = f"{auditor.text(line)} is ruled out ({branch.reason})"
            kind = f"missed {branch.reason}"
            yield Mistake(number, kind, detail, *place, branch.state, self.due())
        # A narrowed search marks the states that it prunes as dead, so only some markers are sure.
        if (
            line.marker == TERMINAL
            or (branch.status == "goal" and not claims_goal)
            or (branch.status == "dead" and line.marker == LIVE)
            or (line.marker == DEAD and "dead" not in branches and not can_prune)
        ):
            yield from auditor.wrong_marker(number, line, branch)

    def due(self) -> str | None:
        return way_on(self.space, self.gold, self.frontiers[-1], len(self.frontiers) - 1)

    def has_solved(self) -> bool:
        """Whether a chain spells a right answer, as a detour does in a task that allows one."""
        if not self.at_goal or self.auditor.trace_format.searches:
            return False
        task, direction = self.auditor.task, self.auditor.trace_format.search_direction
        actions = [edges[0].branch.action for edges in self.edges if edges]
        return task.check(self.auditor.problem, task.read_answer(actions, direction)).correct

    def wrong_turn(self, steps: list[TraceStep]) -> Iterator[Mistake]:
        if turn := wrong_turn(self.space, self.gold, self.frontiers):
            step, state = steps[turn.step - 1], next(iter(self.frontiers[turn.step]), None)
            detail = f"no shortest solution goes on from this step; {turn.due} was due"
            yield Mistake(turn.step, "wrong turn", detail, step.start, step.end, state, turn.due)


class _LegalMoves:
    """The moves out of a frontier, indexed so that a wide step costs no more than its lines."""

    def __init__(self, auditor: Auditor, space: Space, states: list[str]) -> None:
        self.auditor = auditor
        self.by_action: dict[str, dict[str | None, list[Edge]]] = defaultdict(dict)
        self.live = 0
        for state in states:
            for branch in space.moves(state):
                self.live += branch.status == "live"
                by_state = self.by_action[auditor.task.meaning(branch.action)]
                shown = branch.state if auditor.shows_state else None
                by_state.setdefault(shown, []).append(Edge(state, branch))

    def spelt_by(self, line: Line) -> list[Edge]:
        by_state = self.by_action[self.auditor.task.meaning(line.action)]
        if exact := by_state.get(line.state):
            return exact
        edges = (edge for each in by_state.values() for edge in each)
        return [edge for edge in edges if self.auditor.same(line, edge.branch)]
