"""The two families of random worlds. Both run from the lower left corner to the upper right."""

from collections.abc import Iterator
from random import Random

from secot.tasks.gridworld.world import Cell, World


def random_worlds(
    family: str, width: int, height: int, extent: int, random: Random
) -> Iterator[World]:
    """Solvable worlds of one size, each shifted at random within 0 to `extent` - 1."""
    while True:
        layout = (_tree if family == "tree" else _scatter)(width, height, random)
        x, y = random.randint(0, extent - width), random.randint(0, extent - height)
        if layout is None:
            continue
        blocked = [(x + i, y + j) for i, j in layout]
        random.shuffle(blocked)
        pits = int(len(blocked) * random.uniform(0.1, 0.5))
        goal = (x + width - 1, y + height - 1)
        world = World(x, y, width, height, (x, y), goal, (*blocked[pits:],), (*blocked[:pits],))
        if family == "tree" or world.start in world.distances:
            yield world


def _tree(width: int, height: int, random: Random) -> list[Cell] | None:
    """The authors' family: a tree grows from the start until it takes in the goal."""
    # Cells are indices into the grid with a border around it, whose cells can never open.
    row = width + 2
    open_beside = [9] * (row * (height + 2))
    for y in range(1, height + 1):
        open_beside[y * row + 1 : y * row + 1 + width] = [0] * width
    start, goal = row + 1, height * row + width
    open_beside[start] = 1
    opened, frontier = set(), [start]
    while goal not in opened:
        if not frontier:
            return None
        cell = frontier.pop(int(random.random() * len(frontier)))
        if open_beside[cell] == 1:
            opened.add(cell)
            for beside in (cell + row, cell - row, cell - 1, cell + 1):
                open_beside[beside] += 1
                if open_beside[beside] == 1:
                    frontier.append(beside)
    return [
        (x, y) for y in range(height) for x in range(width) if (y + 1) * row + x + 1 not in opened
    ]


def _scatter(width: int, height: int, random: Random) -> list[Cell]:
    """The density that the paper's text states, 15-25%, which leaves many paths."""
    cells = [(x, y) for y in range(height) for x in range(width)][1:-1]
    return random.sample(cells, round(width * height * random.uniform(0.15, 0.25)))
