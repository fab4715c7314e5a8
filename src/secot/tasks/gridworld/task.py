"""Gridworld as a task: its splits, prompts and checker."""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from secot.files import Row
from secot.settings import Settings
from secot.tasks.base import UNPARSABLE, Direction, Message, Picture, Task, Verdict, user
from secot.tasks.gridworld import wording
from secot.tasks.gridworld.generate import random_worlds, turned
from secot.tasks.gridworld.moves import PATH, read_moves
from secot.tasks.gridworld.world import (
    MOVES,
    Cell,
    GridSpace,
    World,
    cell_of,
    dump_world,
    name_of,
    parse_world,
)

_CRASHES = {"wall": "hit a wall", "pit": "fell into a pit", "edge": "left the grid"}


class Options(Settings):
    family: Literal["tree", "anywhere", "loops", "mixed", "scatter"] = "tree"
    """tree: the authors' one-path mazes, from corner to corner. anywhere: those, with the start and
    the goal anywhere. loops: the same, with fewer obstacles and many paths. mixed: a third of each.
    scatter: 15-25% obstacles, from corner to corner."""
    train_size: int = Field(default=10, ge=2)
    """The longest side in training and validation."""
    test_size: int = Field(default=20, ge=2)
    extent: int = Field(default=20, le=60)
    """Worlds are shifted at random within 0 to extent - 1."""
    prompt: Literal["full", "compact"] = "full"
    mazes: float = Field(default=0, ge=0, le=1)
    """This share of training worlds are mazes, whose paths are as long as a larger grid's."""
    turned: float = Field(default=0, ge=0, le=1)
    """This share of worlds are of the largest size, and turned by 180 degrees."""

    # The rest change only training prompts: see `secot.scratch`.
    decoys: int = Field(default=0, ge=0)
    """Training prompts also list up to this many obstacles outside the grid."""
    lookalikes: float = Field(default=0, ge=0, le=1)
    """They also list this share of the cells outside it whose digits end like an open cell's."""
    decoy_lines: int = Field(default=0, ge=0)
    """Compact training prompts also name up to this many lines per axis beyond the boundary."""
    decoy_starts: int = Field(default=0, ge=0)
    """Compact training prompts also name up to this many starts outside the grid."""
    decoy_expansions: int = Field(default=0, ge=0)
    """Compact training prompts begin with up to this many expansions of cells outside the grid."""
    decoy_blocks: int = Field(default=0, ge=0)
    """Tree mode also trains on this many expansions of cells outside the grid."""
    decoys_from: int = Field(default=0, ge=0)
    """The first training row with decoys. A model learns to look cells up sooner without them."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if max(self.train_size, self.test_size) > self.extent:
            raise ValueError(f"train_size and test_size must not exceed extent ({self.extent})")
        for key in ("decoy_lines", "decoy_starts", "decoy_expansions"):
            if getattr(self, key) and self.prompt != "compact":
                raise ValueError(f"{key} needs the compact prompt")
        if self.decoy_blocks and (self.decoy_lines or self.decoy_starts):
            raise ValueError("decoy_blocks would contradict decoy_lines and decoy_starts")
        return self


class Gridworld(Task[World]):
    """Find the shortest way from a start to a goal on a grid, around walls and pits."""

    Options = Options
    answer_form = PATH
    state_noun = "cell"
    directions = ("backward", "forward")
    backtracks = True
    reversible = True
    axes = ("width", "height")
    published: ClassVar = {"SE-CoT": 0.765, "CoT": 0.26, "ToT": 0.26, "direct": 0.19, "GRPO": 0.06}

    def parse(self, row: Row) -> World:
        nested = row.get("question")
        return parse_world(nested if isinstance(nested, dict) else row)

    def dump(self, problem: World) -> Row:
        return dump_world(problem)

    def content(self, problem: World) -> object:
        """The layout up to translation. Walls and pits block alike, so they count alike."""
        cells = (problem.start, problem.goal, *sorted(problem.obstacles))
        moved = [(x - problem.x) * problem.height + y - problem.y for x, y in cells]
        return problem.width, problem.height, moved

    def features(self, problem: World) -> dict[str, float]:
        """Complexity is the paper's Equation 1, under a uniform choice among the open moves."""
        cell, complexity = problem.start, 0.0
        while cell != problem.goal:
            exits = list(problem.exits(cell))
            complexity += math.log(len(exits))
            cell = min(exits, key=problem.distances.__getitem__)
        return {
            "width": problem.width,
            "height": problem.height,
            "distance": problem.distances[problem.start],
            "complexity": round(complexity, 6),
        }

    def split_sizes(self) -> dict[str, int]:
        return {"train": 50_000, "validation": 500, "test": 3_000, self.hardest()[0]: 500}

    def _sides(self, split: str) -> range:
        if split in ("train", "validation"):
            return range(2, self.options.train_size + 1)
        size = self.options.test_size
        return range(size if split == self.hardest()[0] else 2, size + 1)

    def draw(self, split: str, random: Random) -> Iterator[World]:
        family, sides = self.options.family, self._sides(split)
        if split == "train" and self.options.mazes and random.random() < self.options.mazes:
            family, sides = "maze", sides[-3:]
        elif self.options.turned and random.random() < self.options.turned:
            worlds = random_worlds(family, sides[-1], sides[-1], self.options.extent, random)
            return map(turned, worlds)
        width, height = random.choices(sides, k=2)
        return random_worlds(family, width, height, self.options.extent, random)

    def draw_of_size(self, size: int, random: Random) -> Iterator[World]:
        """The other side is at least half as long, since a thin world is as easy as a small one."""
        sides = [size, random.randint(max(2, math.ceil(size / 2)), size)]
        width, height = random.sample(sides, 2)
        return random_worlds(self.options.family, width, height, self.options.extent, random)

    def capacity(self, split: str) -> float:
        return sum(2 ** min(w * h - 2, 99) for w in self._sides(split) for h in self._sides(split))

    def training_range(self) -> dict[str, tuple[float, float]]:
        return dict.fromkeys(self.axes, (2, self.options.train_size))

    def hardest(self) -> tuple[str, dict[str, float]]:
        size = self.options.test_size
        return f"{size}x{size}", dict.fromkeys(self.axes, size)

    def prompt(self, problem: World) -> list[Message]:
        if self.options.prompt == "compact":
            return user(wording.compact_prompt(problem, wording.boundary(problem), [problem.start]))
        return wording.full_prompt(problem)

    def augmentations(self) -> list[str]:
        if not self.options.mazes:
            return []
        return [
            f"{self.options.mazes:.0%} of training worlds are mazes of the three largest "
            "training sides, with the start and the goal anywhere"
        ]

    def check(self, problem: World, answer: str) -> Verdict:
        moves = read_moves(answer)
        if not moves:
            return Verdict(UNPARSABLE, "the answer is not a list of up, down, left and right")
        cell, astray = problem.start, None
        for number, move in enumerate(moves, 1):
            beside = (cell[0] + MOVES[move][0], cell[1] + MOVES[move][1])
            if blocker := problem.blocker(beside):
                detail = f"move {number} ({move}) leads from {cell} to {beside}"
                return Verdict(_CRASHES[blocker], detail, number, name_of(beside))
            if not astray and problem.distances[beside] >= problem.distances[cell]:
                astray = number, name_of(beside)
            cell = beside
        if cell != problem.goal:
            where = astray or (len(moves) + 1, name_of(cell))
            return Verdict("missed the goal", f"the moves end on {cell}", *where)
        if astray:
            detail = f"{len(moves)} moves, where {problem.distances[problem.start]} suffice"
            return Verdict("not shortest", detail, *astray)
        return Verdict()

    def other_scores(self, problem: World, answer: str, actions: Sequence[str]) -> dict[str, bool]:
        return {"reached": _play(problem, answer)[-1] == problem.goal}

    def vote(self, answer: str) -> str:
        return " ".join(read_moves(answer)) or answer

    def space(self, problem: World, direction: Direction = "forward") -> GridSpace:
        return GridSpace(problem, direction == "backward")

    def state_distance(self, state: str, other: str) -> float:
        one, two = cell_of(state), cell_of(other)
        return abs(one[0] - two[0]) + abs(one[1] - two[1]) if one and two else math.inf

    def picture(self, problem: World, answer: str = "") -> Picture:
        kinds = dict.fromkeys(_play(problem, answer), "path") | problem.obstacles
        kinds |= {problem.start: "start", problem.goal: "goal"}
        columns = range(problem.x, problem.x + problem.width)
        return Picture(
            [
                [(name_of((x, y)), kinds.get((x, y), "open")) for x in columns]
                for y in reversed(range(problem.y, problem.y + problem.height))
            ]
        )


def _play(world: World, answer: str) -> list[Cell]:
    """An episode: a blocked move stays in place, and a pit, the goal or the limit ends it."""
    cells = [world.start]
    perimeter = 2 * (world.width + world.height)
    # A maze's one path can be longer than the usual limit, and a correct answer always arrives.
    for move in read_moves(answer)[: max(2 * perimeter, world.distances[world.start])]:
        beside = (cells[-1][0] + MOVES[move][0], cells[-1][1] + MOVES[move][1])
        blocker = world.blocker(beside)
        if blocker in (None, "pit"):
            cells.append(beside)
        if blocker == "pit" or beside == world.goal:
            break
    return cells
