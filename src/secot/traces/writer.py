"""The one writer: a search tree becomes a direct answer, a CoT, an SE-CoT or tree-mode blocks.

    <think>
    Step 1
    up
    (7, 8)[SEP1]
    down
    (7, 6)[SEP2][SEP3]
    ...
    </think>
    <answer>
    up up right
    </answer>

The branch that reaches the goal ends in [SEP4], in every task.
"""

from collections.abc import Sequence
from typing import Any

from secot.errors import UserError
from secot.search.breadth_first import breadth_first, narrow_search, single_path
from secot.search.tree import Branch, SearchTree
from secot.tasks.base import Task
from secot.traces.format import (
    BACKTRACK,
    DEAD,
    END_THINK,
    LIVE,
    STEP_END,
    TERMINAL,
    THINK,
    TraceFormat,
)

NEEDS_PROPOSER = "this task cannot list its moves, so SE-CoT needs a model: add --proposer MODEL"


def gold_tree(task: Task[Any], problem: Any, trace_format: TraceFormat) -> SearchTree:
    """The tree that a perfect model would write in this format."""
    space = task.space(problem, trace_format.search_direction)
    if not trace_format.searches:
        return single_path(
            space.root if space else "", task.gold(problem, trace_format.search_direction)
        )
    if space is None:
        raise UserError(NEEDS_PROPOSER)
    if trace_format.search_width:
        gold = task.gold(problem, trace_format.search_direction)
        return narrow_search(
            space, gold, trace_format.search_width, every_branch=trace_format.tree_mode
        )
    tree = breadth_first(space, depth_first=trace_format.depth_first)
    if tree is None:
        raise UserError("the problem has no solution")
    return tree


def gold_completion(task: Task[Any], problem: Any, trace_format: TraceFormat) -> str:
    return write_trace(task, gold_tree(task, problem, trace_format), trace_format)


def write_trace(task: Task[Any], tree: SearchTree, trace_format: TraceFormat) -> str:
    answer = answer_block(
        task.read_answer([branch.action for branch in tree.path], trace_format.search_direction)
    )
    if trace_format.trace == "direct":
        return answer
    return THINK + "\n".join(write_steps(task, tree, trace_format)) + END_THINK + answer


def answer_block(answer: str) -> str:
    return f"<answer>\n{answer}\n</answer>"


def write_steps(task: Task[Any], tree: SearchTree, trace_format: TraceFormat) -> list[str]:
    if trace_format.tree_mode:
        return [tree.root + STEP_END] + [
            f"{block_header(state)}\n{write_lines(task, branches, trace_format)}"
            for step in tree.steps
            for state, branches in step
        ]
    steps = [
        f"Step {number}\n{write_lines(task, [b for e in step for b in e.branches], trace_format)}"
        for number, step in enumerate(tree.steps, 1)
    ]
    if trace_format.backtrack:
        steps.append(f"{BACKTRACK}\n{write_lines(task, retrace(tree), trace_format)}")
    return steps


def block_header(state: str) -> str:
    return state.replace("\n", " ")


def retrace(tree: SearchTree) -> list[Branch]:
    """The path from its far end: each action, with the state that it was taken in."""
    parents = [tree.root, *(branch.state for branch in tree.path)]
    return [
        Branch(branch.action, parents[index], "live" if index else "goal")
        for index, branch in reversed(list(enumerate(tree.path)))
    ]


def shows_state(task: Task[Any], trace_format: TraceFormat) -> bool:
    return task.state_style == "shown" or (task.state_style == "hidden" and trace_format.tree_mode)


def marker_of(branch: Branch, trace_format: TraceFormat) -> str:
    if branch.status == "goal":
        return TERMINAL
    # A block cannot know what other blocks saw, so in tree mode only the rules make a dead end.
    dead = branch.status == "dead" if trace_format.tree_mode else branch.status != "live"
    return DEAD if dead and trace_format.marked else LIVE


def write_lines(task: Task[Any], branches: Sequence[Branch], trace_format: TraceFormat) -> str:
    if shows_state(task, trace_format):
        lines = [f"{b.action}\n{b.state}{marker_of(b, trace_format)}" for b in branches]
    else:
        lines = [f"{b.action}{marker_of(b, trace_format)}" for b in branches]
    return "\n".join(lines) + STEP_END
