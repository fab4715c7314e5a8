"""A task of your own: measure an amount of water with two jugs.

secot data --task examples.jugs:Jugs --trace se-cot --out runs/jugs
"""

from collections.abc import Iterator
from math import gcd
from random import Random
from typing import Any, NamedTuple

from secot.search.tree import Branch
from secot.tasks import Task, Verdict, user


class Puzzle(NamedTuple):
    """A problem. It is also its search space, whose states are two levels, as in `3 0`."""

    small: int
    large: int
    goal: int

    @property
    def root(self) -> str:
        return "0 0"

    def moves(self, state: str) -> list[Branch]:
        levels = state.split()
        if len(levels) != 2 or not all(n.isdecimal() and len(n) < 4 for n in levels):
            return []  # The audit also asks about states that a model made up.
        a, b = map(int, levels)
        poured = min(a, self.large - b)
        after = {"fill": (self.small, b), "pour": (a - poured, b + poured), "empty": (a, 0)}
        return [
            Branch(move, f"{x} {y}", "goal" if self.goal in (x, y) else "live")
            for move, (x, y) in after.items()
        ]


class Jugs(Task[Puzzle]):
    """Measure an amount of water with two jugs."""

    axes = ("large",)

    def parse(self, row: dict[str, Any]) -> Puzzle:
        puzzle = Puzzle(row["small"], row["large"], row["goal"])
        if not all(type(n) is int and 0 < n < 1000 for n in puzzle):
            raise ValueError("small, large and goal are whole numbers from 1 to 999")
        if puzzle.goal > puzzle.large or puzzle.goal % gcd(puzzle.small, puzzle.large):
            raise ValueError("the goal cannot be measured")
        return puzzle

    def dump(self, problem: Puzzle) -> dict[str, Any]:
        return problem._asdict()

    def features(self, problem: Puzzle) -> dict[str, float]:
        return {"large": problem.large}

    def split_sizes(self) -> dict[str, int]:
        return {"train": 500, "validation": 20, "test": 50}

    def draw(self, split: str, random: Random) -> Iterator[Puzzle]:
        large = random.randint(3, 15 if split == "test" else 9)
        while True:
            small, goal = random.randint(1, large - 1), random.randint(1, large)
            if goal % gcd(small, large) == 0:
                yield Puzzle(small, large, goal)

    def prompt(self, problem: Puzzle) -> list[dict[str, str]]:
        return user(
            f"Jugs hold {problem.small} and {problem.large} litres. You may fill the small one, "
            f"pour it into the large one, or empty the large one. Measure {problem.goal} litres. "
            "End with your moves between <answer> and </answer>."
        )

    def space(self, problem: Puzzle, direction: str = "forward") -> Puzzle:
        return problem

    def check(self, problem: Puzzle, answer: str) -> Verdict:
        branch = Branch("", problem.root)
        for word in answer.split():
            moves = {move.action: move for move in problem.moves(branch.state)}
            if word not in moves:
                return Verdict("unparsable", f"{word!r} is not a move")
            branch = moves[word]
        return Verdict() if branch.status == "goal" else Verdict("wrong amount", branch.state)
