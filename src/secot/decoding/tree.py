"""Tree mode: each state is expanded by a call that sees the prompt and that state alone.

The decoder keeps the queue, drops states that it has seen, and spells the answer from the branch
that the model ends in [SEP4]. It is never given the problem. The root, each state's successors,
the dead ends and the goal are all the model's.
"""

from collections.abc import Callable, Sequence

from secot.decoding.driver import Search
from secot.decoding.greedy import Answer
from secot.engines.base import Request
from secot.models.codec import Codec, Ids
from secot.tasks.base import StateStyle
from secot.traces.format import END_THINK, LIVE, STEP_END, TERMINAL, THINK
from secot.traces.parser import parse_trace, state_after
from secot.traces.writer import answer_block, block_header


def block_request(codec: Codec, prompt: Ids, state: str | None, max_tokens: int) -> Request:
    """For the block that expands a state. With no state, it is the block that names the root."""
    header = codec.chat.reply(THINK) if state is None else block_header(state)
    stop = (*codec.encode_short(STEP_END), *codec.stop_ids)
    return Request(prompt, codec.encode_short(header), max_tokens, stop)


def decode_tree(
    codec: Codec,
    prompt: Ids,
    style: StateStyle,
    spell_answer: Callable[[Sequence[str]], str],
    max_tokens: int,
    block_tokens: int,
) -> Search[Answer]:
    first = block_request(codec, prompt, None, min(block_tokens, max_tokens))
    [ids], stop = (yield [first]), first.stop
    root = codec.decode(ids).removesuffix(STEP_END)
    blocks, spent = [root + STEP_END], len(ids)
    block_cut_off = not ids or ids[-1] not in stop
    paths: dict[str, tuple[str, ...]] = {root: ()}
    frontier, solution = [root], None
    while frontier and not solution and spent < max_tokens:
        room = min(block_tokens, max_tokens - spent)
        affordable = (max_tokens - spent) // room
        states, frontier = frontier[:affordable], frontier[affordable:]
        bodies = yield [block_request(codec, prompt, state, room) for state in states]
        for state, ids in zip(states, bodies, strict=True):
            spent += max(len(ids), 1)
            block_cut_off |= not ids or ids[-1] not in stop
            blocks.append(block_header(state) + codec.decode(ids).removesuffix(STEP_END) + STEP_END)
            for step in parse_trace("\n" + blocks[-1], tree_mode=True):
                for line in step.lines:
                    following = state_after(line, state, style)
                    if line.marker == TERMINAL:
                        solution = solution or (*paths[state], line.action)
                    elif line.marker == LIVE and following not in paths:
                        paths[following] = (*paths[state], line.action)
                        frontier.append(following)
            if solution:
                break
    if not solution and (spent >= max_tokens or block_cut_off):
        return Answer(THINK + "\n".join(blocks), True, spent)
    answer = answer_block(spell_answer(solution) if solution else "")
    return Answer(THINK + "\n".join(blocks) + END_THINK + answer, False, spent)
