"""Game of 24, in exact fractions. A state is the numbers left, as in `4/3 6 8`.

The paper asks for 1,300 puzzles over 1-9, where only 404 are solvable; we use 1-13, with 1,362.

A search of every move is too long for one sequence. With `moves: judged`, a marked SE-CoT tries the
whole-number moves in turn, and goes on from the first that leaves a way to 24. For `9, 2, 3, 1`:

    9 + 2 = 11   1 3 11[SEP2]
    9 - 2 = 7    1 3 7[SEP1][SEP3]

The paper's marks do not look ahead. In training the solver writes these; in a test, the model.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from itertools import combinations, combinations_with_replacement, permutations
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal

from pydantic import Field

from secot.errors import UserError
from secot.files import Row, open_text, stable_hash
from secot.search.tree import Branch, Status
from secot.settings import Settings
from secot.tasks.arithmetic import OPERATIONS, evaluate
from secot.tasks.base import UNPARSABLE, Direction, Message, Task, Verdict, user
from secot.tasks.reading.expressions import EXPRESSION, read_expression

Puzzle = tuple[int, ...]
Moves = Literal["all", "whole", "judged"]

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
    order: Literal["ascending", "shuffled"] = "ascending"
    """With shuffled, training has every order of a puzzle's numbers, and other splits have one."""
    moves: Moves = "all"
    """`whole` leaves out fractions and negative numbers. `judged` also calls a move dead if it
    leaves no way to 24, and stops at the first that does. Both write the state after each move."""


class Game24(Task[Puzzle]):
    """Combine some numbers with + - * / to make 24."""

    Options = Options
    answer_form = EXPRESSION
    search_width = 5
    axes = ("numbers",)
    published: ClassVar = {"SE-CoT": 0.47, "ToT": 0.17}

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._pools: dict[str, list[Puzzle]] = {}
        self.state_style = "hidden" if self.options.moves == "all" else "shown"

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
        if self.options.order == "ascending" and self.options.moves == "all":
            train = 1200 + len(_beyond_cards(self.options.train_largest))  # Without solving them.
        else:
            train = len(self.pool("train"))
        return {"train": train, "validation": 62, "test": 100, "five-numbers": 100}

    def pool(self, split: str) -> Sequence[Puzzle]:
        if split not in self._pools:
            self._pools[split] = self._arranged(split, self._ascending(split))
        return self._pools[split]

    def _arranged(self, split: str, puzzles: list[Puzzle]) -> list[Puzzle]:
        if split == "train" and self.options.moves != "all":
            puzzles = [puzzle for puzzle in puzzles if _has_whole_solution(_state(puzzle))]
        if self.options.order == "ascending":
            return puzzles
        if split == "train":
            return sorted({order for p in puzzles for order in permutations(p)}, key=stable_hash)
        return [tuple(Random(stable_hash(p)).sample(p, len(p))) for p in puzzles]

    def _ascending(self, split: str) -> list[Puzzle]:
        if split == "five-numbers":
            return _solvable(5, 1000)
        test = self._ranked_test() if self.options.source else _solvable(4)[:100]
        rest = [puzzle for puzzle in _solvable(4) if puzzle not in test]
        if split == "train":
            return sorted(rest[62:] + _beyond_cards(self.options.train_largest), key=stable_hash)
        return {"test": test, "validation": rest[:62]}[split]

    def augmentations(self) -> list[str]:
        declared = []
        if (largest := self.options.train_largest) > 13:
            declared.append(f"training also has the puzzles with numbers from 14 to {largest}")
        if self.options.order == "shuffled":
            declared.append("training draws on every order of a puzzle's numbers")
        if self.options.moves != "all":
            declared.append("training leaves out fractions, and the puzzles that need one")
        if self.options.moves == "judged":
            declared.append(
                "a training search stops at the first move that the solver knows to lead to 24 "
                "and, if it is marked, calls the others dead"
            )
        return declared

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
        if self._needs_all_moves(problem):
            return NumberSpace(_state(problem))
        # The root keeps the prompt's order, so that each order has a search of its own.
        return NumberSpace(" ".join(map(str, problem)), self.options.moves)

    def _needs_all_moves(self, problem: Puzzle) -> bool:
        return self.options.moves == "all" or not _has_whole_solution(_state(problem))

    def gold(self, problem: Puzzle, direction: Direction = "forward") -> Sequence[Branch]:
        winning_move = _winning_move if self._needs_all_moves(problem) else _winning_whole_move
        path, state = [], self.space(problem).root
        while branch := winning_move(state):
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
    def __init__(self, root: str, kind: Moves = "all") -> None:
        self.root, self.kind = root, kind

    def moves(self, state: str) -> Sequence[Branch]:
        if not re.fullmatch(rf"{_VALUE}( {_VALUE}){{0,9}}", state):
            return ()
        if self.kind == "all":
            return _moves(state)
        return _judged_moves(state) if self.kind == "judged" else _whole_moves(state)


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
                move = _move(f"{x} {symbol} {y}", OPERATIONS[symbol](x, y), rest)
                branches[move.action] = move
    return tuple(branches.values())


def _move(expression: str, result: Fraction | int, rest: Sequence[Fraction | int]) -> Branch:
    """`rest` has the numbers that the expression does not use."""
    status: Status = "live" if rest else "goal" if result == 24 else "dead"
    return Branch(f"{expression} = {result}", _state([*rest, result]), status)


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


@lru_cache(maxsize=50_000)
def _whole_moves(state: str) -> tuple[Branch, ...]:
    """Each pair in turn, with its larger number first."""
    if not state.replace(" ", "").isdecimal():
        return ()
    numbers = [int(word) for word in state.split()]
    branches: dict[str, Branch] = {}
    for i, j in combinations(range(len(numbers)), 2):
        small, large = sorted((numbers[i], numbers[j]))
        rest = [n for k, n in enumerate(numbers) if k not in (i, j)]
        results = {"+": large + small, "-": large - small, "*": large * small}
        if small and large % small == 0:
            results["/"] = large // small
        for symbol, result in results.items():
            move = _move(f"{large} {symbol} {small}", result, rest)
            branches[move.action] = move
    return tuple(branches.values())


@lru_cache(maxsize=500_000)
def _winning_whole_move(state: str) -> Branch | None:
    return next((b for b in _whole_moves(state) if _has_whole_solution(b.state)), None)


def _has_whole_solution(state: str) -> bool:
    return state == "24" or _winning_whole_move(state) is not None


def _judged_moves(state: str) -> tuple[Branch, ...]:
    """The whole moves as far as the first that wins. Those before it are dead."""
    branches: list[Branch] = []
    for branch in _whole_moves(state):
        if _has_whole_solution(branch.state):
            return (*branches, branch)
        branches.append(branch._replace(status="dead"))
    return tuple(branches)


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
