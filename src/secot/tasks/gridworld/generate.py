"""Random worlds.

`tree` and `scatter` run from the lower left corner to the upper right, so a model can learn where
a search ends without reading the prompt. The other families put the start and the goal anywhere.
"""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from secot.tasks.gridworld.world import MOVES, Cell, World

Ends = tuple[Cell, Cell]

_MIXED = ("tree", "anywhere", "loops")
_CAN_BE_UNSOLVABLE = ("scatter", "loops")
_OPENED_FOR_LOOPS = 0.3


def random_worlds(
    family: str, width: int, height: int, extent: int, random: Random
) -> Iterator[World]:
    """Solvable worlds of one size, each shifted at random within 0 to `extent` - 1."""
    if family == "mixed":
        family = random.choice(_MIXED)
    while True:
        layout, ends = _layout(family, width, height, random)
        x, y = random.randint(0, extent - width), random.randint(0, extent - height)
        if layout is None:
            continue
        blocked = [(x + i, y + j) for i, j in layout]
        random.shuffle(blocked)
        pits = int(len(blocked) * random.uniform(0.1, 0.5))
        start, goal = ((x + i, y + j) for i, j in ends)
        world = World(x, y, width, height, start, goal, (*blocked[pits:],), (*blocked[:pits],))
        if family not in _CAN_BE_UNSOLVABLE or world.start in world.distances:
            yield world


def turned(world: World) -> World:
    """The world upside down, in the same place. Its search is as hard, with every move reversed."""

    def opposite(cell: Cell) -> Cell:
        return 2 * world.x + world.width - 1 - cell[0], 2 * world.y + world.height - 1 - cell[1]

    return replace(
        world,
        start=opposite(world.start),
        goal=opposite(world.goal),
        walls=tuple(map(opposite, world.walls)),
        pits=tuple(map(opposite, world.pits)),
    )


def _layout(family: str, width: int, height: int, random: Random) -> tuple[list[Cell] | None, Ends]:
    """The obstacles, or None after a failed attempt, with the start and the goal."""
    corners = (0, 0), (width - 1, height - 1)
    if family == "maze":
        return _maze(width, height, random)
    if family == "scatter":
        return _scatter(width, height, random), corners
    layout = _tree(width, height, random)
    if family == "tree" or layout is None:
        return layout, corners
    if family == "loops":
        layout = [cell for cell in layout if random.random() >= _OPENED_FOR_LOOPS]
    blocked = set(layout)
    free = [(x, y) for y in range(height) for x in range(width) if (x, y) not in blocked]
    start, goal = random.sample(free, 2)
    return layout, (start, goal)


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


def _maze(width: int, height: int, random: Random) -> tuple[list[Cell], Ends]:
    """The obstacles, start and goal of a maze that grows from anywhere and fills the grid.

    Half grow at their newest cell, for a long path. The rest grow anywhere, for a wide search, and
    half of those have loops.
    """
    cells = [(x, y) for y in range(height) for x in range(width)]
    open_beside = dict.fromkeys(cells, 0)
    goal, kind = random.choice(cells), random.choice(("winding", "winding", "wide", "loops"))
    open_beside[goal] = 1
    depths, frontier = dict[Cell, int](), [(goal, 0)]
    while frontier:
        (x, y), depth = frontier.pop(-1 if kind == "winding" else random.randrange(len(frontier)))
        if open_beside[x, y] == 1 or (kind == "loops" and random.random() < 0.6):
            depths[x, y] = depth
            for dx, dy in random.sample([*MOVES.values()], 4):
                if (beside := (x + dx, y + dy)) in open_beside:
                    open_beside[beside] += 1
                    if open_beside[beside] == 1:
                        frontier.append((beside, depth + 1))
    far = 0.85 * max(depths.values())
    start = random.choice([cell for cell, depth in depths.items() if depth > far])
    return [cell for cell in cells if cell not in depths], (start, goal)


def _scatter(width: int, height: int, random: Random) -> list[Cell]:
    """The density that the paper's text states, 15-25%, which leaves many paths."""
    cells = [(x, y) for y in range(height) for x in range(width)][1:-1]
    return random.sample(cells, round(width * height * random.uniform(0.15, 0.25)))
