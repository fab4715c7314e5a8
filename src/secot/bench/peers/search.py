"""Tree of Thoughts, and Algorithm 2 of the SES paper, for a model that writes Gridworld's CoT.

All problems advance together, a depth at a time. A depth's proposals are one call, and so are its
judgements. A proposal's likelihood comes with its sampling, and is not scored again.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from secot.bench.peers.backends import Ask, Backend, Chat, Sampling, Tokens
from secot.bench.peers.decoding import LINE

_VALUES = {"sure": 20, "likely": 1, "impossible": 0.001}
_CAN_SOLVE = "Can these steps lead to a correct solution? Reply with sure, likely or impossible."
_IS_USEFUL = "Is the last step useful for solving the problem? Reply with Yes or No."
_LIVE, _DEAD, _GOAL = "1", "2", "4"


class Step(NamedTuple):
    action: str
    state: str
    marker: str

    def __str__(self) -> str:
        return f"{self.action}\n{self.state}[SEP{self.marker}]"


Path = tuple[Step, ...]
Node = tuple[int, Path]
"""A problem's number, and a path in it."""


class Proposals(NamedTuple):
    counts: Counter[Step]
    logprobs: dict[Step, float]


@dataclass
class Searcher:
    backend: Backend
    chats: Sequence[Chat]
    opening: str
    """Of a reply."""
    line_break: str
    """After a step's heading. It is empty for a tokenizer that joins it to the next word."""
    temperature: float
    step_tokens: int

    def __post_init__(self) -> None:
        self.prompts = self.backend.prompts(self.chats)

    def text(self, path: Path) -> str:
        steps = (f"Step {number}\n{step}[SEP3]\n" for number, step in enumerate(path, 1))
        return self.opening + "".join(steps)

    def lead(self, node: Node) -> Tokens:
        number, path = node
        heading = f"Step {len(path) + 1}{self.line_break}"
        return self.prompts[number] + self.backend.encode(self.text(path) + heading)

    def propose(self, samples: dict[Node, int], with_logprob: bool) -> dict[Node, Proposals]:
        asks = [Ask(self.lead(node), self.step_tokens, count) for node, count in samples.items()]
        markers = self.backend.encode("[SEP1][SEP2][SEP3][SEP4]")
        found = self.backend.generate(asks, Sampling(self.temperature, markers, with_logprob))
        proposals = {node: Proposals(Counter(), {}) for node in samples}
        for (counts, logprobs), group in zip(proposals.values(), found, strict=True):
            by_action: dict[str, Step] = {}
            for reply in group:
                if line := LINE.fullmatch(self.backend.decode(reply.ids).strip()):
                    step = by_action.setdefault(line[1], Step(*line.groups()))
                    counts[step] += 1
                    logprobs.setdefault(step, reply.logprob or 0)
        return proposals

    def judge(self, nodes: Sequence[Node], question: str, words: list[str]) -> list[list[float]]:
        """The shares of the words, by their first tokens."""
        chats = []
        for number, path in nodes:
            problem = [turn["content"] for turn in self.chats[number] if turn["role"] == "user"]
            steps = (f"{step.action} {step.state}" for step in path)
            text = "\n".join([*problem, "", "Steps so far:", *steps, "", question])
            chats.append([{"role": "user", "content": text}])
        tokens = [self.backend.encode(word)[0] for word in words]
        found = self.backend.next_logprobs(self.backend.prompts(chats), tokens) if chats else []
        odds = [[math.exp(value - max(row)) for value in row] for row in found]
        return [[value / sum(row) for value in row] for row in odds]


def tree_of_thoughts(
    searcher: Searcher, breadth: int, samples: int, max_depth: int, max_tokens: int
) -> list[str]:
    """Each problem's reply: its best path, and the model's conclusion."""
    random, backend = Random(0), searcher.backend
    beams: list[dict[Path, float]] = [{(): 0} for _ in searcher.chats]
    finished: list[dict[Path, float]] = [{} for _ in beams]
    active = set(range(len(beams)))
    for _ in range(max_depth):
        nodes = [(n, p) for n in sorted(active) for p in beams[n] if not p or p[-1].marker == _LIVE]
        proposed = searcher.propose(dict.fromkeys(nodes, samples), with_logprob=False)
        counts = Counter(
            {
                (number, (*path, step)): count
                for (number, path), proposals in proposed.items()
                for step, count in proposals.counts.items()
                if step.marker != _DEAD
            }
        )
        children = [node for node, _ in counts.most_common()]
        judged = searcher.judge(children, _CAN_SOLVE, list(_VALUES))
        values: dict[int, Counter[Path]] = {}
        for (number, path), shares in zip(children, judged, strict=True):
            value = sum(random.choices(list(_VALUES.values()), shares, k=3))
            values.setdefault(number, Counter())[path] = value  # type: ignore[assignment]
        active = set(values)
        for number, valued in values.items():
            beam = beams[number] = dict(valued.most_common(breadth))
            finished[number] |= {p: value for p, value in beam.items() if p[-1].marker == _GOAL}
            if max(finished[number].values(), default=-1) >= max(beam.values()):
                active.remove(number)
    ends = [done or beam for done, beam in zip(finished, beams, strict=True)]
    texts = [searcher.text(max(end, key=end.__getitem__)) + "</think>\n" for end in ends]
    asks = [
        Ask(prompt + ids, max(1, max_tokens - len(ids)))
        for prompt, ids in zip(searcher.prompts, map(backend.encode, texts), strict=True)
    ]
    conclusions = backend.generate(asks, Sampling())
    return [text + backend.decode(r.ids) for text, [r] in zip(texts, conclusions, strict=True)]


def algorithm_2(
    searcher: Searcher,
    golds: Sequence[Path],
    settle: Callable[[Node, Step], Step],
    branches: int,
    beam: int,
) -> list[list[list[Path]]]:
    """For each problem and depth, the branches as they would be written: by state, best first.

    `settle` gives a proposed step as the task's rules see it.
    """
    frontiers: list[list[Path]] = [[()] for _ in golds]
    steps: list[list[list[Path]]] = [[] for _ in golds]
    for depth in range(max(map(len, golds))):
        targets = {n: gold[: depth + 1] for n, gold in enumerate(golds) if depth < len(gold)}
        samples = {
            (number, path): branches - (path == target[:-1])
            for number, target in targets.items()
            for path in frontiers[number]
        }
        rewards = _rewards(searcher, searcher.propose(samples, with_logprob=True), targets, settle)
        for number, target in targets.items():
            ranked = sorted(rewards[number], key=rewards[number].__getitem__, reverse=True)
            parents = frontiers[number]
            steps[number].append(sorted(ranked, key=lambda path: parents.index(path[:-1])))
            kept = {target[-1].state: target}
            for path in ranked:
                if path[-1].marker == _LIVE and len(kept) < beam:
                    kept.setdefault(path[-1].state, path)
            frontiers[number] = [path for path in ranked if path in kept.values()]
    return steps


def _rewards(
    searcher: Searcher,
    proposed: dict[Node, Proposals],
    targets: dict[int, Path],
    settle: Callable[[Node, Step], Step],
) -> dict[int, dict[Path, float]]:
    """A branch's log-likelihood, plus the log of its usefulness."""
    likelihoods: dict[Node, float] = {}
    for (number, path), proposals in proposed.items():
        target = targets[number]
        for step, logprob in proposals.logprobs.items():
            is_gold = path == target[:-1] and step.action == target[-1].action
            child = target if is_gold else (*path, settle((number, path), step))
            likelihoods[number, child] = logprob
    missed = [node for node in targets.items() if node not in likelihoods]
    before = "" if searcher.line_break else "\n"
    pairs = [
        (searcher.lead((number, path[:-1])), searcher.backend.encode(f"{before}{path[-1]}"))
        for number, path in missed
    ]
    likelihoods |= zip(missed, searcher.backend.score(pairs), strict=True)
    judged = searcher.judge(list(likelihoods), _IS_USEFUL, ["Yes", "No"])
    rewards: dict[int, dict[Path, float]] = {number: {} for number in targets}
    for ((number, path), logprob), (useful, _) in zip(likelihoods.items(), judged, strict=True):
        rewards[number][path] = logprob + math.log(useful + 1e-300)
    return rewards
