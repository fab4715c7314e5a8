"""Tree mode: each block names the state that it expands, and must list that state's branches.

Our decoder writes the headings itself, so they can be wrong only in text from elsewhere.
"""

from collections import deque
from collections.abc import Iterator

from secot.search.tree import Branch, Space
from secot.traces.audit.frontier import History
from secot.traces.audit.lines import Auditor, Mistake
from secot.traces.format import DEAD, STEP_END, TERMINAL
from secot.traces.parser import TraceStep, state_after
from secot.traces.writer import block_header


def block_mistakes(auditor: Auditor, space: Space, steps: list[TraceStep]) -> Iterator[Mistake]:
    root, *blocks = steps
    if root.heading != _heading(space.root):
        detail = f"the search starts at {root.heading}, expected {space.root}"
        yield Mistake(1, "wrong root", detail, root.start, root.end, root.heading, space.root)
    if auditor.proposed:  # The model learned to list some branches, and not all.
        return
    history, queue = History(auditor, root.heading), deque([root.heading])
    found_goal = False
    for number, block in enumerate(blocks, 2):
        state = space.root if block.heading == root.heading else block.heading
        yield from _wrong_heading(history, steps, number, queue.popleft() if queue else None)
        yield from _wrong_body(auditor, space, history, number, block, state)
        branches = _as_written(auditor, block)
        live = dict.fromkeys(branch.state for branch in branches if branch.status == "live")
        queue += (state for state in live if state not in history.listed)
        history.add(block.heading, branches)
        found_goal |= any(line.marker == TERMINAL for line in block.lines)
    if not found_goal:
        yield from auditor.stopped_early(len(steps) + 1, steps[-1], queue[0] if queue else None)


def _heading(state: str) -> str:
    return block_header(state).strip()


def _as_written(auditor: Auditor, block: TraceStep) -> list[Branch]:
    """The block's branches in the model's own spelling, which the headings repeat."""
    return [
        Branch(
            line.action,
            _heading(state_after(line, block.heading, auditor.task.state_style)),
            "dead" if line.marker == DEAD else "live",
        )
        for line in block.lines
    ]


def _wrong_heading(
    history: History, steps: list[TraceStep], number: int, due: str | None
) -> Iterator[Mistake]:
    block = steps[number - 1]
    place = block.start, block.start + len(block.heading) if block.heading else block.end
    if history.auditor.trace_format.search_width:
        # A narrowed search keeps any states it likes, so none is due.
        branch = history.listed.get(block.heading)
        if branch is None or branch.status == "dead":
            yield history.wrong_state(number, *place, block.heading, None)
    elif block.heading != due:
        is_dropped = all(later.heading != due for later in steps[number:])
        if due is not None and is_dropped and history.is_waiting(block.heading):
            yield history.dropped(number, *place, due)
        yield history.wrong_state(number, *place, block.heading, due)


def _wrong_body(
    auditor: Auditor, space: Space, history: History, number: int, block: TraceStep, state: str
) -> Iterator[Mistake]:
    lines, branches = block.lines, space.moves(state)
    # The decoder closes a block that ran out of tokens, so its last line has no marker.
    torn = auditor.cut_off and bool(lines) and lines[-1].marker == STEP_END
    whole = lines[:-1] if torn else lines
    due_fit = auditor.fit(whole, branches, torn)
    if whole and due_fit < 1:
        other = auditor.expanded_instead(space, whole, torn, due_fit, history.listed)
        if other:
            detail = f"it lists the branches of {other.state}, where {state or 'the root'} was due"
            place = whole[0].start, whole[-1].end
            kind = f"wrong {auditor.noun} expanded"
            yield Mistake(number, kind, detail, *place, other.state, state)
    yield from auditor.wrong_branches(
        number, block, whole, branches[: len(whole) if torn else None]
    )
    for line in whole[len(branches) :]:
        yield auditor.extra_branch(number, line)
    if torn:
        detail = "the block's token budget ran out"
        yield Mistake(number, "cut off", detail, lines[-1].start, lines[-1].end, state)
