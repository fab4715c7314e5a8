"""How a world is put into words: in full as in the paper, or compactly for a tiny model."""

from collections.abc import Sequence

from secot.tasks.base import Message
from secot.tasks.gridworld.world import Cell, World, name_of

_RULES = (
    "You walk on a rectangular grid of (x, y) cells. The move up adds 1 to y, down takes 1 from y, "
    "left takes 1 from x, and right adds 1 to x. You cannot enter a wall or leave the grid, and "
    "you lose if you step into a pit.\n"
    "Find a shortest way from your current cell to the goal. End with its moves, separated by "
    "spaces, between <answer> and </answer>."
)


def full_prompt(world: World) -> list[Message]:
    corner = (world.x + world.width - 1, world.y + world.height - 1)
    instance = (
        f"Grid is from {(world.x, world.y)} to {corner}. Goal: {world.goal}\n"
        f"Current: {world.start}\n{_listed('pit', world.pits)} {_listed('wall', world.walls)}"
    )
    turns = (("user", _RULES), ("assistant", "OK"), ("user", instance))
    return [{"role": role, "content": content} for role, content in turns]


def _listed(kind: str, cells: Sequence[Cell]) -> str:
    if not cells:
        return f"There is no {kind}."
    *first, last = map(name_of, cells)
    return f"The {kind} is at {', '.join([*first, f'and {last}']) if first else last}."


def boundary(world: World) -> dict[str, list[int]]:
    """The lines just outside the grid. Naming them makes an edge a look-up, as a wall is."""
    return {"x": [world.x - 1, world.x + world.width], "y": [world.y - 1, world.y + world.height]}


def compact_prompt(world: World, lines: dict[str, list[int]], starts: Sequence[Cell]) -> str:
    """One token per fact."""
    return "".join(
        [
            *(f" #{name_of(cell)}" for cell in (*world.walls, *world.pits)),
            *(f" #({axis}={line})" for axis in lines for line in lines[axis]),
            *(f" from{name_of(cell)}" for cell in starts),
            f" to{name_of(world.goal)}",
        ]
    )
