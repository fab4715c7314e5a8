"""Facts about places outside the grid, for training prompts. They change no answer.

In a small world, two coordinates far apart never meet, so nothing would teach a model to tell them
apart. Each kind of decoy brings them together in one kind of look-up.
"""

from dataclasses import replace
from itertools import product
from random import Random

from secot.search.tree import Branch, Expansion
from secot.tasks.gridworld.wording import boundary
from secot.tasks.gridworld.world import MOVES, Cell, World, name_of


def _count(most: int, random: Random) -> int:
    """Usually few."""
    return int(most * random.random() ** 2)


def _lookalikes(world: World, share: float, extent: int, random: Random) -> list[Cell]:
    """Cells whose coordinates end in the same digits as an open cell's: (13, 4) for (3, 4)."""
    return [
        cell
        for x, y in (sorted(world.distances) if share else ())
        for cell in product(range(x % 10, extent, 10), range(y % 10, extent, 10))
        if random.random() < share
    ]


def with_obstacles(
    world: World, most: int, lookalikes: float, extent: int, random: Random
) -> World:
    side = range(extent)
    drawn = [(random.choice(side), random.choice(side)) for _ in range(_count(most, random))]
    drawn += _lookalikes(world, lookalikes, extent, random)
    decoys = [cell for cell in dict.fromkeys(drawn) if cell not in world]
    cut = int(len(decoys) * random.uniform(0.1, 0.5))
    walls, pits = [*world.walls, *decoys[cut:]], [*world.pits, *decoys[:cut]]
    random.shuffle(walls)
    random.shuffle(pits)
    return replace(world, walls=tuple(walls), pits=tuple(pits))


def lines(world: World, most: int, extent: int, random: Random) -> dict[str, list[int]]:
    """The boundary, among lines beyond it."""
    found = boundary(world)
    for axis, (low, high) in found.items() if most else ():
        extra = {random.randint(-1, extent) for _ in range(random.randint(0, most))}
        found[axis] += sorted(line for line in extra if not low <= line <= high)
        random.shuffle(found[axis])
    return found


def _far_cells(world: World, most: int, extent: int, random: Random) -> list[Cell]:
    """Cells that no search of the grid lists, and whose neighbours are outside it too."""
    if not (count := _count(most, random)):
        return []
    far = [
        (x, y)
        for x, y in product(range(extent), repeat=2)
        if not (-1 <= x - world.x <= world.width and -1 <= y - world.y <= world.height)
    ]
    return random.sample(far, min(count, len(far)))


def starts(world: World, most: int, extent: int, random: Random) -> list[Cell]:
    """The start, among others that cannot reach the goal."""
    found = [world.start, *_far_cells(world, most, extent, random)]
    random.shuffle(found)
    return found


def branches(world: World, most: int, extent: int, sign: int, random: Random) -> list[Branch]:
    """Expansions of cells elsewhere, with about as many live branches as a real search has."""
    return [
        Branch(
            move,
            name_of((x + sign * dx, y + sign * dy)),
            "live" if random.random() < 0.3 else "dead",
        )
        for x, y in _far_cells(world, most, extent, random)
        for move, (dx, dy) in MOVES.items()
    ]


def expansions(world: World, count: int, extent: int, sign: int, random: Random) -> list[Expansion]:
    """Of cells well outside the grid, where only an obstacle or a boundary line blocks a move.

    In a small grid every open cell is near a corner, and a model takes all far cells for dead.
    """
    lines = boundary(world)

    def is_clear(axis: str, value: int) -> bool:
        low, high = lines[axis]
        at_rim = value in (0, extent - 1) and value not in (low + 1, high - 1)
        return not at_rim and value not in (low - 1, low, high, high + 1)

    def weight(axis: str, value: int) -> int:
        """Mostly on the grid's first or last line, or on one that ends in the same digit."""
        low, high = lines[axis]
        return 3 if value % 10 in ((low + 1) % 10, (high - 1) % 10) else 1

    def branch(move: str, x: int, y: int) -> Branch:
        blocked = (x, y) in world.obstacles or x in lines["x"] or y in lines["y"]
        return Branch(move, name_of((x, y)), "dead" if blocked else "live")

    cells = [
        (x, y)
        for x, y in product(range(extent), repeat=2)
        if (x, y) not in world
        and (x, y) not in world.obstacles
        and is_clear("x", x)
        and is_clear("y", y)
    ]
    weights = [weight("x", x) * weight("y", y) for x, y in cells]
    return [
        Expansion(
            name_of((x, y)),
            [branch(move, x + sign * dx, y + sign * dy) for move, (dx, dy) in MOVES.items()],
        )
        for x, y in (random.choices(cells, weights, k=count) if cells else ())
    ]
