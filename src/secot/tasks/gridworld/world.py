"""A world, its rules, and its search space. Coordinates are absolute, and up is +y."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from secot.files import Row
from secot.search.tree import Branch

Cell = tuple[int, int]

MOVES = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}
MAX_SIDE = 200
MAX_COORDINATE = 1_000_000


@dataclass(frozen=True)
class World:
    x: int
    y: int
    width: int
    height: int
    start: Cell
    goal: Cell
    walls: tuple[Cell, ...]
    pits: tuple[Cell, ...]

    def __contains__(self, cell: Cell) -> bool:
        return 0 <= cell[0] - self.x < self.width and 0 <= cell[1] - self.y < self.height

    @cached_property
    def obstacles(self) -> dict[Cell, str]:
        return dict.fromkeys(self.walls, "wall") | dict.fromkeys(self.pits, "pit")

    def blocker(self, cell: Cell) -> str | None:
        return self.obstacles.get(cell) if cell in self else "edge"

    def exits(self, cell: Cell) -> Iterator[Cell]:
        for dx, dy in MOVES.values():
            if not self.blocker(beside := (cell[0] + dx, cell[1] + dy)):
                yield beside

    @cached_property
    def distances(self) -> dict[Cell, int]:
        """Moves to the goal from each cell that has a way there."""
        distances = {self.goal: 0}
        queue = [self.goal]
        for cell in queue:
            for beside in self.exits(cell):
                if beside not in distances:
                    distances[beside] = distances[cell] + 1
                    queue.append(beside)
        return distances


@lru_cache(maxsize=100_000)
def name_of(cell: Cell) -> str:
    return f"({cell[0]}, {cell[1]})"


@lru_cache(maxsize=100_000)
def cell_of(state: str) -> Cell | None:
    match = re.fullmatch(r"\(\s*(-?\d{1,9})\s*,\s*(-?\d{1,9})\s*\)", state)
    return (int(match[1]), int(match[2])) if match else None


class GridSpace:
    """Backward, a move is named as the agent would make it: from the neighbour into the cell."""

    def __init__(self, world: World, backward: bool) -> None:
        self.world = world
        self.sign = -1 if backward else 1
        self.root = name_of(world.goal if backward else world.start)
        self.target = world.start if backward else world.goal

    def moves(self, state: str) -> Sequence[Branch]:
        cell = cell_of(state)
        if cell is None:
            return []
        branches = []
        for move, (dx, dy) in MOVES.items():
            beside = (cell[0] + self.sign * dx, cell[1] + self.sign * dy)
            if blocker := self.world.blocker(beside):
                branches.append(Branch(move, name_of(beside), "dead", blocker))
            elif beside == self.target:
                branches.append(Branch(move, name_of(beside), "goal"))
            else:
                branches.append(Branch(move, name_of(beside), "live"))
        return branches


def parse_world(row: Row) -> World:
    world = World(
        _integer(row["gridstart_x"], "gridstart_x"),
        _integer(row["gridstart_y"], "gridstart_y"),
        _integer(row["world_size_x"], "world_size_x"),
        _integer(row["world_size_y"], "world_size_y"),
        _cell(row["start"], "start"),
        _cell(row["goal"], "goal"),
        _cells(row["wall"], "wall"),
        _cells(row["pit"], "pit"),
    )
    if not (1 <= world.width <= MAX_SIDE and 1 <= world.height <= MAX_SIDE):
        raise ValueError(f"the grid is {world.width}x{world.height}; sides run 1 to {MAX_SIDE}")
    for key, cell in (("start", world.start), ("goal", world.goal)):
        if blocker := world.blocker(cell):
            place = "outside the grid" if blocker == "edge" else f"on a {blocker}"
            raise ValueError(f"the {key} {cell} lies {place}")
    for cell, kind in world.obstacles.items():
        if cell not in world:
            raise ValueError(f"the {kind} {cell} lies outside the grid")
    if both := set(world.walls) & set(world.pits):
        raise ValueError(f"{min(both)} is both a wall and a pit")
    if world.start == world.goal:
        raise ValueError(f"the start and the goal are both {world.start}")
    if world.start not in world.distances:
        raise ValueError(f"the world is unsolvable: no path joins {world.start} to {world.goal}")
    return world


def dump_world(world: World) -> Row:
    return {
        "gridstart_x": world.x,
        "gridstart_y": world.y,
        "world_size_x": world.width,
        "world_size_y": world.height,
        "start": list(world.start),
        "goal": list(world.goal),
        "wall": [list(cell) for cell in world.walls],
        "pit": [list(cell) for cell in world.pits],
    }


def _integer(value: Any, key: str) -> int:
    if type(value) not in (int, float) or not abs(value) <= MAX_COORDINATE or value % 1:
        raise ValueError(f"{key} takes whole numbers up to {MAX_COORDINATE:,}, not {value!r:.40}")
    return int(value)


def _cell(value: Any, key: str) -> Cell:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{key} takes cells written [x, y], not {value!r:.40}")
    return _integer(value[0], key), _integer(value[1], key)


def _cells(value: Any, key: str) -> tuple[Cell, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{key} must be a list of [x, y] cells, not {value!r:.40}")
    return tuple(_cell(cell, key) for cell in value)
