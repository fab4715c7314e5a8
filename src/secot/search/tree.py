"""What a search leaves behind. States and actions are the text that a trace shows for them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

Status = Literal["live", "dead", "seen", "pruned", "goal"]
"""`seen`: the search had reached the state before. `pruned`: a budget left it unexpanded."""


class Branch(NamedTuple):
    action: str
    state: str
    status: Status = "live"
    reason: str = "dead end"
    """What makes a dead branch dead, as the audit should name it: "wall", "pit", ..."""


class Expansion(NamedTuple):
    state: str
    branches: Sequence[Branch]


class SearchTree(NamedTuple):
    root: str
    steps: Sequence[Sequence[Expansion]]
    """The expansions at each depth."""
    path: Sequence[Branch]
    """The branches that lead from the root to the goal."""


class Space(Protocol):
    """One problem's states and moves."""

    @property
    def root(self) -> str: ...

    def moves(self, state: str) -> Sequence[Branch]:
        """Every branch out of `state`, in a fixed order, each live, dead or the goal."""
        ...
