"""Game of 24, in exact fractions. A state is the numbers left, as in `4/3 6 8`.

The paper asks for 1,300 puzzles over 1-9, where only 404 are solvable; we use 1-13, with 1,362.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from itertools import combinations, combinations_with_replacement
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from secot.errors import UserError
from secot.files import Row, open_text, stable_hash
from secot.search.tree import Branch, Status
from secot.settings import Settings
from secot.tasks.arithmetic import OPERATIONS, evaluate
from secot.tasks.base import UNPARSABLE, Direction, Message, Task, Verdict, user
from secot.tasks.reading.expressions import EXPRESSION, read_expression

Puzzle = tuple[int, ...]

_WHOLE = re.compile(r"[0-9]{1,9}(?:\.0)?")
_VALUE = r"(-?[0-9]{1,12}(?:/[1-9][0-9]{0,11})?)"
_STEP = re.compile(rf"{_VALUE} ([-+*/]) {_VALUE} = {_VALUE}")
_INSTRUCTIONS = (
    "Combine all the numbers with + - * / and brackets to make 24, using each exactly once. "
    "End with the expression between <answer> and </answer>.\n"
)


class Options(Settings):
    source: Path | None = None
    """Tree of Thoughts' 24.csv. With it, the test split is its ranks 901-1,000."""
    prompt: Literal["full", "compact"] = "full"
    train_largest: int = Field(default=13, ge=13, le=24)
    """Training also has every solvable puzzle with numbers up to this one."""


class Game24(Task[Puzzle]):
    """Combine some numbers with + - * / to make 24."""

    Options = Options
    answer_form = EXPRESSION
    state_style = "hidden"
    search_width = 5
    axes = ("numbers",)
    published: ClassVar = {"SE-CoT": 0.47, "ToT": 0.17}

    def read(self, path: Path) -> Iterator[tuple[str, Row]]:
        """The columns of 24.csv are known in any case, and in any kind of file."""
        is_table = path.suffix.lower() in (".csv", ".tsv")
        for where, row in _read_table(path) if is_table else super().read(path):
            columns = {name.lower(): value for name, value in row.items()}
            if "puzzles" in columns:
                columns.setdefault("numbers", columns["puzzles"])
            yield where, columns

    def parse(self, row: Row) -> Puzzle:
        numbers = row["numbers"]
        if isinstance(numbers, str) and re.fullmatch(r"[0-9,\s]{1,99}", numbers):
            numbers = [int(word) for word in numbers.replace(",", " ").split()]
        if isinstance(numbers, list):  # A table may keep them as floats, or as text.
            numbers = [int(float(n)) if _WHOLE.fullmatch(str(n)) else n for n in numbers]
        if not isinstance(numbers, list) or not all(type(n) is int for n in numbers):
            raise ValueError(f"numbers must be a list of whole numbers, not {numbers!r:.40}")
        if not 2 <= len(numbers) <= 5 or not all(0 <= n <= 100 for n in numbers):
            raise ValueError("a puzzle has 2 to 5 numbers, each from 0 to 100")
        if _winning_move(_state(numbers)) is None:
            raise ValueError(f"the puzzle {numbers} is unsolvable")
        return tuple(numbers)

    def dump(self, problem: Puzzle) -> Row:
        return {"numbers": list(problem)}

    def content(self, problem: Puzzle) -> object:
        return sorted(problem)

    def features(self, problem: Puzzle) -> dict[str, float]:
        return {"numbers": len(problem), "largest number": max(problem)}

    def split_sizes(self) -> dict[str, int]:
        train = 1200 + len(_beyond_cards(self.options.train_largest))
        return {"train": train, "validation": 62, "test": 100, "five-numbers": 100}

    def pool(self, split: str) -> Sequence[Puzzle]:
        if split == "five-numbers":
            return _solvable(5, 1000)
        test = self._ranked_test() if self.options.source else _solvable(4)[:100]
        rest = [puzzle for puzzle in _solvable(4) if puzzle not in test]
        if split == "train":
            return sorted(rest[62:] + _beyond_cards(self.options.train_largest), key=stable_hash)
        return {"test": test, "validation": rest[:62]}[split]

    def augmentations(self) -> list[str]:
        largest = self.options.train_largest
        if largest == 13:
            return []
        return [f"training also has the puzzles with numbers from 14 to {largest}"]

    def _ranked_test(self) -> list[Puzzle]:
        ranked = {}
        for where, row in self.read(self.options.source):
            try:
                rank = int(str(row["rank"]).replace(",", ""))
                ranked[rank] = tuple(sorted(self.parse(row)))
            except (ValueError, KeyError) as error:
                raise UserError(f"{where}: expected a rank and a puzzle ({error})") from None
        if missing := set(range(901, 1001)) - set(ranked):
            raise UserError(f"{self.options.source} lacks rank {min(missing)}")
        return [ranked[rank] for rank in range(901, 1001)]

    def training_range(self) -> dict[str, tuple[float, float]]:
        return {"numbers": (4, 4)}

    def hardest(self) -> tuple[str, dict[str, float]]:
        return "five-numbers", {"numbers": 5}

    def prompt(self, problem: Puzzle) -> list[Message]:
        lead = _INSTRUCTIONS if self.options.prompt == "full" else ""
        return user(f"{lead}Input: {', '.join(map(str, problem))}")

    def check(self, problem: Puzzle, answer: str) -> Verdict:
        try:
            value, used = evaluate(read_expression(answer))
        except ValueError as error:
            return Verdict(UNPARSABLE, str(error))
        except ZeroDivisionError:
            return Verdict("division by zero")
        if sorted(used) != sorted(problem):
            return Verdict("wrong numbers", f"it uses {', '.join(map(str, used))}")
        return Verdict() if value == 24 else Verdict("wrong value", f"it equals {value}")

    def vote(self, answer: str) -> str:
        try:
            return read_expression(answer)
        except ValueError:
            return answer

    def space(self, problem: Puzzle, direction: Direction = "forward") -> "NumberSpace":
        return NumberSpace(_state(problem))

    def gold(self, problem: Puzzle, direction: Direction = "forward") -> Sequence[Branch]:
        path, state = [], _state(problem)
        while branch := _winning_move(state):
            path.append(branch)
            state = branch.state
        return path

    def read_answer(self, actions: Sequence[str], direction: Direction) -> str:
        """Substitute each step into the one that uses its result. Only text is handled."""
        made: list[tuple[str, str]] = []

        def expand(value: str) -> str:
            found = next((pair for pair in made if pair[0] == value), None)
            if found is None:
                return value
            made.remove(found)
            return f"({found[1]})"

        for action in actions:
            if not (step := _STEP.fullmatch(action)):
                return action
            made.append((step[4], f"{expand(step[1])} {step[2]} {expand(step[3])}"))
        return f"{made[-1][1]} = {made[-1][0]}"

    def meaning(self, action: str) -> str:
        if step := _STEP.match(action.strip()):
            left, symbol, right, result = step.groups()
            if symbol in "+*":
                left, right = sorted((left, right))
            return f"{left} {symbol} {right} = {result}"
        return super().meaning(action)

    def step_mistake(self, action: str) -> Verdict:
        if not (step := _STEP.fullmatch(action)):
            return Verdict()
        left, symbol, right = Fraction(step[1]), step[2], Fraction(step[3])
        if (symbol == "/" and not right) or OPERATIONS[symbol](left, right) != Fraction(step[4]):
            return Verdict("wrong arithmetic", action)
        return Verdict()

    def state_distance(self, state: str, other: str) -> float:
        """Numbers that differ, between states of one depth."""
        one, two = Counter(state.split()), Counter(other.split())
        return (one - two).total() if one.total() == two.total() else float("inf")


class NumberSpace:
    def __init__(self, root: str) -> None:
        self.root = root

    def moves(self, state: str) -> Sequence[Branch]:
        well_formed = re.fullmatch(rf"{_VALUE}( {_VALUE}){{0,9}}", state)
        return _moves(state) if well_formed else ()


def _state(numbers: Sequence[int | Fraction]) -> str:
    return " ".join(map(str, sorted(numbers)))


@lru_cache(maxsize=20_000)
def _moves(state: str) -> tuple[Branch, ...]:
    numbers = [Fraction(word) for word in state.split()]
    branches: dict[str, Branch] = {}
    for i, j in combinations(range(len(numbers)), 2):
        a, b = numbers[i], numbers[j]
        rest = [n for k, n in enumerate(numbers) if k not in (i, j)]
        for x, symbol, y in (
            *((a, "+", b), (a, "*", b), (b, "-", a)),
            *((a, "-", b), (b, "/", a), (a, "/", b)),
        ):
            if symbol != "/" or y:
                result = OPERATIONS[symbol](x, y)
                status: Status = "live" if rest else "goal" if result == 24 else "dead"
                action = f"{x} {symbol} {y} = {result}"
                branches[action] = Branch(action, _state([*rest, result]), status)
    return tuple(branches.values())


@lru_cache(maxsize=500_000)
def _winning_move(state: str) -> Branch | None:
    wins = (
        b for b in _moves(state) if b.status == "goal" or (b.status == "live" and _wins(b.state))
    )
    return next(wins, None)


def _wins(state: str) -> bool:
    if state.count(" ") > 1:
        return _winning_move(state) is not None
    # Nearly all states have two numbers, a/b and c/d; cross-multiplying keeps them in integers.
    (a, b), (c, d) = ((*map(int, word.split("/")), 1)[:2] for word in state.split())
    ad, bc = a * d, b * c
    by_sum_or_product = 24 * b * d in (ad + bc, ad - bc, bc - ad, a * c)
    return by_sum_or_product or (ad != 0 and (ad == 24 * bc or bc == 24 * ad))


@cache
def _solvable(size: int, limit: int | None = None) -> list[Puzzle]:
    """Solvable puzzles over 1-13, in a fixed shuffled order."""
    found: list[Puzzle] = []
    for puzzle in sorted(combinations_with_replacement(range(1, 14), size), key=stable_hash):
        if len(found) != limit and _winning_move(_state(puzzle)):
            found.append(puzzle)
    return found


@cache
def _beyond_cards(largest: int) -> list[Puzzle]:
    puzzles = combinations_with_replacement(range(1, largest + 1), 4)
    return [puzzle for puzzle in puzzles if puzzle[-1] > 13 and _winning_move(_state(puzzle))]


def _read_table(path: Path) -> Iterator[tuple[str, Row]]:
    """Rows of 24.csv. The header names the columns and shows the separator."""
    with open_text(path) as file:
        for start, header in enumerate(file, 1):  # noqa: B007
            if re.search(r'(?i)(^|[,;\t|])[ "]*(puzzles|numbers)[ "]*([,;\t|]|$)', header):
                break
        else:
            raise UserError(f"{path} has no header with a column named Puzzles")
        separator = max(";\t|,", key=header.count)
        names = [name.strip().lower() for name in next(csv.reader([header], delimiter=separator))]
        try:
            for number, cells in enumerate(csv.reader(file, delimiter=separator), start + 1):
                if any(cell.strip() for cell in cells):
                    yield f"{path}, row {number}", dict(zip(names, cells, strict=False))
        except csv.Error as error:
            raise UserError(f"{path}: {error}") from None
