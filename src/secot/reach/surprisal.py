"""I_eff: the surprisal of guidance under the unguided prompt, in nats, and its two controls.

Token surprisal mixes wording with content. `legal` renormalises each step over the legal moves, so
wording cancels. `wrong` scores guidance of the same length and form that is false.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from secot.decoding.driver import Search
from secot.decoding.stepper import shares
from secot.engines.base import Query
from secot.files import Row, stable_hash
from secot.reach.boundaries import guidance_ids
from secot.reach.guidance import Guide
from secot.search.breadth_first import single_path
from secot.search.tree import Branch, Expansion, SearchTree

_OTHER_DIGITS = str.maketrans("123456789", "234567891")
MAX_POLICY_STATES = 2000


def surprisal(guide: Guide, temperature: float) -> Search[Row]:
    count = len(guide.steps)
    ids = guidance_ids(guide, guide.steps)
    wrong = guidance_ids(guide, guide.written(_wrong_tree(guide))[:count])
    true, false = yield [Query(guide.prompt, tokens, temperature) for tokens in (ids, wrong)]
    nats = [-logprob for logprob in true.logprobs]
    ends = [0, *(len(guidance_ids(guide, guide.steps[:n])) for n in range(1, count + 1))]
    legal = None
    if guide.space and not guide.trace_format.searches:
        path = tuple(guide.tree.path)
        odds = yield from _policies(guide, [path[:n] for n in range(count)], temperature, True)
        legal = [
            -math.log(max(o[step.action], 1e-300)) for o, step in zip(odds, path, strict=False)
        ]
    return {
        "i_eff": sum(nats),
        "i_eff_per_token": sum(nats) / len(nats),
        "i_eff_steps": [sum(nats[a:b]) for a, b in pairwise(ends)],
        "tokens_steps": [b - a for a, b in pairwise(ends)],
        "i_eff_legal": legal and sum(legal),
        "i_eff_legal_steps": legal,
        "i_eff_wrong": -sum(false.logprobs),
        "tokens": [[guide.codec.decode([i]), round(n, 5)] for i, n in zip(ids, nats, strict=True)],
    }


def _wrong_tree(guide: Guide) -> SearchTree:
    """Each gold move gives way to another move, to other numbers, or to a later gold step."""
    path = guide.tree.path

    def falsify(depth: int, state: str, branch: Branch) -> Branch:
        others = guide.space.moves(state) if guide.space and not guide.trace_format.searches else ()
        if others := [other for other in others if other.action != branch.action]:
            return min(others, key=lambda other: stable_hash(state, other.action))
        action, after = (text.translate(_OTHER_DIGITS) for text in branch[:2])
        changed = branch._replace(action=action, state=after)
        return (
            changed
            if re.search("[1-9]", branch.action + branch.state)
            else path[(depth - 1) % len(path)]
        )

    steps = [
        [Expansion(state, [falsify(depth, state, b) for b in branches]) for state, branches in step]
        for depth, step in enumerate(guide.tree.steps)
    ]
    return guide.tree._replace(steps=steps)


def _policies(
    guide: Guide, paths: Sequence[tuple[Branch, ...]], temperature: float, legal_only: bool
) -> Search[list[dict[str, float]]]:
    """After each path, the model's chances of the listed moves, renormalised over them."""
    assert guide.space is not None
    options, queries = [], []
    for path in paths:
        moves = guide.space.moves(path[-1].state if path else guide.space.root)
        options.append([b for b in moves if b.status != "dead" or not legal_only])
        before = guide.written(single_path("", path))[: len(path)] if path else []
        lead = guidance_ids(guide, before)
        for move in options[-1]:
            step = guide.written(single_path("", (*path, move)))[len(path)]
            whole = guidance_ids(guide, [*before, step])
            queries.append(Query(guide.prompt + lead, whole[len(lead) :], temperature))
    totals = iter([sum(scores.logprobs) for scores in (yield queries)])
    return [
        dict(zip((b.action for b in moves), shares([next(totals) for _ in moves]), strict=True))
        for moves in options
    ]


def policy_gap(guide: Guide, temperature: float) -> Search[float | None]:
    """The spectral gap of the model's walk over the states, where a blocked move stays in place.

    A model is not Markov, so its policy in a state is taken after a shortest way to that state.
    """
    space = guide.space
    if space is None or not guide.task.reversible or guide.trace_format.searches:
        return None
    ways: dict[str, tuple[Branch, ...]] = {space.root: ()}
    queue = [space.root]
    for state in queue:
        for branch in space.moves(state):
            if branch.status != "dead" and branch.state not in ways:
                ways[branch.state] = (*ways[state], branch._replace(status="live"))
                queue.append(branch.state)
        if len(queue) > MAX_POLICY_STATES:
            return None
    policies = yield from _policies(guide, list(ways.values()), temperature, legal_only=False)
    numbers = {state: number for number, state in enumerate(ways)}
    matrix = np.zeros((len(ways), len(ways)))
    for state, policy in zip(ways, policies, strict=True):
        for branch in space.moves(state):
            target = state if branch.status == "dead" else branch.state
            matrix[numbers[state], numbers[target]] += policy[branch.action]
    return max(0.0, float(1 - np.sort(np.abs(np.linalg.eigvals(matrix)))[-2]))
