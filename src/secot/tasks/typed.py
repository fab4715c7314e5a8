"""One problem as a person types it: a map, some numbers, a question, or JSON for any task.

    . # G
    . . .          4 9 10 13          Sam is a cat. Cats are furry. True or false: Sam is furry.
    S O .

Each form becomes the row that its task's `parse` reads, so the task's own checks apply. A question
may come without its answer. It is then posed by a twin of its task that has no solver.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from secot.errors import UserError
from secot.files import Row, parse_json
from secot.search.tree import Branch
from secot.tasks import BUILT_IN, load_task, parse_problem
from secot.tasks.base import UNPARSABLE, Direction, Task, Verdict, text_field
from secot.tasks.game24 import Game24
from secot.tasks.gridworld.task import Gridworld
from secot.tasks.gsm8k import Gsm8k
from secot.tasks.prontoqa import task as prontoqa
from secot.tasks.prontoqa.logic import Theory

MAX_TYPED_CHARS = 1_000_000

_MAP_SYMBOLS = "SG#O."
_NUMBERS = re.compile(r"[0-9,\s]+")
_TRUE_OR_FALSE = re.compile(r"(?i)\b(?:is the following statement )?true or false\s*[:?]")


class Typed(NamedTuple):
    task: Task[Any]
    problem: Any
    no_verdict: str | None = None
    """Why an answer to it cannot be judged."""


def read_typed(task: Task[Any], text: str, where: str) -> Typed:
    row = _json_row(text, where) if _is_json(text) else _typed_row(task, text.strip(), where)
    if isinstance(task, Gsm8k) and "answer" not in row:
        problem = parse_problem(task, row | {"answer": "0", "solution": ""}, where)
        return Typed(_OpenGsm8k(dict(task.options)), problem, "the question came without an answer")
    if isinstance(task, prontoqa.ProntoQA) and "answer" not in row:
        return _proved(task, row, where)
    return Typed(task, parse_problem(task, row, where))


def task_of_text(text: str, where: str) -> str:
    """The built-in task that a typed problem looks like."""
    if _is_json(text):
        row = _json_row(text, where)
        if "answer" not in row and isinstance(row.get("question"), str):
            return "prontoqa" if row.keys() & {"query", "context"} else "gsm8k"
        return task_of_row(row, where)
    symbols = "".join(text.upper().split())
    # A slip of the finger leaves a map a map, so that the slip is named.
    if sum(symbol in _MAP_SYMBOLS for symbol in symbols) > 0.7 * len(symbols):
        return "gridworld"
    if _NUMBERS.fullmatch(text):
        return "game24"
    return "prontoqa" if _TRUE_OR_FALSE.search(text) else "gsm8k"


def task_of_row(row: Row, where: str) -> str:
    """The first built-in task that reads a row."""
    for name in BUILT_IN:
        with suppress(UserError):
            parse_problem(load_task(name), row, where)
            return name
    raise UserError(f"{where}: no built-in task reads this problem; give --task to learn why")


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _json_row(text: str, where: str) -> Row:
    """A problem, or a row of one of our files that holds one."""
    row = parse_json(text, where)
    row = row.get("problem", row) if isinstance(row, dict) else row
    row = parse_json(row, where) if isinstance(row, str) and _is_json(row) else row
    if not isinstance(row, dict):
        raise UserError(f"{where}: a problem must be one JSON object")
    return row


def _typed_row(task: Task[Any], text: str, where: str) -> Row:
    if isinstance(task, Gridworld):
        return _map_row(text, where)
    if isinstance(task, Game24):
        return {"numbers": " ".join(text.split())}
    if isinstance(task, Gsm8k):
        question, marked, answer = text.partition("####")
        return {"question": question, **({"answer": marked + answer} if marked else {})}
    if isinstance(task, prontoqa.ProntoQA):
        *facts, statement = _TRUE_OR_FALSE.split(" ".join(text.split()))
        if len(facts) != 1:
            raise UserError(f"{where}: write the facts, then `True or false:` and one statement")
        return {"question": facts[0], "query": f"True or false: {statement.strip()}"}
    raise UserError(f"{where}: a problem of this task is given as a JSON object")


def _map_row(text: str, where: str) -> Row:
    """The lower left cell is (0, 0). Training places worlds from there upward, so a model that has
    tokens for a world of this size has them for this place."""
    lines = [line for line in ("".join(each.split()) for each in text.splitlines()) if line]
    cells: dict[str, list[list[int]]] = {symbol: [] for symbol in _MAP_SYMBOLS}
    for number, line in enumerate(lines, 1):
        for x, symbol in enumerate(line):
            if symbol.upper() not in cells:
                raise UserError(
                    f"{where}: row {number} of the map has {symbol!r}; a Gridworld map is made of "
                    "S, G, # for a wall, O for a pit, and ."
                )
            cells[symbol.upper()].append([x, len(lines) - number])
        if len(line) != len(lines[0]):
            raise UserError(
                f"{where}: row {number} of the map has {len(line)} cells, and row 1 has "
                f"{len(lines[0])}; write . for an open cell"
            )
    for symbol in "SG":
        if len(cells[symbol]) != 1:
            raise UserError(f"{where}: a map needs one {symbol}, and has {len(cells[symbol])}")
    return {
        "gridstart_x": 0,
        "gridstart_y": 0,
        "world_size_x": len(lines[0]),
        "world_size_y": len(lines),
        "start": cells["S"][0],
        "goal": cells["G"][0],
        "wall": cells["#"],
        "pit": cells["O"],
    }


def _proved(task: prontoqa.ProntoQA, row: Row, where: str) -> Typed:
    """`parse` accepts only the label that our prover derives, so we offer it both."""
    for label in ("True", "False"):
        try:
            return Typed(task, parse_problem(task, row | {"answer": label}, where))
        except UserError as error:
            reason = str(error).removeprefix(f"{where}: ")
    keys = ("context", "question") if "context" in row else ("question", "query")
    try:
        facts, query = (text_field(row, key) for key in keys)
    except (KeyError, ValueError) as error:
        raise UserError(f"{where}: {reason}") from error
    statement = _TRUE_OR_FALSE.split(query)[-1].strip()
    problem = prontoqa.Problem(facts, statement, False, Theory("", "It is so."))
    no_verdict = f"our prover does not settle it ({reason})"
    return Typed(_OpenProntoQA(dict(task.options)), problem, no_verdict)


class _Open(Task[Any]):
    """Poses a problem and reads a reply as its task does, and never looks at the stand-in label."""

    def space(self, problem: Any, direction: Direction = "forward") -> Any:
        return None

    def gold(self, problem: Any, direction: Direction = "forward") -> Sequence[Branch]:
        raise NotImplementedError

    def features(self, problem: Any) -> dict[str, float]:
        return {}

    def other_scores(self, problem: Any, answer: str, actions: Sequence[str]) -> dict[str, bool]:
        return {}

    def dump(self, problem: Any) -> Row:
        row: Row = super().dump(problem)  # type: ignore[safe-super]
        return {key: value for key, value in row.items() if key != "answer"}

    def check(self, problem: Any, answer: str) -> Verdict:
        verdict: Verdict = super().check(problem, answer)  # type: ignore[safe-super]
        return verdict if verdict.failure == UNPARSABLE else Verdict()


class _OpenGsm8k(_Open, Gsm8k):
    pass


class _OpenProntoQA(_Open, prontoqa.ProntoQA):
    pass
