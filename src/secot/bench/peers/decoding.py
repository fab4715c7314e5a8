"""Whole replies, tree mode and the probe. Every call takes all problems at once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from secot.bench.peers.backends import Ask, Backend, Chat, Sampling, Tokens

LINE = re.compile(r"([^\n\]]+)\n([^\n\]]+)\[SEP([124])\]")
"""An action, the state that it leads to, and a marker: 1 is live, 2 is dead and 4 is the goal."""
_BLOCK_END = "[SEP3]"


def replies(
    backend: Backend, chats: Sequence[Chat], max_tokens: int, temperature: float, samples: int
) -> list[list[str]]:
    asks = [Ask(prompt, max_tokens, samples) for prompt in backend.prompts(chats)]
    found = backend.generate(asks, Sampling(temperature))
    return [[backend.decode(reply.ids) for reply in group] for group in found]


@dataclass
class Tree:
    prompt: Tokens
    tokens_left: int
    blocks: list[str] = field(default_factory=list)
    frontier: list[str] = field(default_factory=list)
    paths: dict[str, list[str]] = field(default_factory=dict)
    solution: list[str] | None = None

    def expand(self, state: str, block: str) -> None:
        self.blocks.append(state + block)
        for action, following, marker in LINE.findall(block):
            following, path = following.strip(), [*self.paths[state], action.strip()]
            if marker == "4":
                self.solution = self.solution or path
            elif marker == "1" and following not in self.paths:
                self.paths[following] = path
                self.frontier.append(following)


def trees(
    backend: Backend, chats: Sequence[Chat], opening: str, max_tokens: int, block_tokens: int
) -> list[Tree]:
    """Breadth first. A round expands each tree's frontier, as far as its budget is sure to last."""
    sampling = Sampling(stop=backend.encode(_BLOCK_END))
    forest = [Tree(prompt, max_tokens) for prompt in backend.prompts(chats)]

    def written(asks: list[Ask], owners: Sequence[Tree]) -> list[str]:
        found = [reply.ids for [reply] in backend.generate(asks, sampling)]
        for tree, ids in zip(owners, found, strict=True):
            tree.tokens_left -= len(ids)
        return [backend.decode(ids).removesuffix(_BLOCK_END) for ids in found]

    asks = [Ask(tree.prompt + backend.encode(opening), block_tokens) for tree in forest]
    for tree, root in zip(forest, written(asks, forest), strict=True):
        tree.blocks, tree.frontier, tree.paths = [root + _BLOCK_END], [root], {root: []}
    while growing := [t for t in forest if t.frontier and not t.solution and t.tokens_left > 0]:
        due, asks = [], []
        for tree in growing:
            room = min(block_tokens, tree.tokens_left)
            count = tree.tokens_left // room
            for state in tree.frontier[:count]:
                due.append((tree, state))
                asks.append(Ask(tree.prompt + backend.encode(state.replace("\n", " ")), room))
            del tree.frontier[:count]
        for (tree, state), block in zip(due, written(asks, [t for t, _ in due]), strict=True):
            if not tree.solution:
                tree.expand(state, block + _BLOCK_END)
    return forest


def probe(
    backend: Backend,
    chats: Sequence[Chat],
    stages: Sequence[Sequence[str]],
    max_tokens: int,
    rollouts: int,
) -> tuple[list[float], list[list[list[Tokens]]]]:
    """Each problem's I_eff in nats, and the rollouts that go on from each stage of its guidance."""
    prompts = backend.prompts(chats)
    guidance = [[backend.encode(text) for text in texts] for texts in stages]
    problems = list(zip(prompts, guidance, strict=True))
    nats = [-logprob for logprob in backend.score([(p, begun[-1]) for p, begun in problems])]
    asks = [Ask(p + ids, max_tokens - len(ids), rollouts) for p, begun in problems for ids in begun]
    found = iter(backend.generate(asks, Sampling(temperature=1)))
    return nats, [[[reply.ids for reply in next(found)] for _ in begun] for begun in guidance]
