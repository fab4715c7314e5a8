"""Algorithm 1 of the SES paper: breadth-first search, with every branch kept for the trace."""

from collections.abc import Sequence

from secot.errors import UserError
from secot.files import stable_hash
from secot.search.tree import Branch, Expansion, SearchTree, Space

MAX_STATES = 1_000_000


def breadth_first(
    space: Space, root: str | None = None, depth_first: bool = False
) -> SearchTree | None:
    """Search until an expansion reaches the goal; None if there is no way there.

    With `depth_first`, a step is one expansion, of the state that was listed last.
    """
    root = space.root if root is None else root
    came_from: dict[str, tuple[str, Branch] | None] = {root: None}
    frontier = [root]
    following: list[str] = []
    steps: list[list[Expansion]] = []
    while frontier:
        if len(came_from) > MAX_STATES:
            raise UserError(f"the search passes the limit of {MAX_STATES:,} states")
        steps.append([])
        for state in frontier:
            branches, goal = [], None
            for branch in space.moves(state):
                if branch.status == "goal":
                    goal = goal or branch
                elif branch.status == "live":
                    if branch.state in came_from:
                        branch = Branch(branch.action, branch.state, "seen")
                    else:
                        came_from[branch.state] = (state, branch)
                        following.append(branch.state)
                branches.append(branch)
            steps[-1].append(Expansion(state, branches))
            if goal:
                path = [goal]
                while link := came_from[state]:
                    state, branch = link
                    path.append(branch)
                return SearchTree(root, steps, path[::-1])
        cut = -1 if depth_first else 0
        frontier, following = following[cut:], following[:cut]
    return None


def narrow_search(
    space: Space, gold: Sequence[Branch], width: int, every_branch: bool = False
) -> SearchTree:
    """A search of at most `width` states per depth and, unless `every_branch`, branches per state.

    The gold branch always stays. The others are chosen by a hash. Where a state loses branches, the
    rest are shuffled: gold is the first that wins, so in the space's order it would mostly lead.
    """

    def keep(branches: Sequence[Branch], target: Branch) -> list[Branch]:
        ranked = sorted(branches, key=lambda b: (b != target, stable_hash(space.root, b.action)))
        kept = set(ranked[:width])
        return [branch for branch in branches if branch in kept]

    def narrowed(state: str, branches: Sequence[Branch], target: Branch) -> Expansion:
        if len(branches) <= width:
            return Expansion(state, branches)
        kept = keep(branches, target)
        return Expansion(
            state, sorted(kept, key=lambda b: stable_hash(space.root, state, b.action))
        )

    frontier, steps = [space.root], []
    for target in gold:
        step = [Expansion(state, space.moves(state)) for state in frontier]
        if not every_branch:
            step = [narrowed(state, branches, target) for state, branches in step]
        live = [b for expansion in step for b in expansion.branches if b.status == "live"]
        frontier = list(dict.fromkeys(b.state for b in keep(list(dict.fromkeys(live)), target)))
        steps.append(mark_pruned(step, frontier))
    return SearchTree(space.root, steps, gold)


def mark_pruned(step: Sequence[Expansion], frontier: Sequence[str]) -> list[Expansion]:
    def mark(branch: Branch) -> Branch:
        dropped = branch.status == "live" and branch.state not in frontier
        return branch._replace(status="pruned") if dropped else branch

    return [Expansion(state, [mark(b) for b in branches]) for state, branches in step]


def single_path(root: str, path: Sequence[Branch]) -> SearchTree:
    """The tree of a chain of thought: the solution and nothing else."""
    parents = [root, *(branch.state for branch in path[:-1])]
    return SearchTree(root, [[Expansion(p, [b])] for p, b in zip(parents, path, strict=True)], path)
