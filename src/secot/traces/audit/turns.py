"""The wrong turn: the first step after which no shortest solution can be finished."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from secot.search.tree import Branch, Space


class WrongTurn(NamedTuple):
    step: int
    due: str | None
    """Where a shortest solution would have gone."""


def wrong_turn(
    space: Space, gold: Sequence[Branch], frontiers: Sequence[Sequence[str]]
) -> WrongTurn | None:
    """`frontiers[n]` holds the states that are alive after step n; the first is the root's.

    A search that has lost every shortest solution never regains one. So bisection finds the step,
    with a few searches in all and not one for each step.
    """

    def is_lost(step: int) -> bool:
        return way_on(space, gold, frontiers[step], step) is None

    step = bisect_left(range(len(frontiers)), True, lo=1, key=is_lost)
    if step >= len(frontiers):
        return None
    return WrongTurn(step, way_on(space, gold, frontiers[step - 1], step - 1))


def way_on(space: Space, gold: Sequence[Branch], states: Sequence[str], step: int) -> str | None:
    """The next state of a solution that goes on from `states`, and is no longer than `gold`."""
    if step >= len(gold):
        return None
    if (gold[step - 1].state if step else space.root) in states:
        return gold[step].state
    seen = set(states)
    frontier: list[tuple[str, str | None]] = [(state, None) for state in states]
    for _ in range(len(gold) - step):
        following: list[tuple[str, str | None]] = []
        for state, first in frontier:
            for branch in space.moves(state):
                if branch.status == "goal":
                    return first or branch.state
                if branch.status == "live" and branch.state not in seen:
                    seen.add(branch.state)
                    following.append((branch.state, first or branch.state))
        frontier = following
    return None
