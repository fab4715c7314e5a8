"""A completion of any format as the frames of a search, as the model wrote it.

A frame is one expansion, one move of a direct answer, the backtrack, or the answer. Nothing is
judged here, and damaged text never fails. The task's rules are asked only for what the text leaves
unsaid: which state a run of lines expands, and in an unmarked search which states are dead.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from secot.search.tree import Branch
from secot.tasks.base import Task
from secot.traces.audit import Mistake
from secot.traces.format import BACKTRACK, DEAD, TERMINAL, TraceFormat
from secot.traces.parser import Line, TraceStep, parse_trace, plain_steps, state_after
from secot.traces.writer import block_header, shows_state

Fate = Literal["live", "dead", "seen", "goal"]
_Key = tuple[str, str]


@dataclass
class Node:
    """A state that the trace lists, with the edge that leads to it."""

    state: str
    action: str = ""
    parent: int | None = None
    """Its place in `Replay.nodes`. None for the root, and for a state expanded but never listed."""
    fate: Fate = "live"
    listed: int = 0
    """The frame that lists it."""
    expanded: int | None = None
    """The first frame that expands it."""
    dropped: int | None = None
    """The frame at which a search has gone a depth further without expanding it."""


class Frame(NamedTuple):
    kind: Literal["expand", "backtrack", "answer"]
    step: int
    """Counted from 1, as in `Mistake.step`. Several expansions may share a step."""
    start: int
    """Where its text begins and ends in the completion."""
    end: int
    node: int | None = None
    """The node that it expands."""
    path: tuple[str, ...] = ()
    """The states that a backtrack or an answer passes."""


class Snapshot(NamedTuple):
    """The search after one frame."""

    expanded: str | None
    explored: list[str]
    dead_ends: list[str]
    frontier: list[str]
    path: list[str]
    """The way to the goal once it is found, and until then to the state being expanded."""


@dataclass
class Replay:
    nodes: list[Node] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    guessed: bool = False
    """Whether some edges are guesses: the text names no parent, and no rules could be asked."""

    def node_of(self, mistake: Mistake) -> int | None:
        """The state that a mistake names, or else the one branch or the state of its expansion."""
        ends = enumerate(frame.end for frame in self.frames)
        now = next((index for index, end in ends if end > mistake.start), len(self.frames))
        so_far = [place for place, node in enumerate(self.nodes) if node.listed <= now]
        if named := [place for place in so_far if self.nodes[place].state == mistake.state]:
            return min(named, key=lambda place: self.nodes[place].listed != now)
        if now == len(self.frames) or self.frames[now].kind != "expand":
            return None
        nodes = self.nodes
        listed = [p for p in so_far if nodes[p].listed == now and nodes[p].parent is not None]
        return listed[0] if len(listed) == 1 else self.frames[now].node

    def way_to(self, place: int | None) -> list[int]:
        """The nodes from the root to this one."""
        way = []
        while place is not None:
            way.append(place)
            place = self.nodes[place].parent
        return way[::-1]

    def lineage(self, place: int | None) -> list[str]:
        """The states on the way to a node."""
        return [self.nodes[each].state for each in self.way_to(place)]

    def after(self, index: int = -1) -> Snapshot:
        """The search after a frame; by default, as it ended."""
        if not self.frames:
            return Snapshot(None, [], [], [], [])
        index = range(len(self.frames))[index]
        frame = self.frames[index]
        nodes = [node for node in self.nodes if node.listed <= index]

        def by_now(event: int | None) -> bool:
            return event is not None and event <= index

        explored = [n.state for n in nodes if by_now(n.expanded)]
        waiting = [n for n in nodes if not by_now(n.expanded) and not by_now(n.dropped)]
        goal = next((place for place, node in enumerate(nodes) if node.fate == "goal"), frame.node)
        return Snapshot(
            None if frame.node is None else self.nodes[frame.node].state,
            list(dict.fromkeys(explored)),
            list(dict.fromkeys(n.state for n in waiting if n.fate == "dead")),
            list(dict.fromkeys(n.state for n in waiting if n.fate == "live")),
            list(frame.path) or self.lineage(goal),
        )


def replay(
    task: Task[Any] | None, problem: Any, completion: str, trace_format: TraceFormat
) -> Replay:
    """`trace_format` is resolved, or from `audit.guess_format`. The task may be unknown."""
    reader = _Reader(task, problem, trace_format)
    steps = []
    if trace_format.trace != "direct":
        steps = parse_trace(completion, trace_format.tree_mode)
    if trace_format.tree_mode and steps:
        reader.read_blocks(steps)
    else:
        plain = task is not None and reader.space is None and not steps
        reader.read_steps(plain_steps(completion.split("<answer>")[0]) if plain else steps)
    reader.read_answer(completion)
    return reader.replay


class _Reader:
    def __init__(self, task: Task[Any] | None, problem: Any, trace_format: TraceFormat) -> None:
        self.task, self.problem, self.trace_format = task, problem, trace_format
        self.space = task.space(problem, trace_format.search_direction) if task else None
        self.style = task.state_style if task else "shown"
        self.shows_state = shows_state(task, trace_format) if task else True
        self.replay = Replay()
        self.nodes, self.frames = self.replay.nodes, self.replay.frames
        self.place_of: dict[str, int] = {}
        self.moves: dict[int, Sequence[Branch]] = {}
        self.parents: dict[_Key, list[int]] = defaultdict(list)
        """For each line that the rules allow, the nodes that it can follow."""

    def _key(self, item: Line | Branch) -> _Key:
        action = self.task.meaning(item.action) if self.task else item.action
        return action, "".join((item.state or "").split()) if self.shows_state else ""

    def _add(self, node: Node) -> int:
        place = len(self.nodes)
        self.nodes.append(node)
        if self.place_of.setdefault(node.state, place) == place or node.fate == "live":
            self.place_of[node.state] = place
            self.moves[place] = self.space.moves(node.state) if self.space else ()
            for branch in self.moves[place]:
                self.parents[self._key(branch)].append(place)
        return place

    def _expand(self, place: int, lines: Sequence[Line], frame: Frame) -> None:
        now, parent = len(self.frames), self.nodes[place]
        self.frames.append(frame._replace(node=place))
        if parent.expanded is None:
            parent.expanded = now
        rules = {self._key(branch): branch for branch in self.moves.get(place, ())}
        for line in lines:
            branch = rules.get(self._key(line))
            state = branch.state if branch else state_after(line, parent.state, self.style)
            self._add(Node(state, line.action, place, self._fate(line, state, branch), now))

    def _fate(self, line: Line, state: str, branch: Branch | None) -> Fate:
        if line.marker == TERMINAL:
            return "goal"
        if not self.trace_format.searches:
            return "live"
        unmarked_dead = not self.trace_format.marked and branch and branch.status == "dead"
        known = self.nodes[self.place_of[state]] if state in self.place_of else None
        if known and known.fate != "dead":
            return "seen"
        return "dead" if line.marker == DEAD or unmarked_dead else "live"

    def read_blocks(self, steps: Sequence[TraceStep]) -> None:
        """Tree mode: the first block is the root, and each other names the state it expands."""
        headers = {steps[0].heading: self._add(Node(steps[0].heading))}
        for number, step in enumerate(steps[1:], 2):
            if step.heading not in headers:
                headers[step.heading] = self._add(Node(step.heading, listed=len(self.frames)))
            first = len(self.nodes)
            frame = Frame("expand", number, step.start, step.end)
            self._expand(headers[step.heading], step.lines, frame)
            for place, node in enumerate(self.nodes[first:], first):
                if node.fate == "live":
                    headers[block_header(node.state)] = place
                headers.setdefault(block_header(node.state), place)

    def read_steps(self, steps: Sequence[TraceStep]) -> None:
        if not steps:
            return
        frontier = [self._add(Node(self.space.root if self.space else ""))]
        for number, step in enumerate(steps, 1):
            if step.heading == BACKTRACK:
                self._backtrack(number, step)
                continue
            first, at = len(self.nodes), 0
            while at < len(step.lines):
                waiting = [place for place in frontier if self.nodes[place].expanded is None]
                place, count = self._parent(step.lines, at, waiting)
                lines = step.lines[at : at + count]
                start = lines[0].start if at else step.start
                at += count
                end = lines[-1].end if at < len(step.lines) else step.end
                self._expand(place, lines, Frame("expand", number, start, end))
            listed = [p for p in range(first, len(self.nodes)) if self.nodes[p].fate == "live"]
            left = [place for place in frontier if self.nodes[place].expanded is None]
            if self.trace_format.depth_first:
                frontier = listed[::-1] + left
            elif listed:
                frontier = listed
                for place in left if step.closed and number < len(steps) else ():
                    self.nodes[place].dropped = len(self.frames)

    def _parent(self, lines: Sequence[Line], at: int, waiting: Sequence[int]) -> tuple[int, int]:
        """The node that the lines from `at` expand, and how many of them do."""
        last = next((f.node for f in reversed(self.frames) if f.node is not None), 0)
        due = waiting[0] if waiting else last
        if not self.trace_format.searches:
            return len(self.nodes) - 1, 1
        if self.space is None:
            self.replay.guessed |= len(waiting) > 1
            actions = [line.action for line in lines[at:]]
            again = len(waiting) > 1 and actions[0] in actions[1:]
            return due, actions.index(actions[0], 1) if again else len(actions)
        known = [place for line in lines[at : at + 2] for place in self.parents[self._key(line)]]
        candidates = [*(place for place in waiting if place in known), due, *known]
        runs = {place: self._run(lines, at, self.moves.get(place, ())) for place in candidates}
        best = max(runs, key=lambda place: runs[place][0])
        fitting, count = runs[best]
        if fitting < min(2, len(lines) - at):
            # Where moves can be undone, a state that was never listed is next to its successors.
            for branch in self.space.moves(lines[at].state or ""):
                other, length = self._run(lines, at, self.space.moves(branch.state))
                if other > fitting + 1 and branch.state not in self.place_of:
                    return self._add(Node(branch.state, listed=len(self.frames))), length
        return best, max(count, 1)

    def _run(self, lines: Sequence[Line], at: int, moves: Sequence[Branch]) -> tuple[int, int]:
        """How many lines from `at` are these moves, and how many lines the expansion takes."""
        unwritten = [self._key(branch) for branch in moves]
        width = self.trace_format.search_width or len(moves)
        is_shuffled = len(moves) > width  # See `narrow_search`.
        fitting = count = 0
        for line in lines[at : at + width]:
            key = self._key(line)
            if key in unwritten:
                fitting, place = fitting + 1, unwritten.index(key)
                del unwritten[place if is_shuffled else 0 : place + 1]
            elif self.parents[key] or not unwritten:
                break
            count += 1
        return fitting, count

    def _backtrack(self, number: int, step: TraceStep) -> None:
        goal = next((p for p, node in enumerate(self.nodes) if node.fate == "goal"), None)
        path = self.replay.lineage(goal)
        if self.shows_state:
            path = [*(line.state or "" for line in reversed(step.lines)), *path[-1:]]
        self.frames.append(Frame("backtrack", number, step.start, step.end, None, tuple(path)))

    def read_answer(self, completion: str) -> None:
        """The answer as one frame; without a trace before it, also a frame for each move."""
        answer = self.task.find_answer(completion) if self.task else None
        at = completion.rfind(answer) if answer else -1
        walk = self._walk(answer or "", max(at, 0))
        if walk and not self.frames:
            place = self._add(Node(walk[0][0]))
            for number, (_, branch, span) in enumerate(walk, 1):
                self.nodes[place].expanded = len(self.frames)
                self.frames.append(Frame("expand", number, *span, place))
                fate = "live" if branch.status == "pruned" else branch.status
                place = self._add(Node(branch.state, branch.action, place, fate, number - 1))
        start = max(completion.rfind("<answer>"), -1 if "<answer>" in completion else at)
        if start >= 0:
            path = [state for state, _, _ in walk] + [branch.state for _, branch, _ in walk[-1:]]
            step = self.frames[-1].step + 1 if self.frames else 1
            self.frames.append(Frame("answer", step, start, len(completion), None, tuple(path)))

    def _walk(self, answer: str, at: int) -> list[tuple[str, Branch, tuple[int, int]]]:
        """Each word that names a move: the state before it, its branch, and its place."""
        space = self.task.space(self.problem, "forward") if self.task else None
        if self.task is None or space is None:
            return []
        walk, state = [], space.root
        moves = {self.task.meaning(branch.action): branch for branch in space.moves(state)}
        for word in re.finditer(r"\w+", answer):
            if branch := moves.get(self.task.meaning(word[0])):
                walk.append((state, branch, (at + word.start(), at + word.end())))
                if branch.status == "dead":
                    break
                state = branch.state
                moves = {self.task.meaning(branch.action): branch for branch in space.moves(state)}
        return walk
