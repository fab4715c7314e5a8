"""The blocks that a perfect model would be asked for in tree mode, as drafts of a real one's."""

from collections.abc import Iterator
from typing import Any

from secot.decoding.tree import block_request
from secot.engines.base import Request
from secot.evaluation.room import Limits
from secot.evaluation.setup import Setup
from secot.models.codec import Ids
from secot.traces.format import STEP_END
from secot.traces.writer import write_lines


def tree_drafts(setup: Setup, problem: Any, prompt: Ids, limits: Limits) -> list[Request]:
    """As many as the budget allows, and none for a task that cannot list its moves."""
    requests, spent = [], 0
    for state, text in _solver_blocks(setup, problem):
        request = block_request(setup.codec, prompt, state, limits.block_tokens)
        body = setup.codec.encode_short(text)
        spent += len(body)
        if spent > limits.budget:
            break
        requests.append(request._replace(draft=request.prefill + body))
    return requests


def _solver_blocks(setup: Setup, problem: Any) -> Iterator[tuple[str | None, str]]:
    """The decoder expands the whole depth at which it finds the goal, as no trace does."""
    space = setup.task.space(problem, setup.trace_format.search_direction)
    if space is None:
        return
    yield None, space.root + STEP_END
    frontier, seen, solved = [space.root], {space.root}, False
    while frontier and not solved:
        states, frontier = frontier, []
        for state in states:
            branches = space.moves(state)
            yield state, "\n" + write_lines(setup.task, branches, setup.trace_format)
            for branch in branches:
                solved |= branch.status == "goal"
                if branch.status == "live" and branch.state not in seen:
                    seen.add(branch.state)
                    frontier.append(branch.state)
