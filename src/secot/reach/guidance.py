"""Guidance: the first steps of the oracle's solution, in the format that the model writes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple

from secot.decoding.greedy import answer_of
from secot.models.codec import Codec, Ids
from secot.search.tree import Branch, SearchTree
from secot.tasks import grade
from secot.tasks.base import Message, Task
from secot.traces.format import BACKTRACK, DEAD, THINK, TraceFormat
from secot.traces.parser import parse_trace, plain_steps, state_after
from secot.traces.writer import gold_tree, shows_state, write_steps

Place = Literal["prompt", "reply"]
"""A labelled partial solution in the prompt, as in POPE, or the start of the model's own reply."""

_LABEL = "\n\nPartial solution:\n{}\n\nContinue from there, or start afresh, and give the answer."


class Visit(NamedTuple):
    step: int
    """The moves that lead there."""
    end: int
    """Where its line ends in the text."""
    state: str


class Guide:
    def __init__(
        self,
        task: Task[Any],
        problem: Any,
        trace_format: TraceFormat,
        codec: Codec,
        examples: Sequence[Message] = (),
    ) -> None:
        self.task, self.problem, self.codec, self.examples = task, problem, codec, examples
        self.space = task.space(problem, trace_format.search_direction)
        # Where a search cannot be written without a model, the gold chain stands in for it.
        usable = trace_format.trace == "cot" or (
            trace_format.trace == "se-cot" and self.space is not None
        )
        self.trace_format = trace_format if usable else TraceFormat(trace="cot").resolve(task)

    @cached_property
    def tree(self) -> SearchTree:
        return gold_tree(self.task, self.problem, self.trace_format)

    @cached_property
    def steps(self) -> list[str]:
        """All but the last, which would give the answer away."""
        return self.written(self.tree)[: max(1, len(self.tree.path) - 1)]

    def written(self, tree: SearchTree) -> list[str]:
        """A step for each state on the path. Depth first, it holds the detours on the way there."""
        steps = write_steps(self.task, tree, self.trace_format)
        if not self.trace_format.depth_first:
            return steps
        parents = {tree.root, *(branch.state for branch in tree.path)}
        ends = [n for n, [(state, _)] in enumerate(tree.steps, 1) if state in parents]
        return ["\n".join(steps[a:b]) for a, b in pairwise([0, *ends])]

    def text(self, count: int) -> str:
        return self.as_reply(self.steps[:count])

    def as_reply(self, steps: Sequence[str]) -> str:
        return self.codec.chat.reply(THINK + "\n".join(steps)) if steps else ""

    @cached_property
    def prompt(self) -> Ids:
        return self.codec.prompt_ids([*self.examples, *self.task.prompt(self.problem)])

    def start(self, count: int, place: Place) -> tuple[Ids, str]:
        """The prompt, and the text that the reply begins with, under `count` steps of guidance."""
        if place == "reply" or not count:
            return self.prompt, self.text(count)
        *earlier, last = self.task.prompt(self.problem)
        last = {**last, "content": last["content"] + _LABEL.format("\n".join(self.steps[:count]))}
        return self.codec.prompt_ids([*self.examples, *earlier, last]), ""

    def solves(self, begun: str, ids: Ids) -> bool:
        text, cut_off, _ = answer_of(self.codec, ids, before=begun)
        return grade(self.task, self.problem, text, cut_off).failure is None

    def visits(self, text: str) -> Iterator[Visit]:
        """The states that a text arrives at. Where there are rules, only by legal moves."""
        if self.space is None:
            for number, step in enumerate(plain_steps(text), 1):
                [line] = step.lines
                if line.marker != DEAD and not self.task.step_mistake(line.action).failure:
                    yield Visit(number, line.end, state_after(line, "", self.task.state_style))
            return
        frontier, seen = {self.space.root: 0}, {self.space.root}
        for step in parse_trace(text):
            if step.heading == BACKTRACK:
                return
            legal = [(b, depth + 1) for s, depth in frontier.items() for b in self.space.moves(s)]
            # A depth-first search can go on from any state that it has met.
            frontier = frontier if self.trace_format.depth_first else {}
            for line, (branch, depth) in product(step.lines, legal):
                if branch.status != "dead" and self._is(line, branch):
                    frontier.setdefault(branch.state, depth)
                    if branch.state not in seen:
                        seen.add(branch.state)
                        yield Visit(depth, line.end, branch.state)

    def _is(self, line: Any, branch: Branch) -> bool:
        same = self.task.meaning(line.action) == self.task.meaning(branch.action)
        return same and (
            not shows_state(self.task, self.trace_format) or line.state == branch.state
        )

    def level(self, state: str, radius: float) -> int:
        """The furthest guided state that `state` matches; the endpoint counts within `radius`."""
        path = self.tree.path[: len(self.steps)]
        if self.task.state_distance(state, path[-1].state) <= radius:
            return len(path)
        matches = (n for n, b in enumerate(path, 1) if not self.task.state_distance(state, b.state))
        return max(matches, default=0)
