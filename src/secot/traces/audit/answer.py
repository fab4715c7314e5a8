"""The mistake in a final answer. One that lists moves is replayed, to find the move at fault.

A crash is often only the last of several mistakes. The verdict tells of the crash. The mistake
tells of the first move that left every shortest solution, and its step, place, state and text are
all that move's.
"""

import re
from collections.abc import Sequence
from typing import Any

from secot.search.tree import Branch, Space
from secot.tasks.base import UNPARSABLE, Task, Verdict
from secot.traces.audit.lines import Mistake
from secot.traces.audit.turns import way_on, wrong_turn


def answer_mistake(task: Task[Any], problem: Any, completion: str, verdict: Verdict) -> Mistake:
    """For a `verdict` that is a failure."""
    failure = verdict.failure or ""
    whole = max(completion.rfind("<answer>"), 0), len(completion)
    answer, space = task.find_answer(completion), task.space(problem)
    moves = task.vote(answer).split() if answer and failure != UNPARSABLE else []
    path = _replay(task, space, moves) if space else []
    if not (answer and space and path):
        return Mistake(verdict.step, failure, verdict.detail, *whole, verdict.state)

    places = _places(completion, answer, moves) or [whole] * len(moves)
    states, gold = [space.root, *(branch.state for branch in path)], task.gold(problem)
    at_goal = next((n for n, branch in enumerate(path, 1) if branch.status == "goal"), None)
    frontiers = [[] if branch.status == "dead" else [branch.state] for branch in path]
    frontiers = [[space.root], *frontiers][:at_goal]

    def at_move(number: int, kind: str, remark: str, due: str | None) -> Mistake:
        move = f"move {number} ({moves[number - 1]})"
        detail = f"{move} leads from {states[number - 1]} to {states[number]}{remark}"
        detail += f"; {due} was due" if due else ""
        return Mistake(number, kind, detail, *places[number - 1], states[number], due)

    if turn := wrong_turn(space, gold, frontiers):
        if path[turn.step - 1].status == "dead":
            return at_move(turn.step, failure, "", turn.due)
        return at_move(turn.step, "wrong turn", ", off every shortest solution", turn.due)
    if at_goal is None:
        due = way_on(space, gold, frontiers[-1], len(path))
        detail = f"the moves end on {states[-1]}; {due} was due"
        return Mistake(len(path) + 1, "stopped early", detail, *places[-1], states[-1], due)
    if at_goal < len(path):
        return at_move(at_goal + 1, "missed goal", ", though the goal was reached", None)
    return Mistake(verdict.step, failure, verdict.detail, *whole, verdict.state)


def _replay(task: Task[Any], space: Space, moves: Sequence[str]) -> list[Branch]:
    """The branches up to the first dead one. There are none unless all the words are moves."""
    path: list[Branch] = []
    for move in moves:
        branches = space.moves(path[-1].state if path else space.root)
        branch = next((b for b in branches if task.meaning(b.action) == task.meaning(move)), None)
        if branch is None:
            return []
        path.append(branch)
        if branch.status == "dead":
            break
    return path


def _places(completion: str, answer: str, moves: Sequence[str]) -> list[tuple[int, int]]:
    """Where each move stands. There are none if the answer abbreviates, as in `up x3`."""
    start, known = completion.rfind(answer), set(moves)
    words = re.compile(r"\w+").finditer(completion, max(start, 0), start + len(answer))
    found = [word for word in words if word[0].lower() in known]
    spelt_out = start >= 0 and [word[0].lower() for word in found] == list(moves)
    return [word.span() for word in found] if spelt_out else []
