"""The `Backtrack` step must walk from the goal to the root, over branches that the search took."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from secot.search.tree import Branch, SearchTree
from secot.traces.audit.lines import Auditor, Mistake, end_of
from secot.traces.format import BACKTRACK
from secot.traces.parser import TraceStep


class Edge(NamedTuple):
    parent: str
    branch: Branch

    @property
    def retraced(self) -> Branch:
        """As a line of the backtrack has it: the action, and the state that it was taken in."""
        return Branch(self.branch.action, self.parent)


def edges_of(tree: SearchTree) -> list[list[Edge]]:
    parents = [tree.root, *(branch.state for branch in tree.path)]
    return [[Edge(parent, branch)] for parent, branch in zip(parents, tree.path, strict=False)]


def backtrack_mistakes(
    auditor: Auditor, steps: list[TraceStep], edges: Sequence[Sequence[Edge]]
) -> Iterator[Mistake]:
    """`edges` are those that the path may use, by depth. The last depth holds the goal."""
    headings = [step.heading for step in steps]
    number = headings.index(BACKTRACK) + 1 if BACKTRACK in headings else len(steps) + 1
    lines = steps[number - 1].lines if BACKTRACK in headings else []
    ends = {edge.branch.state for edge in edges[-1] if edge.branch.status == "goal"}
    for line, level in zip(lines, reversed(edges), strict=False):
        possible = [edge.retraced for edge in level if edge.branch.state in ends]
        ends = {branch.state for branch in possible if auditor.same(line, branch)}
        if not ends:
            detail = f"wrote {auditor.text(line)}, expected {auditor.text(possible[0])}"
            place = line.start, line.end
            yield Mistake(number, "wrong backtrack", detail, *place, line.state, possible[0].state)
    if len(lines) > len(edges) or (len(lines) < len(edges) and not auditor.cut_off):
        detail = f"it has {len(lines)} moves, expected {len(edges)}"
        yield Mistake(
            number, "wrong backtrack", detail, *end_of(steps[min(number, len(steps)) - 1])
        )
